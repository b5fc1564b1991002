"""The reduction of a tensor-parallel all-reduce, in an order that neither the batch nor the number of ranks changes.

Neighbours are added in pairs, for as long as their count is even, and the rest in order. Each sum is rounded to the
model's dtype, as it must be wherever a rank sends it.
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options

_TILE_VALUES = 4096


def sum_tree(parts: torch.Tensor) -> torch.Tensor:
    """Sum partial results, from [parts, ...] to [...]."""
    if len(parts) == 1:
        return parts[0]
    return (sum_tree_triton if parts.is_cuda else sum_tree_torch)(parts)


def sum_tree_torch(parts: torch.Tensor) -> torch.Tensor:
    while len(parts) % 2 == 0:
        parts = parts[::2] + parts[1::2]
    return sum(parts[1:], parts[0].float()).to(parts.dtype)


def sum_tree_triton(parts: torch.Tensor) -> torch.Tensor:
    out, leaves = torch.empty_like(parts[0]), len(parts) & -len(parts)
    tile = max(128, _TILE_VALUES // leaves)
    _sum_tree[(triton.cdiv(out.numel(), tile),)](
        parts, out, out.numel(), len(parts), leaves, leaves.bit_length() - 1, tile, **launch_options(out.device)
    )
    return out


@triton.jit
def _sum_tree(
    parts: tl.tensor,
    out: tl.tensor,
    count: int,
    PARTS: tl.constexpr,
    LEAVES: tl.constexpr,
    LEVELS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    acc = tl.zeros((TILE, 1), tl.float32)
    await_inputs(OVERLAP)
    for first in tl.static_range(0, PARTS, LEAVES):
        sums = tl.load(parts + (first + tl.arange(0, LEAVES)[None, :]).to(tl.int64) * count + offsets, offsets < count)
        for level in tl.static_range(1, LEVELS + 1):
            left, right = tl.split(sums.reshape(TILE, LEAVES >> level, 2))
            sums = (left.to(tl.float32) + right.to(tl.float32)).to(left.dtype)
        acc += sums.to(tl.float32)
    tl.store(out + offsets, acc, offsets < count)
