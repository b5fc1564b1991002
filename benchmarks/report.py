"""Rewrite the table and plot of docs/performance.md from the JSON files of against_vllm.py. Needs matplotlib."""

import argparse
import json
import math
from collections import Counter
from fractions import Fraction
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from shapes import DRAFTING_SHAPES, SHAPES

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parents[1] / "docs" / "performance.md"
BEGIN, END = "<!-- benchmarks/report.py writes from here -->", "<!-- to here -->"
FALLBACKS = (
    "matmul_fallbacks", "handoffs_failed", "embedding_pulls_failed", "local_prefills.no_prefill_worker",
    "local_prefills.handoffs_failed", "local_prefills.alone", "local_prefills.slow_link", "pulls_failed",
    "pulls_evicted", "pulls_too_slow",
)  # fmt: skip
_RATIOS = {"tokens_per_s": "Tokens/s", "gap_p99_ms": "ITL p99", "ttft_p50_ms": "TTFT p50", "ttft_p99_ms": "TTFT p99"}
_LAST_TURN = "last_turn_ttft_p50_ms"

Results = dict[str, dict[str, Any]]  # Each shape's file.


class Case(NamedTuple):
    shape: str
    workload: str
    ekiden: dict[str, float] | None
    vllm: dict[str, float] | None

    @property
    def measured(self) -> bool:
        return bool(self.ekiden and self.vllm)

    def ratio(self, figure: str) -> float:
        """Return Ekiden's figure over vLLM's. Times are rounded to 0.01 ms, so one may be zero."""
        return max(self.ekiden[figure], 0.01) / max(self.vllm[figure], 0.01)


def load(folder: Path) -> Results:
    return {name: json.loads(file.read_text()) for name in SHAPES if (file := folder / f"{name}.json").exists()}


def cases(results: Results) -> list[Case]:
    """The main table's rows. Of several servers of vLLM, the fastest counts."""

    def case(name: str, workload: str) -> Case:
        result = results.get(name, {})
        peers = (own[workload] for label, own in result.items() if label.startswith("vllm") and workload in own)
        fastest = max(peers, key=itemgetter("tokens_per_s"), default=None)
        return Case(name, workload, result.get("ekiden", {}).get(workload), fastest)

    return [case(name, workload) for name, shape in SHAPES.items() for workload in shape.workloads]


def markdown(results: Results) -> str:
    """Return the table of all cases, with losses in bold, and the table of what each shape ran on."""
    every_case = cases(results)
    rows = [
        ["Shape", "Workload", "vLLM, tokens/s", "Ekiden, tokens/s", *(f"{title} ratio" for title in _RATIOS.values())]
    ]
    for case in every_case:
        rates = [_rate(figures["tokens_per_s"]) if figures else "not run" for figures in (case.vllm, case.ekiden)]
        ratios = [_ratio(figure, case.ratio(figure)) if case.measured else "" for figure in _RATIOS]
        rows.append([case.shape, case.workload, *rates, *ratios])
    if measured := [case for case in every_case if case.measured]:
        means = [_ratio(figure, geometric_mean(case.ratio(figure) for case in measured)) for figure in _RATIOS]
        count = f"{len(measured)} of {len(every_case)}" if measured != every_case else len(measured)
        rows.append(["Geometric mean", f"{count} cases", "", "", *means])

    hosts = [["Shape", "Card", "Ekiden", "vLLM", "PyTorch", "Triton", "Ekiden's fallbacks"]]
    for name, result in results.items():
        versions = [result["versions"].get(package, "") for package in ("ekiden", "vllm", "torch", "triton")]
        counts = sum(map(Counter, result.get("fallbacks", {}).values()), Counter())
        fallbacks = ", ".join(f"`{key}` {count}" for key, count in counts.items())
        hosts.append([name, result["card"], *versions, fallbacks or "None"])
    unequal = [
        f"\nIn {case.shape} {case.workload}, vLLM counted {case.vllm['prompt_tokens']:,} prompt tokens and Ekiden "
        f"{case.ekiden['prompt_tokens']:,}.\n"
        for case in measured
        if case.vllm["prompt_tokens"] != case.ekiden["prompt_tokens"]
    ]
    plot = "![The table's ratios, case by case](against-vllm.png)\n\n" if measured else ""
    return (
        plot + _table(rows) + "".join(unequal) + _further_table(results) + _drafts_table(results) + "\n" + _table(hosts)
    )


def _further_table(results: Results) -> str:
    """Return the table of every server's figures in the shapes' further workloads, if any were measured."""
    titles = (f"{title} ratio" for title in (*_RATIOS.values(), "Last turn's TTFT"))
    head = ["Shape", "Workload", "Server", "Tokens/s", *titles, "Handed off"]
    rows = []
    for name, result in results.items():
        further = SHAPES[name].further or {}
        workloads = dict.fromkeys(workload for own in further.values() for workload in own)
        labels = sorted(label for label in result if label.startswith(("ekiden", "vllm ")))
        for workload, label in product(workloads, labels):
            case = Case(name, workload, *(result.get(server, {}).get(workload) for server in (label, "vllm")))
            if case.measured:
                ratios = (_ratio(figure, case.ratio(figure)) for figure in _RATIOS)
                rate = _rate(case.ekiden["tokens_per_s"])
                last_turn = _ratio(_LAST_TURN, case.ratio(_LAST_TURN)) if _LAST_TURN in case.vllm else ""
                rows.append([name, workload, f"`{label}`", rate, *ratios, last_turn, _handed_off(case.ekiden)])
    caption = (
        "Reuse and placement, against vLLM's defaults. *Handed off* is prefill's share of the computed prompt tokens."
    )
    return f"\n{caption}\n\n{_table([head, *rows])}" if rows else ""


def _drafts_table(results: Results) -> str:
    """Return the table of the servers that draft, beside Ekiden without drafts."""
    rows, servers = [], [(name, *own) for name in DRAFTING_SHAPES for own in SHAPES[name].further.items()]
    for name, label, workloads in servers:
        result = results.get(name, {})
        for workload in workloads if label != "ekiden" else ():
            case = Case(name, workload, *(result.get(server, {}).get(workload) for server in (label, "ekiden")))
            if case.measured:
                rate, ratios = case.ekiden["tokens_per_s"], (_ratio(figure, case.ratio(figure)) for figure in _RATIOS)
                rows.append([f"`{label}`", workload, _rate(rate), *ratios])
    head = ["Server", "Workload", "Tokens/s", *(f"{title} ratio" for title in _RATIOS.values())]
    caption = "[Synthetic drafts](#speculative-decoding) on the dense shape, against `ekiden --draft none`."
    return f"\n{caption}\n\n{_table([head, *rows])}" if rows else ""


def _handed_off(figures: dict[str, Any]) -> str:
    counters = figures.get("counters", {})
    prefill, decode = (counters.get(f"{role}.prompt_tokens_computed", 0) for role in ("prefill", "decode"))
    return f"{prefill / (prefill + decode):.0%}" if prefill + decode else ""


def write_tables(results: Results, page: Path) -> None:
    """Replace what stands between the page's two markers."""
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} lacks the markers {BEGIN} and {END}")
    page.write_text(f"{before}{BEGIN}\n\n{markdown(results)}\n{END}{after}")


def draw(results: Results, picture: Path) -> None:
    """Plot each ratio as a bar from 1 on a log scale, so that a loss is as long as a gain of the same factor."""
    from matplotlib import pyplot

    measured = [case for case in cases(results) if case.measured]
    labels = [*(f"{case.shape} {case.workload}" for case in measured), f"geometric mean of {len(measured)}"]
    canvas, panels = pyplot.subplots(
        1, len(_RATIOS), figsize=(12, 1.2 + 0.27 * len(labels)), sharey=True, layout="constrained"
    )
    for panel, (figure, title) in zip(panels, _RATIOS.items(), strict=True):
        ratios = [case.ratio(figure) for case in measured]
        ratios.append(geometric_mean(ratios))
        lengths = [math.log2(ratio) for ratio in ratios]
        bars = panel.barh(
            labels, lengths, color=["#d55e00" if _loses(figure, ratio) else "#0072b2" for ratio in ratios]
        )
        panel.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=8)
        panel.axvline(0, color="black", linewidth=0.8)
        panel.axhline(len(measured) - 0.5, color="grey", linewidth=0.5)
        reach = 1.4 * max(1, *map(abs, lengths))
        ticks = [-int(reach), 0, int(reach)]
        panel.set_xticks(ticks, [str(Fraction(2) ** tick) for tick in ticks])
        better = "higher" if figure == "tokens_per_s" else "lower"
        panel.set(title=f"{title} ({better} is better)", xlim=(-reach, reach), ylim=(len(labels) - 0.4, -0.6))
    canvas.supxlabel("Ekiden over vLLM, on a log scale. Blue is a gain, and orange a loss.", fontsize=10)
    canvas.savefig(picture, dpi=90)


def publish(results: Results, page: Path = PAGE) -> None:
    if not any(case.measured for case in cases(results)):
        raise SystemExit("no case has figures from both engines")
    write_tables(results, page)
    draw(results, page.with_name("against-vllm.png"))


def _loses(figure: str, ratio: float) -> bool:
    return round(ratio, 2) < 1 if figure == "tokens_per_s" else round(ratio, 2) > 1


def _ratio(figure: str, ratio: float) -> str:
    return f"**{ratio:.2f}**" if _loses(figure, ratio) else f"{ratio:.2f}"


def _rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 1000 else f"{tokens_per_s:.1f}"


def _table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=PAGE, help="the plot goes beside it")
    arguments = parser.parse_args()
    publish(load(arguments.results), arguments.page)


if __name__ == "__main__":
    main()
