"""A CPU server's time for a token and for a prompt, alone and beside one busy process."""

import argparse
import subprocess
import sys
from pathlib import Path

from servers import Server, ekiden_command, measure, running

from ekiden.bench.workloads import Workload

ONE_STREAM = Workload(concurrency=1, requests=4, prompt_tokens=256, output_tokens=32)


def report(name: str, server: Server, seed: int) -> None:
    figures = measure(server, ONE_STREAM, seed)
    print(f"{name}: {figures['tpot_p50_ms']:.0f} ms a token, and the first after {figures['ttft_p50_ms']:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for the log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with running(ekiden_command(arguments.model, "--device", "cpu"), arguments.out / "busy_neighbour.log") as server:
        report("alone", server, seed=0)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                report("beside a busy process", server, seed=1)
            finally:
                neighbour.kill()


if __name__ == "__main__":
    main()
