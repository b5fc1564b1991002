"""Draw the results.json of against_vllm.py. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

from ekiden.bench.workloads import WORKLOADS

LABELS = {"vllm": "vLLM", "ekiden": "Ekiden", "prefill-0": "Ekiden --prefill 0"}
TITLES = {"tokens_per_s": "Output tokens/s (higher is better)", "gap_p99_ms": "Gap p99 (lower is better)"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    picture, panels = pyplot.subplots(1, 2, figsize=(11, 3.4), layout="constrained")
    for panel, (figure, title) in zip(panels, TITLES.items(), strict=True):
        for offset, (server, label) in enumerate(LABELS.items(), -1):
            ratios = [results[server][name][figure] / results["vllm"][name][figure] for name in WORKLOADS]
            bars = panel.bar([index + offset * 0.28 for index in range(len(ratios))], ratios, 0.28, label=label)
            panel.bar_label(bars, fmt="%.2f", fontsize=7)
        panel.set(title=title, ylabel="ratio to vLLM", xticks=range(len(WORKLOADS)), xticklabels=list(WORKLOADS))
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(LABELS))
    picture.savefig(arguments.picture, dpi=90)


if __name__ == "__main__":
    main()
