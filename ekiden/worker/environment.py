"""Start-up checks for machine settings under which KV hand-offs would fail later, with no clear error."""

import logging
import os
import re
import resource
import shutil
from pathlib import Path

import torch

from ekiden.core.errors import StartupError
from ekiden.core.settings import format_size
from ekiden.engine.plan import DevicePlan
from ekiden.kv_transfer import backend

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
RDMA_DEVICES = Path("/dev/infiniband")
MIN_SHARED_MEMORY_BYTES = 16 * 2**20
# For UCX's queues and buffers.
_LOCKED_BYTES = 2**30
_CAP_IPC_LOCK = 14


def check_environment(plan: DevicePlan) -> None:
    check_allocator(plan.device)
    backend.prepare()
    check_shared_memory()
    if any(RDMA_DEVICES.glob("uverbs*")) and not may_lock_any_memory():
        _, hard_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard_limit, hard_limit))
        needed = _LOCKED_BYTES + (plan.budget.pool_bytes if plan.device.type == "cpu" else 0)
        if hard_limit != resource.RLIM_INFINITY and hard_limit < needed:
            log.warning(
                "only %s of memory may be locked, and RDMA may need %s. Set `ulimit -l unlimited`, or add IPC_LOCK",
                *map(format_size, (hard_limit, needed)),
            )


def check_shared_memory() -> int:
    """Refuse a nearly full /dev/shm, and return its free bytes. If there is no /dev/shm, UCX does without."""
    if not SHARED_MEMORY.is_dir():
        return 0
    if (free := shutil.disk_usage(SHARED_MEMORY).free) < MIN_SHARED_MEMORY_BYTES:
        raise StartupError(
            f"{SHARED_MEMORY} has {format_size(free)} free, and UCX needs {format_size(MIN_SHARED_MEMORY_BYTES)} "
            "for each worker. Give it more: --shm-size in Docker, or shmSize in the chart"
        )
    return free


def check_allocator(device: torch.device) -> None:
    """Refuse PyTorch allocator settings whose memory CUDA IPC cannot share."""
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF") if device.type == "cuda" else ():
        if re.search(r"expandable_segments\s*:\s*True|cudaMallocAsync", os.environ.get(name, "")):
            raise StartupError(
                f"{name} is {os.environ[name]}, and workers cannot share such memory through CUDA IPC. Unset it"
            )


def may_lock_any_memory() -> bool:
    (capabilities,) = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(int(capabilities, 16) >> _CAP_IPC_LOCK & 1)
