"""What the kernels share about being launched: staging their inputs, and what may overlap."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def stage(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Queue a copy to the device without waiting. Each call has its own pinned buffer, kept until the copy has run."""
    host = torch.from_numpy(np.ascontiguousarray(values))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


@cache
def is_before_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


@cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """Options for a kernel that calls `await_inputs`. The compiler may not fuse arithmetic, as that changes bits."""
    overlap = device.type == "cuda" and not is_before_hopper(device)
    return {"OVERLAP": overlap, "launch_pdl": overlap, "enable_fp_fusion": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, ADMIT: tl.constexpr = True) -> None:
    """Wait for the kernel before this one, then let the next one start as far as its own call of this function.

    Ahead of this call a kernel writes nothing, and reads nothing that the kernel before it writes.
    Without `ADMIT` the next one waits for the end. Its programs would take the first places that fall free, and so
    crowd on a few multiprocessors, which slows a kernel that arithmetic limits, such as a quantised product.
    """
    if OVERLAP:
        gdc_wait()
        if ADMIT:
            gdc_launch_dependents()


@triton.jit
def await_dot(total: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """For a loop that computes its product's left operand, and leaves the running sum alone.

    Triton 3.6 would put the next operand into registers that the last product still reads. Any use makes it wait.
    """
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1) if HOPPER else total
