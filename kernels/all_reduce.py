"""The reduction of a tensor-parallel all-reduce.

It adds in float32 and in rank order, which a collective library would not keep, and so is batch-invariant.
"""

import torch
import triton
import triton.language as tl


def sum_ranks(parts: torch.Tensor) -> torch.Tensor:
    """Sum the ranks' partial results, from [ranks, values] to [values]."""
    return (sum_ranks_triton if parts.is_cuda else sum_ranks_torch)(parts)


def sum_ranks_torch(parts: torch.Tensor) -> torch.Tensor:
    return sum(parts[1:], parts[0].float()).to(parts.dtype)


def sum_ranks_triton(parts: torch.Tensor) -> torch.Tensor:
    ranks, count = parts.shape
    out = parts.new_empty(count)
    _sum_ranks[(triton.cdiv(count, 1024),)](parts, out, count, ranks, 1024)
    return out


@triton.jit
def _sum_ranks(parts: tl.tensor, out: tl.tensor, count: int, RANKS: tl.constexpr, TILE: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    acc = tl.load(parts + offsets, offsets < count).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        parts += count
        acc += tl.load(parts + offsets, offsets < count).to(tl.float32)
    tl.store(out + offsets, acc, offsets < count)
