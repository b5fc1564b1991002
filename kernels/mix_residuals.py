"""Attention residuals: a token's input to a sublayer is a softmax-weighted mean of earlier blocks' outputs.

    out = Σ softmax(query · RMSNorm(v)) v,    over the finished blocks and the residual of the block under way

One program takes one token through them in order, so it is batch-invariant.
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch


def mix_residuals(blocks: torch.Tensor, residual: torch.Tensor, query: torch.Tensor, eps: float) -> torch.Tensor:
    """`blocks` is [blocks, tokens, width]. `query` is in float32, and includes the norm's weight."""
    return (mix_residuals_triton if residual.is_cuda else mix_residuals_torch)(blocks, residual, query, eps)


def mix_residuals_torch(blocks: torch.Tensor, residual: torch.Tensor, query: torch.Tensor, eps: float) -> torch.Tensor:
    values = residual, *blocks
    scores = torch.stack([norm_torch(value.float(), query, eps).sum(dim=1, keepdim=True) for value in values])
    out, total = torch.zeros_like(residual, dtype=torch.float32), torch.zeros_like(scores[0])
    for share, value in zip((scores - scores.amax(dim=0)).exp_(), values, strict=True):
        out += share * value
        total += share
    return out.div_(total).to(residual.dtype)


def mix_residuals_triton(blocks: torch.Tensor, residual: torch.Tensor, query: torch.Tensor, eps: float) -> torch.Tensor:
    (tokens, width), out = residual.shape, torch.empty_like(residual)
    tile = triton.next_power_of_2(width)
    _mix[(tokens,)](
        blocks, residual, query, out, len(blocks), tokens, eps, width, tile, num_warps=min(8, max(1, tile // 512)),
        **launch_options(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _score(value: tl.tensor, query: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(value * query) * norm_scale(tl.sum(value * value) / WIDTH + EPS)


@triton.jit(do_not_specialize=["count", "tokens"])
def _mix(
    blocks: tl.tensor,
    residual: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    count: int,
    tokens: int,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    query = tl.load(queries + lane, lane < WIDTH, other=0.0)
    await_inputs(OVERLAP)
    mixed = tl.load(residual + token * WIDTH + lane, lane < WIDTH, other=0.0).to(tl.float32)
    highest, total = _score(mixed, query, EPS, WIDTH), tl.full((), 1.0, tl.float32)
    for block in range(count):
        value = tl.load(blocks + (block * tokens + token) * WIDTH + lane, lane < WIDTH, other=0.0).to(tl.float32)
        score = _score(value, query, EPS, WIDTH)
        new_highest = tl.maximum(highest, score)
        decay, share = tl.exp(highest - new_highest), tl.exp(score - new_highest)
        mixed, total, highest = mixed * decay + value * share, total * decay + share, new_highest
    tl.store(out + token * WIDTH + lane, mixed / total, lane < WIDTH)
