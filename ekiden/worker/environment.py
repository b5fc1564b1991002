"""Settings of the machine under which hand-offs would fail later, and without saying why."""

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

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
RDMA_DEVICES = Path("/dev/infiniband")
LEAST_SHARED_MEMORY = 16 * 2**20
# For UCX's queues and buffers.
_LOCKED_BYTES = 2**30
_CAP_IPC_LOCK = 14


def check_environment(plan: DevicePlan) -> None:
    check_allocator(plan.device)
    check_shared_memory()
    if any(RDMA_DEVICES.glob("uverbs*")) and not may_lock_any_memory():
        _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        needed = _LOCKED_BYTES + (plan.budget.pool_bytes if plan.device.type == "cpu" else 0)
        if most != resource.RLIM_INFINITY and most < needed:
            log.warning(
                "only %s of memory may be locked, and RDMA may need %s. Set `ulimit -l unlimited`, or add IPC_LOCK",
                *map(format_size, (most, needed)),
            )


def check_shared_memory() -> int:
    """Returns the free bytes. Without any, UCX uses other means."""
    if not SHARED_MEMORY.is_dir():
        return 0
    if (free := shutil.disk_usage(SHARED_MEMORY).free) < LEAST_SHARED_MEMORY:
        raise StartupError(
            f"{SHARED_MEMORY} has {format_size(free)} free, and UCX needs {format_size(LEAST_SHARED_MEMORY)} for each "
            "worker. Give it more: --shm-size in Docker, or shmSize in the chart"
        )
    return free


def check_allocator(device: torch.device) -> None:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF") if device.type == "cuda" else ():
        if re.search(r"expandable_segments\s*:\s*True|cudaMallocAsync", os.environ.get(name, "")):
            raise StartupError(
                f"{name} is {os.environ[name]}, and workers cannot share such memory through CUDA IPC. Unset it"
            )


def may_lock_any_memory() -> bool:
    (capabilities,) = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(int(capabilities, 16) >> _CAP_IPC_LOCK & 1)
