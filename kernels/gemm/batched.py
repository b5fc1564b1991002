"""Batched GEMM with a matrix for each head, for MLA. There is no split-K, so it is batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.gemm.matmul import matmul_torch
from ekiden.kernels.launch import await_inputs, launch_options


def batched_gemm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Multiply [tokens, heads, depth] by [heads, columns, depth] into [tokens, heads, columns]. Any view will do."""
    return (batched_gemm_triton if x.is_cuda else batched_gemm_torch)(x, weight)


def batched_gemm_torch(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    outputs = [
        matmul_torch(rows, head_weight.contiguous()) for rows, head_weight in zip(x.unbind(1), weight, strict=True)
    ]
    return torch.stack(outputs, dim=1)


def batched_gemm_triton(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    (tokens, heads, depth), columns = x.shape, weight.shape[1]
    out = x.new_empty(tokens, heads, columns)
    _batched_gemm[triton.cdiv(tokens, 32), triton.cdiv(columns, 64), heads](
        x, weight, out, tokens, *x.stride()[:2], *weight.stride(), columns, depth, 32, 64, **launch_options(x.device)
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _batched_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: int,
    X_TOKEN: tl.constexpr,
    X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr,
    WEIGHT_COLUMN: tl.constexpr,
    WEIGHT_DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.program_id(2)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    x_ptrs, weight_ptrs = x + token * X_TOKEN + head * X_HEAD, weight + head * WEIGHT_HEAD + column * WEIGHT_COLUMN
    acc = tl.zeros((ROWS, TILE), tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, DEPTH, TILE):
        depth = start + tl.arange(0, TILE)
        a = tl.load(x_ptrs + depth[None, :], (token < tokens) & (depth < DEPTH)[None, :], other=0.0)
        b = tl.load(
            weight_ptrs + depth[:, None] * WEIGHT_DEPTH, (column < COLUMNS) & (depth < DEPTH)[:, None], other=0.0
        )
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.store(out + (token * tl.num_programs(2) + head) * COLUMNS + column, acc, (token < tokens) & (column < COLUMNS))
