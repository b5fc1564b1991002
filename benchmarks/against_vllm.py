"""Measure Ekiden and vLLM in turn on one GPU, shape by shape, and rewrite the table and plot of docs/performance.md.

Each shape's figures go to its own JSON file as they come, so a run may cover some shapes, or be cut off.
"""

import argparse
import gc
import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import date
from importlib import metadata
from itertools import zip_longest
from pathlib import Path
from typing import Any

import report
import vllm_peer
from lineup import Entrant, Lineup
from servers import Server, ServerProcess, measure
from shapes import SHAPES, Shape, tiny

from ekiden.bench.figures import Figures
from ekiden.bench.workloads import BATCH_WARM_UP, WORKLOADS, Workload, warm_ups
from ekiden.core.errors import EkidenError

_PROMPT_VOCAB = 49_000
_WORKLOAD_SECONDS = 180
_TINY_SCALE = 0.03
_ATTEMPTS, _SEEDS_APART = 3, 100
# For some models vLLM compiles further kernels at its first steps of many tokens.
_LONG_WARM_UP = Workload(24, 24, 1500, 4, rate=40, varied=True)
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
    "draft_tokens",
    "draft_tokens_accepted",
    "prefill.prompt_tokens_computed",
    "decode.prompt_tokens_computed",
)


class Comparison:
    def __init__(self, shapes: Mapping[str, Shape], lineup: Lineup, folder: Path, revision: str, scale: float) -> None:
        self._shapes, self._lineup, self._folder, self._scale = shapes, lineup, folder, scale
        versions = {package: metadata.version(package) for package in ("torch", "triton", "transformers")}
        self.results: report.Results = {
            name: {
                "date": date.today().isoformat(), "card": lineup.card(name), "cpus": len(os.sched_getaffinity(0)),
                "versions": {"ekiden": revision, **versions},
            }
            for name in shapes
        }  # fmt: skip
        self.failed: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, group: Sequence[Entrant], following: Sequence[Entrant]) -> None:
        """Wait until all of a group's servers are ready, and then measure one at a time."""
        with self._lineup.started(group, following) as processes:
            ready = []
            for entrant, process in zip(group, processes, strict=True):
                with self._noting_failure(entrant, process):
                    ready.append((entrant, process, process.wait_until_ready()))
                    self._lineup.say(f"{entrant.shape}: {entrant.label} is ready")
            os.sync()  # Or the kernel might still be writing a checkpoint.
            for entrant, process, server in ready:
                if entrant.is_vllm:
                    self.results[entrant.shape]["versions"]["vllm"] = vllm_peer.version(process)
                with self._noting_failure(entrant, process):
                    self._measure(entrant, server)

    @contextmanager
    def _noting_failure(self, entrant: Entrant, process: ServerProcess) -> Iterator[None]:
        try:
            yield
        except (EkidenError, OSError) as error:
            self._lineup.say(f"{entrant.shape}: {entrant.label} FAILED: {error!s:.2000} ({type(error).__name__})")
            self.failed.append(f"{entrant.shape} ({entrant.label})")
            process.stop()

    def _measure(self, entrant: Entrant, server: Server) -> None:
        """Run workloads on one server, and save its shape's figures after each."""
        name, label, result = entrant.shape, entrant.label, self.results[entrant.shape]
        vocab = min(_PROMPT_VOCAB, self._shapes[name].config["vocab_size"] // 2)
        workloads = {workload: WORKLOADS[workload].scaled(self._scale) for workload in entrant.workloads}
        long = [_LONG_WARM_UP.scaled(self._scale)] if "long" in workloads else []
        for seed, warm_up in enumerate([BATCH_WARM_UP, *warm_ups(list(workloads.values())), *long], len(WORKLOADS)):
            measure(server, warm_up, seed, vocab, _WORKLOAD_SECONDS)
        for workload, sizes in workloads.items():
            before = None if entrant.is_vllm else _read_counters(server)
            seed = list(WORKLOADS).index(workload)  # All servers get the same prompts, and no two workloads share any.
            figures: dict[str, Any] = (_measure_vllm if entrant.is_vllm else measure)(
                server, sizes, seed, vocab, _WORKLOAD_SECONDS
            )
            if before is not None:
                totals = _read_counters(server)
                figures["counters"] = {key: round(value, 3) for key, value in (totals - before).items()}
                # Those at start-up too.
                result.setdefault("fallbacks", {})[label] = {key: totals[key] for key in report.FALLBACKS}
            result.setdefault(label, {})[workload] = figures
            (self._folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
            self._lineup.say(f"{name}: {label} {workload} {figures['tokens_per_s']:,.0f} tokens/s")


def list_entrants(name: str, shape: Shape) -> list[Entrant]:
    servers = dict.fromkeys(("ekiden", "vllm"), shape.workloads) if shape.workloads else {}
    for label, workloads in (shape.further or {}).items():
        servers[label] = servers.get(label, ()) + workloads
    return [Entrant(name, label, workloads) for label, workloads in servers.items()]


def _measure_vllm(server: Server, workload: Workload, seed: int, vocab: int, seconds: float) -> Figures:
    """Measure again, with other prompts of the same lengths, for as long as vLLM stops to compile a kernel."""
    for own_seed in range(seed, _ATTEMPTS * _SEEDS_APART, _SEEDS_APART):
        kernels = vllm_peer.count_kernels()
        figures = measure(server, workload, own_seed, vocab, seconds)
        if vllm_peer.count_kernels() == kernels:
            return figures
    raise EkidenError(f"it compiled kernels in each of {_ATTEMPTS} attempts. They are cached now, so run this again")


def _read_counters(server: Server) -> Counter[str]:
    """Return Ekiden's counts of fallbacks, steps and hand-offs, summed over its workers."""
    totals: Counter[str] = Counter()
    for worker in server.workers():
        local = {f"local_prefills.{reason}": count for reason, count in worker.get("local_prefill_reasons", {}).items()}
        computed = {f"{worker['role']}.prompt_tokens_computed": worker.get("prompt_tokens_computed")}
        totals.update({key: value for key, value in (worker | local | computed).items() if key in _COUNTERS})
    return totals


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--vllm", default="vllm serve", help="the command that starts vLLM; the model follows it")
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"), help="for logs and checkpoints, 56 GB")
    parser.add_argument("--results", type=Path, help="write the JSON files here, and leave the docs as they are")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="in place of each shape's; needs --results")
    parser.add_argument(
        "--side-by-side", action="store_true", help="cap each server's memory, and start as many together as fit"
    )
    parser.add_argument("--revision", help="Ekiden's commit, for the record; by default git is asked")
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
    shapes = {name: tiny(SHAPES[name]) if arguments.tiny else SHAPES[name] for name in arguments.shapes}
    if arguments.workloads:
        shapes = {
            name: own._replace(workloads=tuple(arguments.workloads), further=None) for name, own in shapes.items()
        }
    lineup = Lineup(shapes, shlex.split(arguments.vllm), arguments.work, not arguments.tiny, arguments.side_by_side)
    comparison = Comparison(shapes, lineup, arguments.results, arguments.revision, _TINY_SCALE if arguments.tiny else 1)
    groups = lineup.group([entrant for name, shape in shapes.items() for entrant in list_entrants(name, shape)])
    gc.freeze()  # This process is the load generator, which must not pause to go through PyTorch's objects.
    with closing(lineup):
        lineup.compile_ahead(list(shapes))
        for group, following in zip_longest(groups, groups[1:], fillvalue=[]):
            comparison.run(group, following)
    results = report.load(arguments.results)
    print(report.markdown(results))
    if arguments.results == report.RESULTS:
        report.publish(results)
    if comparison.failed:
        sys.exit(f"failed: {', '.join(comparison.failed)}; the logs are in {lineup.logs}")


if __name__ == "__main__":
    main()
