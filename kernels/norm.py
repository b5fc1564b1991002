"""Fused residual add and RMSNorm. One program sums one row, always in the same order, so it is batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Add `update` to `residual` in place, and return the RMSNorm of the sum."""
    return (add_norm_triton if residual.is_cuda else add_norm_torch)(residual, update, weight, eps)


def norm_torch(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x_fp32 = x.float()
    scale = (x_fp32 * x_fp32).sum(dim=-1, keepdim=True).div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x_fp32 * scale).mul_(weight).to(x.dtype)


def add_norm_torch(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    if update is not None:
        residual += update
    return norm_torch(residual, weight, eps)


def add_norm_triton(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    tile = triton.next_power_of_2(width)
    warps = min(8, max(1, tile // 512))
    _add_norm[(rows,)](residual, update, weight, out, eps, width, tile, num_warps=warps, **launch_options(out.device))
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gamma = tl.load(weight + columns, mask).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(residual + offsets, mask, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, mask, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, mask)
    x_fp32 = x.to(tl.float32)
    tl.store(out + offsets, x_fp32 * tl.rsqrt(tl.sum(x_fp32 * x_fp32) / WIDTH + EPS) * gamma, mask)
