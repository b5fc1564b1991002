"""Measure Ekiden and vLLM in turn on one GPU, shape by shape, and rewrite the table and plot of docs/performance.md.

Each shape's figures go to its own JSON file as they come, so a run may cover some shapes, or be cut off.
Nothing runs beside a measurement. To save time, the work between measurements overlaps.
"""

import argparse
import gc
import json
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import date
from importlib import metadata
from itertools import zip_longest
from pathlib import Path
from typing import Any

import report
import vllm_peer
from servers import Server, ServerProcess, ekiden_command, measure
from shapes import SHAPES, tiny
from write_checkpoint import weights_bytes, write_config, write_weights

from ekiden.bench.workloads import BATCH_WARM_UP, WORKLOADS, warm_ups
from ekiden.core.errors import EkidenError

_PROMPT_VOCAB = 49_000
_WORKLOAD_SECONDS = 180
_RELEASE_SECONDS = 30
_TINY_SCALE = 0.03
_COMPILE_OVERHEAD_BYTES = 5 * 2**30  # What a compiling vLLM needs beside the weights.
_COUNTERS = (
    *report.FALLBACKS,
    "preemptions",
    "graph_steps",
    "eager_steps",
    "graph_misses",
    "handoffs",
    "handoff_seconds",
    "pulled_tokens",
    "blocks_restored",
    "prefill.prompt_tokens_computed",
    "decode.prompt_tokens_computed",
)


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._shapes = {name: tiny(SHAPES[name]) if arguments.tiny else SHAPES[name] for name in arguments.shapes}
        self._workloads = arguments.workloads
        self._scale = _TINY_SCALE if arguments.tiny else 1.0
        self._vllm, self._revision = shlex.split(arguments.vllm), arguments.revision
        self._models, self._logs, self._results = arguments.work / "models", arguments.work / "logs", arguments.results
        self._query_device = (lambda: ("CPU", 2**40)) if arguments.tiny else _query_gpu
        self._card, self._gpu_bytes = self._query_device()
        self._share = ("--gpu-memory-utilization", arguments.share) if arguments.share else ()
        self._card += f", {arguments.share} of its memory" if arguments.share else ""
        self._start = time.monotonic()
        for folder in self._logs, self._results:
            folder.mkdir(parents=True, exist_ok=True)
        for name, shape in self._shapes.items():
            write_config(shape, self._models / name)

    def compile_ahead(self, least: int) -> None:
        """Have vLLM compile as many shapes as fit the GPU together, unless they are fewer than `least`."""
        needs = {name: weights_bytes(shape) + _COMPILE_OVERHEAD_BYTES for name, shape in self._shapes.items()}
        together, room = [], self._gpu_bytes
        for name in sorted(needs, key=needs.__getitem__):
            if not self._was_compiled(name) and needs[name] <= room:
                together.append(name)
                room -= needs[name]
        if len(together) >= least:
            flags = {self._models / name: self._shapes[name].flags for name in together}
            vllm_peer.compile_side_by_side(self._vllm, flags, self._logs)
            self._say(f"vllm has been run ahead to compile {', '.join(together)}")

    def run(self) -> list[str]:
        """Measure every shape, and return those that failed."""
        names, failed = list(self._shapes), []
        self.compile_ahead(least=2)  # One alone would compile no sooner than at its real start.
        for name, following in zip(names, [*names[1:], None], strict=True):
            result, labels = self._describe_host(), self._workloads_by_server(name)
            by_engine = ([label for label in labels if label.startswith(engine)] for engine in ("ekiden", "vllm"))
            for ours, theirs in zip_longest(*by_engine):
                try:
                    self._compare(name, ours, theirs, result, following)
                except (EkidenError, OSError) as error:
                    self._say(f"{name} FAILED: {error!s:.2000} ({type(error).__name__})")
                    failed.append(name)
            for file in (self._models / name).glob("model*.safetensors*"):
                file.unlink()
        return failed

    def _workloads_by_server(self, name: str) -> dict[str, Sequence[str]]:
        """A server's label is its engine and any further flags."""
        shape = self._shapes[name]
        if self._workloads:
            return dict.fromkeys(("ekiden", "vllm"), self._workloads)
        further = shape.further or {}
        return further | {engine: shape.workloads + further.get(engine, ()) for engine in ("ekiden", "vllm")}

    def _compare(self, name: str, ours: str, theirs: str | None, result: dict[str, Any], following: str | None) -> None:
        """vLLM does its imports while Ekiden starts, and then stays frozen until Ekiden has gone."""
        model = self._models / name
        self._write_weights(name)
        self._wait_for_idle_gpu()
        with ExitStack() as stack:
            if theirs:
                log, flags = self._log_and_flags(name, theirs)
                vllm = stack.enter_context(vllm_peer.launch(self._vllm, model, log, *flags))
            log, flags = self._log_and_flags(name, ours)
            command = ekiden_command(model, *flags, "--draft", "none")  # Random weights would flatter n-grams.
            with ServerProcess(command, log) as ekiden:
                if theirs:
                    vllm.pause_at(vllm_peer.BEFORE_GPU_USE)
                    result["versions"]["vllm"] = vllm_peer.version(vllm)
                self._measure(name, ours, ekiden.wait_until_ready(), result)
            if theirs:
                self._wait_for_idle_gpu()
                vllm.resume()
                if following:
                    self._write_weights(following)
                self._measure(name, theirs, vllm.wait_until_ready(), result)

    def _log_and_flags(self, name: str, label: str) -> tuple[Path, list[str]]:
        engine, *flags = label.split()
        return self._logs / f"{name}-{engine}{''.join(flags)}.log", [*self._shapes[name].flags, *self._share, *flags]

    def _measure(self, name: str, label: str, server: Server, result: dict[str, Any]) -> None:
        """Run workloads on one server, and save `result` after each."""
        self._say(f"{name}: {label} is ready")
        vocab = min(_PROMPT_VOCAB, self._shapes[name].config["vocab_size"] // 2)
        names = self._workloads_by_server(name)[label]
        workloads = {workload: WORKLOADS[workload].scaled(self._scale) for workload in names}
        for seed, warm_up in enumerate([BATCH_WARM_UP, *warm_ups(list(workloads.values()))], len(WORKLOADS)):
            measure(server, warm_up, seed, vocab, _WORKLOAD_SECONDS)
        os.sync()  # Or the kernel might still be writing a checkpoint.
        for workload, sizes in workloads.items():
            before = _read_counters(server) if label.startswith("ekiden") else None
            seed = list(WORKLOADS).index(workload)  # All servers get the same prompts, and no two workloads share any.
            figures: dict[str, Any] = measure(server, sizes, seed, vocab, _WORKLOAD_SECONDS)
            if before is not None:
                totals = _read_counters(server)
                figures["counters"] = {key: round(value, 3) for key, value in (totals - before).items()}
                # Those at start-up too.
                result.setdefault("fallbacks", {})[label] = {key: totals[key] for key in report.FALLBACKS}
            result.setdefault(label, {})[workload] = figures
            (self._results / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
            self._say(f"{name}: {label} {workload} {figures['tokens_per_s']:,.0f} tokens/s")

    def _write_weights(self, name: str) -> None:
        if not (self._models / name / "model.safetensors.index.json").exists():
            write_weights(self._shapes[name], self._models / name)
            self._say(f"{name}: wrote the weights")

    def _wait_for_idle_gpu(self) -> None:
        """Wait until the driver has taken back a stopped server's memory, from which the next sizes its KV cache."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        while (held := self._gpu_bytes - self._query_device()[1]) > 2 * 2**30:
            if time.monotonic() > deadline:
                raise EkidenError(f"another process holds {held / 2**30:.1f} GiB of the GPU")
            time.sleep(0.2)

    def _was_compiled(self, name: str) -> bool:
        return any((self._logs / f"{name}-{kind}.log").exists() for kind in ("compile", "vllm"))

    def _describe_host(self) -> dict[str, Any]:
        versions = {package: metadata.version(package) for package in ("torch", "triton", "transformers")}
        return {
            "date": date.today().isoformat(), "card": self._card, "cpus": len(os.sched_getaffinity(0)),
            "versions": {"ekiden": self._revision, **versions},
        }  # fmt: skip

    def _say(self, news: str) -> None:
        print(f"{time.monotonic() - self._start:4.0f} s  {news}", file=sys.stderr, flush=True)


def _read_counters(server: Server) -> Counter[str]:
    """Return Ekiden's counts of fallbacks, steps and hand-offs, summed over its workers."""
    totals: Counter[str] = Counter()
    for worker in server.workers():
        local = {f"local_prefills.{reason}": count for reason, count in worker.get("local_prefill_reasons", {}).items()}
        computed = {f"{worker['role']}.prompt_tokens_computed": worker.get("prompt_tokens_computed")}
        totals.update({key: value for key, value in (worker | local | computed).items() if key in _COUNTERS})
    return totals


def _query_gpu() -> tuple[str, int]:
    """Return the first GPU's name and free bytes. PyTorch could tell too, but would keep some of them."""
    query = ["nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    name, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 1)
    return name, int(mebibytes) * 2**20


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--vllm", default="vllm serve", help="the command that starts vLLM; the model follows it")
    parser.add_argument(
        "--work", type=Path, default=Path("build/benchmark"), help="for logs and two checkpoints, 56 GB"
    )
    parser.add_argument("--results", type=Path, help="write the JSON files here, and leave the docs as they are")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="in place of each shape's; needs --results")
    parser.add_argument("--share", help="of the GPU's memory, for each engine: `recall` must outgrow it")
    parser.add_argument("--revision", help="Ekiden's commit, for the record; by default git is asked")
    parser.add_argument("--compile-only", action="store_true", help="only fill vLLM's compile cache, for later runs")
    parser.add_argument("--tiny", action="store_true", help="shrink shapes and workloads, to try this script on a CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"there is no shape {', '.join(sorted(unknown))}")
    if (arguments.tiny or arguments.workloads) and not arguments.results:
        parser.error("--tiny and --workloads need --results, as their figures must not reach the docs")
    arguments.shapes = arguments.shapes or list(SHAPES)
    arguments.work, arguments.results = arguments.work.resolve(), arguments.results or report.RESULTS
    if not arguments.revision:
        arguments.revision = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    comparison = Comparison(arguments)
    if arguments.compile_only:
        comparison.compile_ahead(least=1)
        return
    gc.freeze()  # This process is the load generator, which must not pause to go through PyTorch's objects.
    failed = comparison.run()
    results = report.load(arguments.results)
    print(report.markdown(results))
    if arguments.results == report.RESULTS:
        report.publish(results)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}; the logs are in {arguments.work / 'logs'}")


if __name__ == "__main__":
    main()
