"""Start Ekiden and vLLM in turn on one checkpoint and GPU, run the five workloads on each, and print the ratios."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from servers import Server, ekiden_command, measure, running

from ekiden.bench.workloads import WORKLOADS

EKIDEN_FLAGS = {"ekiden": [], "prefill-0": ["--prefill", "0"]}
Results = dict[str, dict[str, Any]]


def run_server(name: str, command: list[str], folder: Path) -> dict[str, Any]:
    # Every server starts with nothing compiled, as it would on a new machine.
    with tempfile.TemporaryDirectory() as cache:
        empty_caches = dict.fromkeys(("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"), cache)
        with running(command, folder / f"{name}.log", empty_caches) as server:
            result: dict[str, Any] = {"seconds_until_ready": server.seconds_until_ready}
            for seed, (workload, sizes) in enumerate(WORKLOADS.items()):
                before = _handoffs(server) if name in EKIDEN_FLAGS else (0, 0.0)
                result[workload] = measure(server, sizes, seed)
                count, seconds = _handoffs(server) if name in EKIDEN_FLAGS else before
                if count > before[0]:
                    result[workload]["handoff_ms"] = round((seconds - before[1]) / (count - before[0]) * 1e3, 2)
                print(name, workload, json.dumps(result[workload]), file=sys.stderr, flush=True)
            if name in EKIDEN_FLAGS:
                result["workers"] = _workers_with_memory(server)
            return result


def _handoffs(server: Server) -> tuple[int, float]:
    (decode,) = (worker for worker in server.workers() if worker["role"] == "decode")
    return decode["handoffs"], decode["handoff_seconds"]


def _workers_with_memory(server: Server) -> list[dict[str, Any]]:
    """PyTorch keeps the memory that it has had, so what a worker has at the end is its peak."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    workers = server.workers()
    return [worker | {"gpu_bytes": int(used.get(str(worker["pid"]), 0)) * 2**20} for worker in workers]


def report(results: Results) -> Table:
    peer = results.get("vllm")
    table = Table("", *results)

    def add_row(label: str, values: list[float], reference: float | None) -> None:
        table.add_row(
            label, *(f"{value:,.1f}" + (f" ({value / reference:.2f}x)" if reference else "") for value in values)
        )

    for figure in "tokens_per_s", "ttft_p50_ms", "gap_p99_ms":
        for name in WORKLOADS:
            add_row(
                f"{figure} {name}",
                [own[name][figure] for own in results.values()],
                peer[name][figure] if peer else None,
            )
        table.add_section()
    means = {
        server: statistics.geometric_mean(own[name]["tokens_per_s"] for name in WORKLOADS)
        for server, own in results.items()
    }
    add_row("tokens_per_s geometric mean", list(means.values()), means.get("vllm"))
    ready = {server: own["seconds_until_ready"] for server, own in results.items()}
    add_row("seconds until ready", list(ready.values()), ready.get("vllm"))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--vllm", default="vllm serve", help="the command that starts vLLM; the model follows it")
    parser.add_argument("--servers", nargs="+", choices=["vllm", *EKIDEN_FLAGS], default=["vllm", *EKIDEN_FLAGS])
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for logs and results.json")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    commands = {name: ekiden_command(arguments.model, *flags) for name, flags in EKIDEN_FLAGS.items()}
    commands["vllm"] = [*shlex.split(arguments.vllm), arguments.model, "--host", "127.0.0.1"]
    results: Results = {}
    for name in arguments.servers:
        results[name] = run_server(name, commands[name], arguments.out)
        (arguments.out / "results.json").write_text(json.dumps(results, indent=2))
    Console(width=120).print(report(results))


if __name__ == "__main__":
    main()
