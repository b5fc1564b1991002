"""A vision tower's LayerNorm and RMSNorm. Each row is summed alone, in one order, so they are batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch
from ekiden.kernels.vision.packed import Packed


def normalize(
    x: torch.Tensor,
    gamma: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    packed: Packed,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Apply LayerNorm if there is a bias, or else RMSNorm. With a `residual`, the result is added to that in place."""
    if x.is_cuda:
        return normalize_triton(x, gamma, bias, eps, packed, residual)
    return normalize_torch(x, gamma, bias, eps, residual)


def normalize_torch(
    x: torch.Tensor, gamma: torch.Tensor, bias: torch.Tensor | None, eps: float, residual: torch.Tensor | None = None
) -> torch.Tensor:
    if bias is None:
        out = norm_torch(x, gamma, eps)
    else:
        out, _, scale = torch.native_layer_norm(x, gamma.shape, gamma, bias, eps)
        out.masked_fill_(scale == 0, torch.nan)  # As `norm_scale` does.
    return out if residual is None else residual.add_(out)


def normalize_triton(
    x: torch.Tensor,
    gamma: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    packed: Packed,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    rows, width = x.shape
    out, tile = torch.empty_like(x) if residual is None else residual, triton.next_power_of_2(width)
    _normalize[(rows,)](
        x, gamma, bias, out, packed.real_tokens, rows // packed.tokens, eps, width, tile, residual is not None,
        num_warps=min(8, max(1, tile // 1024)), **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows_per_token"])
def _normalize(
    x: tl.tensor,
    gamma: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    real_tokens: tl.tensor,
    rows_per_token: int,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows = tl.load(real_tokens) * rows_per_token
    await_inputs(OVERLAP)
    if tl.program_id(0) < rows:
        columns = tl.arange(0, TILE)
        mask, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
        row = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
        if bias is not None:
            row = tl.where(mask, row - tl.sum(row) / WIDTH, 0.0)
        row *= norm_scale(tl.sum(row * row) / WIDTH + EPS) * tl.load(gamma + columns, mask).to(tl.float32)
        if bias is not None:
            row += tl.load(bias + columns, mask).to(tl.float32)
        if ADD:
            row += tl.load(out + offsets, mask).to(tl.float32)
        tl.store(out + offsets, row, mask)
