"""Launch support for all kernels: host-to-device copies, and programmatic dependent launch (PDL)."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The second is its name in Triton 3.6.
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


def stage(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Queue a copy to the device without waiting. Each call has its own pinned buffer, kept until the copy has run."""
    host = torch.from_numpy(np.ascontiguousarray(values))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def stage_into(out: torch.Tensor, values: NDArray[Any]) -> None:
    """Queue a copy into a tensor on the device, as `stage` does."""
    host = torch.from_numpy(values)
    out.copy_(host.pin_memory() if out.is_cuda else host, non_blocking=True)


@cache
def is_before_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@cache
def has_hoppers_shared_memory(device: torch.device) -> bool:
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return not gpu or gpu.shared_memory_per_block_optin >= 227 * 2**10


@cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """Return the options for a kernel that calls `await_inputs`: PDL from Hopper on, and no FMA fusion.

    The compiler may not fuse arithmetic, as that changes bits.
    """
    overlap = device.type == "cuda" and not is_before_hopper(device)
    return {"OVERLAP": overlap, "launch_pdl": overlap, "enable_fp_fusion": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, LAUNCH_NEXT: tl.constexpr = True) -> None:
    """The PDL barrier: wait for the previous kernel, then let the next one run as far as its own barrier.

    Ahead of this call a kernel writes nothing, and reads nothing that the previous kernel writes. Without `LAUNCH_NEXT`
    the next one waits for the end. Its programs would take the first places that fall free, and so crowd on a few SMs,
    which slows a compute-bound kernel such as a quantised GEMM.
    """
    if OVERLAP:
        gdc_wait()
        if LAUNCH_NEXT:
            gdc_launch_dependents()


@triton.jit
def await_dot(acc: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """Wait for an asynchronous `tl.dot` (wgmma), and return its accumulator unchanged.

    A loop needs this if it computes the dot's left operand and does not otherwise touch the accumulator. Triton 3.6
    would put the next operand into registers that the last dot still reads. Any use of the result makes it wait.
    """
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, False, 1) if HOPPER else acc
