"""Average pooling of each token's patches, fused with an RMSNorm. A token is summed alone, in one order.

All of it is in float32: Gemma 4's pooled values pass float16's range, and its bias then cancels most of them.
"""

from functools import reduce
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch
from ekiden.kernels.vision.packed import Packed


class Pooling(NamedTuple):
    """RMSNorm((gain * mean - bias) * scale), where each tensor may be left out."""

    eps: float
    gamma: torch.Tensor | None = None
    gain: float = 1.0
    standardization: torch.Tensor | None = None  # [2, width]: the bias and the scale


def pool_patches(x: torch.Tensor, pooling: Pooling, packed: Packed) -> torch.Tensor:
    """Make one row of each token's rows."""
    return (pool_patches_triton if x.is_cuda else pool_patches_torch)(x, pooling, packed)


def pool_patches_torch(x: torch.Tensor, pooling: Pooling, packed: Packed) -> torch.Tensor:
    patches = x.float().unflatten(0, (packed.tokens, -1)).unbind(1)
    pooled = reduce(torch.add, patches) * (pooling.gain / len(patches))
    if pooling.standardization is not None:
        pooled = (pooled - pooling.standardization[0]) * pooling.standardization[1]
    return norm_torch(pooled, pooled.new_ones(1) if pooling.gamma is None else pooling.gamma, pooling.eps).to(x.dtype)


def pool_patches_triton(x: torch.Tensor, pooling: Pooling, packed: Packed) -> torch.Tensor:
    width, patches = x.shape[1], len(x) // packed.tokens
    out, tile = x.new_empty(packed.tokens, width), triton.next_power_of_2(width)
    _pool_patches[(packed.tokens,)](
        x, pooling.standardization, pooling.gamma, out, packed.real_tokens, patches, pooling.gain / patches,
        pooling.eps, width, tile, **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _pool_patches(
    x: tl.tensor,
    standardization: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    real_tokens: tl.tensor,
    PATCHES: tl.constexpr,
    FACTOR: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, tokens = tl.program_id(0).to(tl.int64), tl.load(real_tokens)
    await_inputs(OVERLAP)
    if token < tokens:
        columns = tl.arange(0, TILE)
        mask, row = columns < WIDTH, tl.zeros((TILE,), tl.float32)
        for patch in tl.static_range(PATCHES):
            row += tl.load(x + (token * PATCHES + patch) * WIDTH + columns, mask, other=0.0).to(tl.float32)
        row *= FACTOR
        if standardization is not None:
            row -= tl.load(standardization + columns, mask, other=0.0).to(tl.float32)
            row *= tl.load(standardization + WIDTH + columns, mask, other=0.0).to(tl.float32)
        row *= norm_scale(tl.sum(row * row) / WIDTH + EPS)
        if gamma is not None:
            row *= tl.load(gamma + columns, mask).to(tl.float32)
        tl.store(out + token * WIDTH + columns, row, mask)
