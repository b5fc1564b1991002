"""From projections to latent attention's and the indexer's inputs: a norm, a rotation, and the write into the cache.

Each row is worked on alone, so its bits are stable. Pairs turn where they lie, in queries and keys alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import TokenPlaces
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.vision.norm import normalize_torch


class RowForm(NamedTuple):
    start: int  # Of the values that turn.
    interleaved: bool  # Whether a pair is two neighbours, or one value of each half.
    gain: torch.Tensor | None = None  # Of a norm over as many of the first values: a layer norm if there is a bias.
    bias: torch.Tensor | None = None
    eps: float = 1e-6


def rotate_queries(x: torch.Tensor, angles: torch.Tensor, form: RowForm) -> torch.Tensor:
    """[tokens, heads, width]"""
    return rotate_rows_triton(x, angles, form) if x.is_cuda else rotate_rows_torch(x, angles, form)


def rotate_and_cache_latents(
    x: torch.Tensor, angles: torch.Tensor, form: RowForm, pages: Sequence[torch.Tensor], places: TokenPlaces
) -> None:
    """A row of `x` is divided among one or two views into the pool, [blocks, tokens of a block, width]."""
    if x.is_cuda:
        rotate_rows_triton(x[:, None], angles, form, pages, places)
        return
    rows = rotate_rows_torch(x[:, None], angles, form)[:, 0]
    for cache, new in zip(pages, rows.split([cache.shape[2] for cache in pages], dim=1), strict=True):
        cache.index_put_(places.slots, new)


def rotate_rows_torch(x: torch.Tensor, angles: torch.Tensor, form: RowForm) -> torch.Tensor:
    wide = x.to(torch.float32, copy=True)
    if form.gain is not None:
        normed, bias = wide[..., : len(form.gain)], None if form.bias is None else form.bias.float()
        normed[:] = normalize_torch(normed.contiguous(), form.gain.float(), bias, form.eps)
    turning, (cos, sin) = wide[..., form.start : form.start + angles.shape[1]], angles[:, None].chunk(2, dim=2)
    low, high = (turning[..., ::2], turning[..., 1::2]) if form.interleaved else turning.chunk(2, dim=2)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return wide.to(x.dtype)


def rotate_rows_triton(
    x: torch.Tensor,
    angles: torch.Tensor,
    form: RowForm,
    pages: Sequence[torch.Tensor] = (),
    places: TokenPlaces | None = None,
) -> torch.Tensor:
    tokens, heads, width = x.shape
    out = pages[0] if pages else torch.empty_like(x)
    table = (places.block_table, places.rows, places.positions) if places else (None, None, None)
    _turn[tokens, heads](
        x, angles, form.gain, form.bias, out, pages[-1] if pages else out, *table,
        places.block_table.stride(0) if places else 0, out.stride(0), out.shape[1], out.shape[2], width,
        0 if form.gain is None else len(form.gain), form.eps, form.start, angles.shape[1], form.interleaved,
        triton.next_power_of_2(width), num_warps=1 if width <= 256 else 4, **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _load_normed(
    row: tl.tensor,
    lane: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    mean: float,
    scale: float,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
) -> tl.tensor:
    values = tl.load(row + lane, lane < WIDTH, other=0.0).to(tl.float32)
    if gain is not None:
        normed = (values - mean) * scale * tl.load(gain + lane, lane < NORMED, other=0.0).to(tl.float32)
        if bias is not None:
            normed += tl.load(bias + lane, lane < NORMED, other=0.0).to(tl.float32)
        values = tl.where(lane < NORMED, normed, values)
    return values


@triton.jit
def _turn(
    x: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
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
    TURNING: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The target is [tokens, heads, width], or with a block table [blocks, tokens of a block, width]."""
    token, head, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    row, half = x + (token * tl.num_programs(1) + head) * WIDTH, TURNING // 2
    turns, within = (lane >= START) & (lane < START + TURNING), lane - START
    if INTERLEAVED:
        pair, is_low, distance = within // 2, within % 2 == 0, 1
    else:
        pair, is_low, distance = within % half, within < half, half
    await_inputs(OVERLAP)

    mean, scale = 0.0, 1.0
    if gain is not None:
        raw = tl.load(row + lane, lane < NORMED, other=0.0).to(tl.float32)
        if bias is not None:
            mean = tl.sum(raw) / NORMED
            raw = tl.where(lane < NORMED, raw - mean, 0.0)
        scale = tl.rsqrt(tl.sum(raw * raw) / NORMED + EPS)
    partner = tl.where(turns, tl.where(is_low, lane + distance, lane - distance), lane)
    own = _load_normed(row, lane, gain, bias, mean, scale, WIDTH, NORMED)
    other = _load_normed(row, partner, gain, bias, mean, scale, WIDTH, NORMED)
    cos = tl.load(angles + token * TURNING + pair, turns, other=1.0)
    sin = tl.load(angles + token * TURNING + half + pair, turns, other=0.0)
    result = own * cos + tl.where(is_low, -other, other) * sin

    outer, inner = token, head
    if block_table is not None:
        position = tl.load(positions + token)
        outer = tl.load(block_table + tl.load(rows + token) * TABLE_STRIDE + position // INNER_COUNT).to(tl.int64)
        inner = position % INNER_COUNT
    tl.store(out + outer * OUTER_STRIDE + inner * OUT_WIDTH + lane, result, lane < OUT_WIDTH)
    if WIDTH > OUT_WIDTH:
        rest = second + outer * OUTER_STRIDE + inner * (WIDTH - OUT_WIDTH) + lane - OUT_WIDTH
        tl.store(rest, result, (lane >= OUT_WIDTH) & (lane < WIDTH))
