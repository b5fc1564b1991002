"""Fused residual add and RMSNorm. One program sums one row, always in the same order, so it is batch-invariant."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ekiden.kernels.fp8 import FP8_BLOCK, Fp8Rows, Rows, Scaling, quantize_torch, store_fp8
from ekiden.kernels.launch import await_inputs, launch_options


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Add `update` to `residual` in place, and return the RMSNorm of the sum."""
    return (add_norm_triton if residual.is_cuda else add_norm_torch)(residual, update, weight, eps)


def add_norm_for(
    scaling: Scaling | None, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> Rows:
    """Do as `add_norm`, and in the same pass quantise the result for a layer that takes FP8."""
    if not scaling:
        return add_norm(residual, update, weight, eps)
    if residual.is_cuda:
        rows = Fp8Rows.empty(residual, residual.shape[1], scaling)
        return replace(rows, original=add_norm_triton(residual, update, weight, eps, rows))
    normed = add_norm_torch(residual, update, weight, eps)
    return replace(quantize_torch(normed, scaling), original=normed)


def norm_scale_torch(squares: torch.Tensor) -> torch.Tensor:
    """Compute `norm_scale` in place."""
    return torch.threshold_(squares.rsqrt_(), 0, torch.nan)


@triton.jit
def norm_scale(squares: tl.tensor) -> tl.tensor:
    """Compute 1 / sqrt(squares). If they have overflowed, that is NaN and not 0, so that the request fails."""
    scale = tl.rsqrt(squares)
    return tl.where(scale > 0, scale, float("nan"))


def norm_torch(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x_fp32 = x.float()
    scale = norm_scale_torch((x_fp32 * x_fp32).sum(dim=-1, keepdim=True).div_(x.shape[-1]).add_(eps))
    return (x_fp32 * scale).mul_(weight).to(x.dtype)


def add_norm_torch(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    if update is not None:
        residual += update
    return norm_torch(residual, weight, eps)


def add_norm_triton(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, fp8: Fp8Rows | None = None
) -> torch.Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    tile = max(triton.next_power_of_2(width), FP8_BLOCK if fp8 else 1)
    warps = min(8, max(1, tile // 512))
    scaling = fp8.scaling if fp8 else Scaling()
    _add_norm[(rows,)](
        residual, update, weight, out, fp8 and fp8.codes, fp8 and fp8.scales, scaling.static, *scaling[:2], eps, width,
        tile, num_warps=warps, **launch_options(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    BY_GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    mask = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    offsets = row * WIDTH + columns
    gamma = tl.load(weight + columns, mask, other=0.0).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(residual + offsets, mask, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, mask, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, mask)
    x_fp32 = x.to(tl.float32)
    normed = (x_fp32 * norm_scale(tl.sum(x_fp32 * x_fp32) / WIDTH + EPS) * gamma).to(x.dtype)
    tl.store(out + offsets, normed, mask)
    if codes is not None:
        store_fp8(normed, row, 0, codes, scales, static, BY_GROUP, POWER_OF_TWO, WIDTH)
