"""Starts the servers of a comparison, group by group, with their checkpoints.

Starts take longer than measurements, so they overlap each other. They never overlap a measurement.
"""

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import synthetic_drafts
import vllm_peer
from servers import ServerProcess, ekiden_command
from shapes import Shape
from write_checkpoint import weights_bytes, write_config, write_weights

from ekiden.core.errors import EkidenError

_GIB = 2**30
_RELEASE_SECONDS = 30
_COMPILE_OVERHEAD_BYTES = 5 * _GIB  # What a compiling vLLM needs beside the weights.
# Of its share, vLLM keeps this much from its KV cache. Its graphs and its context come on top.
_VLLM_ACTIVATION_BYTES, _SPARE_BYTES = _GIB, 3 * _GIB


class Entrant(NamedTuple):
    """One server of a shape."""

    shape: str
    label: str  # Its engine and any further flags.
    workloads: Sequence[str]

    @property
    def is_vllm(self) -> bool:
        return self.label.startswith("vllm")


class Device(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int


def query_gpu() -> Device:
    """Describe the first GPU. PyTorch could tell too, but would keep some of its memory."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,memory.free", "--format=csv,noheader,nounits"]
    name, total, free = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 2)
    return Device(name, int(total) * 2**20, int(free) * 2**20)


class Lineup:
    def __init__(
        self, shapes: Mapping[str, Shape], vllm: Sequence[str], work: Path, on_gpu: bool, side_by_side: bool
    ) -> None:
        """With `side_by_side`, each server gets only its shape's memory, and a group is as many as fit."""
        self._shapes, self._vllm, self._side_by_side = shapes, vllm, side_by_side
        self._query_device = query_gpu if on_gpu else lambda: Device("CPU", 128 * _GIB, 128 * _GIB)
        self.device, self.logs, self._start = self._query_device(), work / "logs", time.monotonic()
        self.logs.mkdir(parents=True, exist_ok=True)
        self._models = {  # Shapes that differ only in flags or workloads share a checkpoint.
            name: work / "models" / next(first for first in shapes if shapes[first].has_weights_of(shape))
            for name, shape in shapes.items()
        }
        self._head = work / "models" / "eagle3"
        for name, shape in shapes.items():
            if self._models[name].name == name:
                write_config(shape, self._models[name])
        self._paused: dict[Entrant, ServerProcess] = {}

    def card(self, shape: str) -> str:
        return self.device.name + f", {self._shapes[shape].gibibytes} GiB for each" * self._side_by_side

    def group(self, entrants: Sequence[Entrant]) -> list[list[Entrant]]:
        """Divide the entrants, in their order, into groups that the GPU holds together."""
        groups: list[list[Entrant]] = []
        room = 0
        for entrant in entrants:
            needed = self._shapes[entrant.shape].gibibytes * _GIB
            if needed > room or not self._side_by_side:
                groups.append([])
                room = self.device.free_bytes - _SPARE_BYTES
            groups[-1].append(entrant)
            room -= needed
        return groups

    def compile_ahead(self, names: Sequence[str]) -> None:
        """Have vLLM compile as many of these shapes as fit the GPU together."""
        together: list[tuple[Path, Sequence[str]]] = []
        room = self.device.free_bytes
        for name in names:
            shape, model = self._shapes[name], self._models[name]
            needed = weights_bytes(shape) + _COMPILE_OVERHEAD_BYTES
            if (model, shape.flags) not in together and needed <= room:
                together.append((model, shape.flags))
                room -= needed
        if len(together) > 1:  # One alone would compile no sooner than at its real start.
            vllm_peer.compile_side_by_side(self._vllm, together, self.logs)
            self.say(f"vllm has been run ahead to compile {len(together)} models")

    @contextmanager
    def started(self, group: Sequence[Entrant], following: Sequence[Entrant]) -> Iterator[list[ServerProcess]]:
        """Launch a group's servers. Any vLLM of the `following` group does its imports meanwhile, and is frozen."""
        self._write_weights(group)
        self._wait_for_idle_gpu()
        with ExitStack() as stack:
            processes = [stack.enter_context(self._paused.pop(own, None) or self._launch(own)) for own in group]
            for process in processes:
                process.resume()
            self._write_head(following)
            self._paused |= {entrant: self._launch(entrant) for entrant in following if entrant.is_vllm}
            with ThreadPoolExecutor() as threads:  # One that fails is reported by its own group.
                for process in self._paused.values():
                    threads.submit(process.pause_at, vllm_peer.BEFORE_GPU_USE)
            self._delete_weights(but=[*group, *following])
            self._write_weights(following)
            yield processes

    def close(self) -> None:
        for process in self._paused.values():
            process.stop()
        self._delete_weights(but=[])

    def say(self, news: str) -> None:
        print(f"{time.monotonic() - self._start:4.0f} s  {news}", file=sys.stderr, flush=True)

    def _launch(self, entrant: Entrant) -> ServerProcess:
        shape, model, (engine, *own) = self._shapes[entrant.shape], self._models[entrant.shape], entrant.label.split()
        log = self.logs / f"{entrant.shape}-{engine}{''.join(own)}.log"
        flags = [*shape.flags, *synthetic_drafts.fill_in(own, self._head)]
        if self._side_by_side:
            flags += "--gpu-memory-utilization", f"{shape.gibibytes * _GIB / self.device.total_bytes:.4f}"
        if not entrant.is_vllm:  # Random weights would flatter n-grams.
            command = ekiden_command(model, *(() if "--draft" in flags else ("--draft", "none")), *flags)
            return ServerProcess(command, log, synthetic_drafts.environment(own))
        if self._side_by_side:  # It would count what its neighbours take as its own.
            cache_bytes = shape.gibibytes * _GIB - weights_bytes(shape) - _VLLM_ACTIVATION_BYTES
            flags += "--kv-cache-memory-bytes", str(cache_bytes)
        return vllm_peer.launch(self._vllm, model, log, *flags)

    def _write_weights(self, group: Sequence[Entrant]) -> None:
        self._write_head(group)
        for entrant in group:
            if not ((model := self._models[entrant.shape]) / "model.safetensors.index.json").exists():
                write_weights(self._shapes[entrant.shape], model)
                self.say(f"{model.name}: wrote the weights")

    def _write_head(self, group: Sequence[Entrant]) -> None:
        for entrant in group:
            if synthetic_drafts.HEAD in entrant.label and not self._head.exists():
                synthetic_drafts.write_head(self._shapes[entrant.shape].config, self._head)

    def _delete_weights(self, but: Sequence[Entrant]) -> None:
        for model in set(self._models.values()) - {self._models[entrant.shape] for entrant in but}:
            for file in model.glob("model*.safetensors*"):
                file.unlink()

    def _wait_for_idle_gpu(self) -> None:
        """Wait until the driver has taken back stopped servers' memory, from which the next size their KV caches."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        while (held := self.device.free_bytes - self._query_device().free_bytes) > 2 * _GIB:
            if time.monotonic() > deadline:
                raise EkidenError(f"another process holds {held / _GIB:.1f} GiB of the GPU")
            time.sleep(0.2)
