"""A vision tower's LayerNorm and RMSNorm. Each row is summed alone, in one order, so they are batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_torch
from ekiden.kernels.vision.packed import Packed


def normalize(
    x: torch.Tensor, gamma: torch.Tensor, bias: torch.Tensor | None, eps: float, packed: Packed
) -> torch.Tensor:
    """Apply LayerNorm if there is a bias, or else RMSNorm."""
    return normalize_triton(x, gamma, bias, eps, packed) if x.is_cuda else normalize_torch(x, gamma, bias, eps)


def normalize_torch(x: torch.Tensor, gamma: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    if bias is None:
        return norm_torch(x, gamma, eps)
    return torch.nn.functional.layer_norm(x, gamma.shape, gamma, bias, eps)


def normalize_triton(
    x: torch.Tensor, gamma: torch.Tensor, bias: torch.Tensor | None, eps: float, packed: Packed
) -> torch.Tensor:
    rows, width = x.shape
    out, tile = torch.empty_like(x), triton.next_power_of_2(width)
    _normalize[(rows,)](
        x, gamma, bias, out, packed.real_tokens, rows // packed.tokens, eps, width, tile,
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
        row *= tl.rsqrt(tl.sum(row * row) / WIDTH + EPS) * tl.load(gamma + columns, mask).to(tl.float32)
        if bias is not None:
            row += tl.load(bias + columns, mask).to(tl.float32)
        tl.store(out + offsets, row, mask)
