"""Checks and limits that keep a device's real memory use within its plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ekiden.core.errors import StartupError
from ekiden.core.settings import format_size
from ekiden.engine.devices import device_memory, host_memory
from ekiden.engine.plan import RUNTIME_BYTES, DevicePlan, Plan


def check_free(plans: Sequence[DevicePlan], weights_held: bool = False, runtime_held: bool = False) -> None:
    """Refuse plans for one device that its free memory does not hold."""
    device = plans[0].device
    sharing = [plan for plan in plans if isinstance(plan, Plan) and device.type == "cuda"]
    weights = sum(plan.budget.weights_bytes for plan in plans) - sum(plan.budget.weights_bytes for plan in sharing[1:])
    needed = (
        sum(plan.bytes_without_weights for plan in plans)
        + (not weights_held) * weights
        - runtime_held * RUNTIME_BYTES[device.type]
    )
    if needed > (free := device_memory(device).free):
        raise StartupError(
            f"{format_size(needed)} of memory is needed on {device}, and {format_size(free)} is free. "
            f"Lower --memory, which gives a worker {format_size(max(plan.budget.memory_bytes for plan in plans))}, "
            "or any --gpu-memory-utilization, or start fewer workers"
        )


def check_host_free(plans: Sequence[DevicePlan]) -> None:
    """Refuse host caches that this machine's free memory does not hold. A plan counts once for each of its ranks."""
    caches = sum(plan.budget.host_cache_bytes for plan in plans)
    workers = sum(plan.budget.memory_bytes - RUNTIME_BYTES["cpu"] for plan in plans if plan.device.type == "cpu")
    if caches and caches > (free := host_memory().free - workers):
        raise StartupError(
            f"the host cache takes {format_size(caches)}, and {format_size(free)} is free. Lower --host-cache"
        )


def check_reserve(plan: DevicePlan, used: int, flags: str = "--max-step-tokens or --max-requests") -> None:
    """Refuse to start if the largest step has `used` more memory than the plan reserves.

    On a CPU, `used` includes what the libraries took for themselves.
    """
    allowed = plan.budget.reserve_bytes - (RUNTIME_BYTES["cuda"] if plan.device.type == "cuda" else 0)
    if used > allowed:
        raise StartupError(
            f"the largest step took {format_size(used)}, and the reserve allows {format_size(allowed)}. Lower {flags}"
        )


def limit_memory(plan: DevicePlan, weights_shared: bool) -> None:
    """Cap PyTorch's GPU allocator at the budget, past which it frees its cached memory instead of taking more."""
    if plan.device.type == "cuda":
        tensors = (
            plan.bytes_without_weights - RUNTIME_BYTES["cuda"] + (0 if weights_shared else plan.budget.weights_bytes)
        )
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(plan.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, tensors / total), plan.device)


@contextmanager
def explain_out_of_memory(plan: DevicePlan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{plan.device} ran out of memory before this worker had its {format_size(plan.budget.memory_bytes)}. "
            "If other processes use the device, lower --memory"
        ) from None
