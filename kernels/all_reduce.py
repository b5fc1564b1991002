"""Adds up the ranks' parts in float32, in the order of the ranks, which a collective library would not keep."""

import torch
import triton
import triton.language as tl


def sum_ranks(parts: torch.Tensor) -> torch.Tensor:
    """From [ranks, values] to [values]."""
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
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total = tl.load(parts + at, at < count).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        parts += count
        total += tl.load(parts + at, at < count).to(tl.float32)
    tl.store(out + at, total, at < count)
