"""Turns the timings of requests into throughput, TTFT, TPOT, ITL and goodput."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

Figures = dict[str, float]


class Timing(NamedTuple):
    sent: float
    chunks: list[float]  # When each arrived.
    prompt_tokens: int
    output_tokens: int
    is_last_turn: bool = False  # Of several.


class Limits(NamedTuple):
    """The SLOs for TTFT and TPOT. A request within both counts towards goodput."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None


def summarize(timings: Sequence[Timing], seconds: float, limits: Limits) -> Figures:
    ttfts = [(timing.chunks[0] - timing.sent) * 1e3 for timing in timings]
    tpots = [(timing.chunks[-1] - timing.chunks[0]) * 1e3 / max(1, timing.output_tokens - 1) for timing in timings]
    itls = [(later - earlier) * 1e3 for timing in timings for earlier, later in pairwise(timing.chunks)]
    figures = {
        "tokens_per_s": sum(timing.output_tokens for timing in timings) / seconds,
        "requests_per_s": len(timings) / seconds,
        "ttft_p50_ms": _percentile(ttfts, 50),
        "ttft_p99_ms": _percentile(ttfts, 99),
        "tpot_p50_ms": _percentile(tpots, 50),
        "gap_p99_ms": _percentile(itls, 99),
        "prompt_tokens": sum(timing.prompt_tokens for timing in timings),
    }
    if last_turns := [ttft for ttft, timing in zip(ttfts, timings, strict=True) if timing.is_last_turn]:
        figures["last_turn_ttft_p50_ms"] = _percentile(last_turns, 50)
    if limits != Limits():
        max_ttft, max_tpot = (float("inf") if limit is None else limit for limit in limits)
        good = sum(ttft <= max_ttft and tpot <= max_tpot for ttft, tpot in zip(ttfts, tpots, strict=True))
        figures["goodput_per_s"] = good / seconds
    return {name: round(value, 2) for name, value in figures.items()}


def _percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[len(values) * percent // 100] if values else 0.0
