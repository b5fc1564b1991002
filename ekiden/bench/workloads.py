"""What load to send, and what to make of the timings."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

# Special tokens tend to have the lowest ids.
FIRST_TOKEN = 100


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_prefix: int = 0  # Tokens with which every prompt starts.
    rate: float | None = None  # Requests arrive this many a second, whether or not earlier ones have ended.

    def scaled(self, scale: float) -> "Workload":
        sizes = {
            name: max(2, int(getattr(self, name) * scale)) for name in ("requests", "prompt_tokens", "output_tokens")
        }
        return replace(self, concurrency=max(1, int(self.concurrency * scale)), **sizes)

    def prompts(self, vocab: int, rng: random.Random) -> list[list[int]]:
        ids = range(FIRST_TOKEN, vocab)
        prefix = rng.choices(ids, k=self.shared_prefix)
        return [prefix + rng.choices(ids, k=self.prompt_tokens - len(prefix)) for _ in range(self.requests)]


WORKLOADS = {
    "single": Workload(1, 4, 1024, 256),
    "chat": Workload(64, 192, 1024, 256),
    "saturate": Workload(256, 512, 1024, 256),
    "decode": Workload(256, 512, 128, 512),
    "long": Workload(16, 48, 8192, 256),
}


class Timing(NamedTuple):
    sent: float
    chunks: list[float]


class Limits(NamedTuple):
    """A request within both counts towards goodput."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None


def summarize(workload: Workload, timings: Sequence[Timing], seconds: float, limits: Limits) -> dict[str, float]:
    ttfts = [(timing.chunks[0] - timing.sent) * 1e3 for timing in timings]
    tpots = [(timing.chunks[-1] - timing.chunks[0]) * 1e3 / max(1, workload.output_tokens - 1) for timing in timings]
    gaps = [(later - earlier) * 1e3 for timing in timings for earlier, later in pairwise(timing.chunks)]
    figures = {
        "tokens_per_s": len(timings) * workload.output_tokens / seconds,
        "requests_per_s": len(timings) / seconds,
        "ttft_p50_ms": _percentile(ttfts, 50),
        "ttft_p99_ms": _percentile(ttfts, 99),
        "tpot_p50_ms": _percentile(tpots, 50),
        "gap_p99_ms": _percentile(gaps, 99),
    }
    if limits != Limits():
        most_ttft, most_tpot = (float("inf") if limit is None else limit for limit in limits)
        good = sum(ttft <= most_ttft and tpot <= most_tpot for ttft, tpot in zip(ttfts, tpots, strict=True))
        figures["goodput_per_s"] = good / seconds
    return {name: round(value, 2) for name, value in figures.items()}


def _percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[len(values) * percent // 100] if values else 0.0
