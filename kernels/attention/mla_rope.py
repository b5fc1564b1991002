"""Fused norm, RoPE and KV cache write for MLA and the DSA indexer.

Each row is computed alone, so it is batch-invariant. Pairs are rotated where they lie, in queries and keys alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import TokenPlaces, is_finite, store_cached
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale
from ekiden.kernels.vision.norm import normalize_torch


class RopeLayout(NamedTuple):
    """Which values of a row RoPE rotates, and the norm that comes before it."""

    start: int  # The first value that RoPE rotates.
    interleaved: bool  # Whether a pair is two neighbours, or one value of each half.
    gamma: torch.Tensor | None = None  # Normalises as many leading values: LayerNorm with a bias, else RMSNorm.
    bias: torch.Tensor | None = None
    eps: float = 1e-6


def rotate_queries(x: torch.Tensor, cos_sin: torch.Tensor, layout: RopeLayout) -> torch.Tensor:
    """Apply RoPE to queries, [tokens, heads, width]."""
    return rotate_rows_triton(x, cos_sin, layout) if x.is_cuda else rotate_rows_torch(x, cos_sin, layout)


def rotate_and_cache_latents(
    x: torch.Tensor, cos_sin: torch.Tensor, layout: RopeLayout, pages: Sequence[torch.Tensor], places: TokenPlaces
) -> None:
    """Normalise each row of `x`, apply RoPE, and write it to the KV cache.

    A row is divided among `pages`: one or two views into the pool, [blocks, tokens of a block, width].
    """
    if x.is_cuda:
        rotate_rows_triton(x[:, None], cos_sin, layout, pages, places)
        return
    rows = rotate_rows_torch(x[:, None], cos_sin, layout)[:, 0]
    for cache, columns in zip(pages, rows.split([cache.shape[2] for cache in pages], dim=1), strict=True):
        places.write(cache, columns)


def rotate_rows_torch(x: torch.Tensor, cos_sin: torch.Tensor, layout: RopeLayout) -> torch.Tensor:
    x_fp32 = x.to(torch.float32, copy=True)
    if layout.gamma is not None:
        normed, bias = x_fp32[..., : len(layout.gamma)], None if layout.bias is None else layout.bias.float()
        normed[:] = normalize_torch(normed.contiguous(), layout.gamma.float(), bias, layout.eps)
    rope_part, (cos, sin) = (
        x_fp32[..., layout.start : layout.start + cos_sin.shape[1]],
        cos_sin[:, None].chunk(2, dim=2),
    )
    low, high = (rope_part[..., ::2], rope_part[..., 1::2]) if layout.interleaved else rope_part.chunk(2, dim=2)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return x_fp32.to(x.dtype)


def rotate_rows_triton(
    x: torch.Tensor,
    cos_sin: torch.Tensor,
    layout: RopeLayout,
    pages: Sequence[torch.Tensor] = (),
    places: TokenPlaces | None = None,
) -> torch.Tensor:
    tokens, heads, width = x.shape
    out = pages[0] if pages else torch.empty_like(x)
    table = (places.block_table, places.rows, places.positions) if places else (None, None, None)
    tile = triton.next_power_of_2(width)
    tile_heads = max(1, 1024 // tile) if layout.gamma is None and not pages else 1
    _norm_and_rotate[tokens, triton.cdiv(heads, tile_heads)](
        x, cos_sin, layout.gamma, layout.bias, out, pages[-1] if pages else out, *table,
        places.block_table.stride(0) if places else 0, out.stride(0), out.shape[1], out.shape[2], width,
        0 if layout.gamma is None else len(layout.gamma), layout.eps, layout.start, cos_sin.shape[1],
        layout.interleaved, heads, tile_heads, tile, num_warps=1 if tile_heads * tile <= 256 else 4,
        **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _load_normed(
    row: tl.tensor,
    lane: tl.tensor,
    gamma: tl.tensor,
    bias: tl.tensor,
    mean: float,
    scale: float,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
) -> tl.tensor:
    values = tl.load(row + lane, lane < WIDTH, other=0.0).to(tl.float32)
    if gamma is not None:
        normed = (values - mean) * scale * tl.load(gamma + lane, lane < NORMED, other=0.0).to(tl.float32)
        if bias is not None:
            normed += tl.load(bias + lane, lane < NORMED, other=0.0).to(tl.float32)
        values = tl.where(lane < NORMED, normed, values)
    return values


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    cos_sin: tl.tensor,
    gamma: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    second: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    OUTER_STRIDE: tl.constexpr,
    INNER_COUNT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    EPS: tl.constexpr,
    START: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Process some heads of one token: just one, if it is normalised or cached.

    `out` is [tokens, heads, width], or with a block table [blocks, tokens of a block, width].
    """
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    head = tl.minimum(tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), HEADS - 1)[:, None]
    row, half = x + (token * HEADS + head) * WIDTH, ROPE_DIM // 2
    rotates, rope_lane = (lane >= START) & (lane < START + ROPE_DIM), lane - START
    if INTERLEAVED:
        pair, is_low, distance = rope_lane // 2, rope_lane % 2 == 0, 1
    else:
        pair, is_low, distance = rope_lane % half, rope_lane < half, half
    await_inputs(OVERLAP)

    mean, scale = 0.0, 1.0
    if gamma is not None:
        raw = tl.load(row + lane, lane < NORMED, other=0.0).to(tl.float32)
        if bias is not None:
            mean = tl.sum(raw) / NORMED
            raw = tl.where(lane < NORMED, raw - mean, 0.0)
        scale = norm_scale(tl.sum(raw * raw) / NORMED + EPS)
    partner = tl.where(rotates, tl.where(is_low, lane + distance, lane - distance), lane)
    value = _load_normed(row, lane, gamma, bias, mean, scale, WIDTH, NORMED)
    partner_value = _load_normed(row, partner, gamma, bias, mean, scale, WIDTH, NORMED)
    cos = tl.load(cos_sin + token * ROPE_DIM + pair, rotates, other=1.0)
    sin = tl.load(cos_sin + token * ROPE_DIM + half + pair, rotates, other=0.0)
    result = (value * cos + tl.where(is_low, -partner_value, partner_value) * sin).to(x.dtype.element_ty)
    if WIDTH > OUT_WIDTH:  # Attention can hide a later token's NaN rotary key, but not its NaN latent: 0 x NaN.
        is_spoilt = tl.max(tl.where(is_finite(result.to(tl.float32)) | (lane >= WIDTH), 0, 1)) > 0
        result = tl.where(is_spoilt, tl.where(lane < OUT_WIDTH, 0.0, float("nan")).to(result.dtype), result)

    outer, inner = token, head
    if block_table is not None:
        position = tl.load(positions + token)
        outer = tl.load(block_table + tl.load(rows + token) * TABLE_STRIDE + position // INNER_COUNT).to(tl.int64)
        inner = position % INNER_COUNT
    store_cached(out + outer * OUTER_STRIDE + inner * OUT_WIDTH + lane, result, lane < OUT_WIDTH)
    if WIDTH > OUT_WIDTH:
        rest = second + outer * OUTER_STRIDE + inner * (WIDTH - OUT_WIDTH) + lane - OUT_WIDTH
        store_cached(rest, result, (lane >= OUT_WIDTH) & (lane < WIDTH))
