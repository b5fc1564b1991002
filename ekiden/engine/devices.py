"""The devices of this machine, and how much memory they have."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ekiden.core.errors import StartupError

# oneDNN and PyTorch each keep a kernel for every GEMM shape. Their default of 1,024 takes hundreds of MiB.
_KERNEL_CACHES, _CACHED_KERNELS = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), 32
# The limit, the usage, the statistics, and the line in them for file cache that can be dropped: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_active_file", "total_inactive_file"),
    ),
)


class Memory(NamedTuple):
    free: int
    total: int


@dataclass
class PeakMemory:
    growth: int = 0


def choose_device(name: str) -> torch.device:
    """The device that `--device` means, whether or not this machine has it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device("cuda:0" if name == "cuda" else name)


def use_device(device: torch.device) -> None:
    """Set up the calling thread to drive the device."""
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())
    else:
        for name in _KERNEL_CACHES:
            os.environ.setdefault(name, str(_CACHED_KERNELS))


def device_memory(device: torch.device) -> Memory:
    if device.type == "cpu":
        return host_memory()
    if device.index >= torch.cuda.device_count():
        raise StartupError(f"--device asks for {device}, and PyTorch sees {torch.cuda.device_count()} GPUs")
    return Memory(*torch.cuda.mem_get_info(device))


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> Memory:
    """The host's free and total memory. In a container, what its cgroup limit leaves."""
    machine = psutil.virtual_memory()
    for limit_file, usage_file, statistics_file, droppable in _CGROUP_FILES:
        if (cgroup / limit_file).exists() and (limit := (cgroup / limit_file).read_text().strip()).isdigit():
            statistics = dict(line.split() for line in (cgroup / statistics_file).read_text().splitlines())
            used = int((cgroup / usage_file).read_text()) - sum(int(statistics.get(key, 0)) for key in droppable)
            return Memory(min(machine.available, int(limit) - used), min(machine.total, int(limit)))
    return Memory(machine.available, machine.total)


@contextmanager
def watch_peak(device: torch.device) -> Iterator[PeakMemory]:
    """Measure how far this process's memory rises within the `with`: its tensors on a GPU, or its resident set."""
    peak = PeakMemory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.growth = torch.cuda.max_memory_allocated(device) - before
        return

    process, done = psutil.Process(), threading.Event()
    before = process.memory_info().rss

    def sample() -> None:
        while not done.wait(0.002):
            peak.growth = max(peak.growth, process.memory_info().rss - before)

    threading.Thread(target=sample).start()
    try:
        yield peak
    finally:
        done.set()


def device_kind(device: torch.device) -> str:
    """The device's model. Devices of one kind give the same bits."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"
