"""Serve a checkpoint and its quantised forms in turn, and print their output tokens/s as ratios to the first's."""

import argparse
from pathlib import Path

from servers import ekiden_command, measure, running

from ekiden.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "saturate"])
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for the logs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    first: dict[str, float] = {}
    for index, model in enumerate(arguments.models):
        with running(ekiden_command(model, "--draft", "none"), arguments.out / f"quantized-{index}.log") as server:
            for seed, name in enumerate(arguments.workloads):
                rate = (figures := measure(server, WORKLOADS[name], seed))["tokens_per_s"]
                print(f"{model}, {name}: {rate / first.setdefault(name, rate):.2f}x", figures, flush=True)


if __name__ == "__main__":
    main()
