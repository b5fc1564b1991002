"""Causal attention over the paged cache.

A token's bits are stable because every path does the same arithmetic in the same order: the softmax runs block by
block over fixed segments of the context, and the segments fold in order. A tile of many tokens folds as it goes; a
lone token has each segment computed in parallel, and folded afterwards. A masked block changes nothing, as long as
its values are finite, which zeroing and rope.py ensure.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.metadata import SEGMENT_TOKENS, GpuAttentionMetadata
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata, attend_torch
from ekiden.kernels.launch import await_inputs, is_before_hopper, launch_options

AttentionMetadata = GpuAttentionMetadata | CpuAttentionMetadata

SEGMENT = tl.constexpr(SEGMENT_TOKENS)
# Not minus infinity, which would make NaN of a row that a whole segment is hidden from.
_NO_MAXIMUM = tl.constexpr(-1e30)
# Rows of queries in a tile. In every kernel a warp takes 16 whole rows, so that a row is summed in one order.
TILE_ROWS = 64
# So few tokens leave the GPU waiting on latency, which four warps hide better than one.
_FEW_TOKENS = 4


class Shape(NamedTuple):
    table_stride: int
    block_stride: int
    page: int
    heads: int
    group: int
    width: int
    tile_width: int
    scale: float


def attend(queries: torch.Tensor, pages: KVPages, places: TokenPlaces, plan: AttentionMetadata) -> torch.Tensor:
    """Queries are [tokens, heads, width], and their keys and values are already in the cache."""
    if isinstance(plan, CpuAttentionMetadata):
        return attend_torch(queries, pages, plan)
    return attend_triton(queries, pages, places, plan)


def attend_triton(
    queries: torch.Tensor, pages: KVPages, places: TokenPlaces, plan: GpuAttentionMetadata
) -> torch.Tensor:
    _, heads, width = queries.shape
    _, kv_heads, page, _ = pages.keys.shape
    shape = Shape(
        places.block_table.stride(0), pages.keys.stride(0), page, heads, heads // kv_heads, width,
        triton.next_power_of_2(width), math.log2(math.e) / math.sqrt(width),
    )  # fmt: skip
    out = torch.empty_like(queries)
    # Five stages keep two blocks in flight behind the look-up of their ids.
    options = {"num_stages": 5 if width * out.itemsize <= 256 else 1, **launch_options(out.device)}
    if split := len(plan.first_parts):
        rows = TILE_ROWS if split <= _FEW_TOKENS else max(16, triton.next_power_of_2(shape.group))
        # A graph fixes the grid before the parts are known. Programs loop if there are more.
        programs = max(3 * split, min(32 * split, 256))
        _attend_parts[kv_heads, programs](
            queries, *pages, places.block_table, plan.parts, plan.first_parts, plan.partials, shape, rows,
            num_warps=rows // 16, **options,
        )  # fmt: skip
        fold_parts(plan, places.positions, out, shape)
    if len(plan.tiles):
        pointers, box = is_before_hopper(out.device), [1, 1, page, shape.tile_width]
        pools = pages if pointers else [TensorDescriptor.from_tensor(pool, box) for pool in pages]
        _attend_tiles[kv_heads, len(plan.tiles)](
            queries, *pools, places.block_table, plan.tiles, out, shape, TILE_ROWS, pointers,
            num_warps=TILE_ROWS // 16, **options,
        )  # fmt: skip
    return out.flatten(1)


def fold_parts(plan: GpuAttentionMetadata, lasts: torch.Tensor, out: torch.Tensor, shape: Shape) -> None:
    """Fill the split tokens' rows of `out`. `lasts` has the index of each token's last key."""
    _fold_parts[len(plan.first_parts), triton.cdiv(shape.heads, 4)](
        plan.partials, plan.first_parts, lasts, out, shape, 4, num_stages=1, **launch_options(out.device)
    )


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The state of a softmax: weighted values, maximum and sum of weights."""
    weighted = tl.zeros((ROWS, WIDTH), tl.float32)
    return weighted, tl.full((ROWS,), _NO_MAXIMUM, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def fold(state: tl.tuple, segment: tl.tuple) -> tl.tuple:
    peak = tl.maximum(state[1], segment[1])
    old, new = tl.exp2(state[1] - peak), tl.exp2(segment[1] - peak)
    return tl.fma(state[0], old[:, None], segment[0] * new[:, None]), peak, tl.fma(state[2], old, segment[2] * new)


@triton.jit
def finish(state: tl.tuple) -> tl.tensor:
    return state[0] * (1.0 / state[2])[:, None]


@triton.jit
def _load_page(
    pool: tl.tensor, block: tl.tensor, tokens: int, SHAPE: tl.constexpr, POINTERS: tl.constexpr
) -> tl.tensor:
    """By pointers only `tokens` are read, which pays where memory is the limit.

    Otherwise `pool` is a descriptor, whose copies leave the registers to the arithmetic. Older GPUs only emulate those.
    """
    if POINTERS:
        slot, lane = tl.arange(0, SHAPE.page)[:, None], tl.arange(0, SHAPE.tile_width)[None, :]
        in_page = tl.program_id(0) * SHAPE.page * SHAPE.width + slot * SHAPE.width + lane
        wanted = (lane < SHAPE.width) & (slot < tokens)
        page = tl.load(pool + block.to(tl.int64) * SHAPE.block_stride + in_page, wanted, other=0.0)
    else:
        page = pool.load([block, tl.program_id(0), 0, 0]).reshape(SHAPE.page, SHAPE.tile_width)
    return page


@triton.jit
def _attend_segment(
    query: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: int,
    end: int,
    SHAPE: tl.constexpr,
    MASKED: tl.constexpr,
    POINTERS: tl.constexpr,
) -> tl.tuple:
    """The softmax over the positions from `start` to `end`, for queries that see up to their `positions`."""
    slot = tl.arange(0, SHAPE.page)
    weighted, peak, total = empty_state(query.shape[0], SHAPE.tile_width)
    for index in range(start // SHAPE.page, tl.cdiv(end, SHAPE.page)):
        block, left = tl.load(blocks + index), end - index * SHAPE.page
        scores = tl.dot(query, _load_page(keys, block, left, SHAPE, POINTERS).T, input_precision="ieee")
        if MASKED:
            scores = tl.where(slot[None, :] <= (positions - index * SHAPE.page)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SHAPE.scale)
        weights = tl.exp2(tl.fma(scores, SHAPE.scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        total = tl.fma(total, decay, tl.sum(weights, axis=1))
        page_values = _load_page(values, block, left, SHAPE, POINTERS)
        weighted = tl.dot(weights.to(query.dtype), page_values, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted, peak, total


@triton.jit
def _attend_tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    POINTERS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(1) * 4
    first_token, first_position, count = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)
    blocks = block_table + tl.load(tile + 1) * SHAPE.table_stride
    row, lane = tl.arange(0, ROWS), tl.arange(0, SHAPE.tile_width)
    token, head = row // SHAPE.group, tl.program_id(0) * SHAPE.group + row % SHAPE.group
    at = ((first_token + token).to(tl.int64) * SHAPE.heads + head)[:, None] * SHAPE.width + lane[None, :]
    inside = (token < count)[:, None] & (lane < SHAPE.width)[None, :]
    await_inputs(OVERLAP)

    query = tl.load(queries + at, inside, other=0.0)
    positions, end = first_position + token, first_position + count
    seen_by_all = first_position // SEGMENT * SEGMENT
    state = empty_state(ROWS, SHAPE.tile_width)
    for start in range(0, seen_by_all, SEGMENT):
        segment = _attend_segment(
            query, positions, keys, values, blocks, start, start + SEGMENT, SHAPE, False, POINTERS
        )
        state = fold(state, segment)
    for start in range(seen_by_all, end, SEGMENT):
        stop = tl.minimum(start + SEGMENT, end)
        state = fold(state, _attend_segment(query, positions, keys, values, blocks, start, stop, SHAPE, True, POINTERS))
    tl.store(out + at, finish(state), inside)


@triton.jit
def _attend_parts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    parts: tl.tensor,
    first_parts: tl.tensor,
    partials: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, lane = tl.arange(0, ROWS), tl.arange(0, SHAPE.tile_width)
    head = tl.program_id(0) * SHAPE.group + row
    real = row < SHAPE.group
    inside = real[:, None] & (lane < SHAPE.width)[None, :]
    count = tl.load(parts)
    await_inputs(OVERLAP)

    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        part = parts + 4 + index * 4
        token, position, slot = tl.load(part), tl.load(part + 2), tl.load(part + 3)
        blocks = block_table + tl.load(part + 1) * SHAPE.table_stride
        start = (slot - tl.load(first_parts + token)) * SEGMENT
        query = tl.load(
            queries + (token * SHAPE.heads + head)[:, None] * SHAPE.width + lane[None, :], inside, other=0.0
        )
        end = tl.minimum(start + SEGMENT, position + 1)
        positions = tl.full((ROWS,), position, tl.int32)
        weighted, peak, total = _attend_segment(query, positions, keys, values, blocks, start, end, SHAPE, True, True)
        result = partials + (slot * SHAPE.heads + head) * (SHAPE.width + 4)
        tl.store(result[:, None] + lane[None, :], weighted, inside)
        tl.store(result + SHAPE.width, peak, real)
        tl.store(result + SHAPE.width + 1, total, real)


@triton.jit
def _fold_parts(
    partials: tl.tensor,
    first_parts: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head, lane = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, SHAPE.tile_width)
    first, segments = tl.load(first_parts + token), tl.load(positions + token) // SEGMENT + 1
    # Masks come from comparing vectors: Triton's interpreter can turn a broadcast scalar comparison into integers.
    real = (head < SHAPE.heads) & (tl.full(head.shape, first, tl.int32) >= 0)
    inside = real[:, None] & (lane < SHAPE.width)[None, :]
    await_inputs(OVERLAP)

    state = empty_state(TILE_HEADS, SHAPE.tile_width)
    # Four at a time, so that their loads overlap. Folding an empty segment changes nothing.
    for base in range(0, segments, 4):
        for step in tl.static_range(4):
            part = partials + ((first + base + step) * SHAPE.heads + head) * (SHAPE.width + 4)
            present = tl.full(head.shape, base + step, tl.int32) < segments
            weighted = tl.load(part[:, None] + lane[None, :], inside & present[:, None], other=0.0)
            peak = tl.load(part + SHAPE.width, real & present, other=_NO_MAXIMUM)
            state = fold(state, (weighted, peak, tl.load(part + SHAPE.width + 1, real & present, other=0.0)))
    tl.store(out + (token * SHAPE.heads + head)[:, None] * SHAPE.width + lane[None, :], finish(state), inside)
