"""Paged attention: causal multi-head or grouped-query attention (GQA) over the KV cache, with any sliding window.

It is batch-invariant because every path does the same arithmetic in the same order: an online softmax runs block by
block over fixed segments of the context, and the segments fold in order. A tile of prefill tokens folds as it goes; a
decode token has its segments computed in parallel (split-KV), and folded afterwards. A masked block changes nothing, as
long as its values are finite, which zero_blocks.py and rope.py ensure.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.kernels.attention import paged_hopper, split_hopper
from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces, widen
from ekiden.kernels.attention.metadata import PART_ROWS, TILE_ROWS, GpuAttentionMetadata
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata, attend_torch
from ekiden.kernels.attention.softmax import (
    NO_MAXIMUM,
    SEGMENT,
    Shape,
    empty_state,
    finish,
    fold,
    own_values,
    read_part,
    weigh,
    window_start,
    with_sinks,
)
from ekiden.kernels.launch import await_inputs, has_hoppers_shared_memory, is_before_hopper, launch_options

AttentionMetadata = GpuAttentionMetadata | CpuAttentionMetadata

# So few tokens leave the GPU waiting on latency, which four warps hide better than one.
FEW_TOKENS = 4
# A program sums this many of a head's values at most, or they would not fit its registers.
_MOST_VALUES = 128


def attend(
    queries: torch.Tensor,
    pages: KVPages,
    places: TokenPlaces,
    metadata: AttentionMetadata,
    sinks: torch.Tensor | None = None,
    scale: float = 0.0,
) -> torch.Tensor:
    """Run paged attention for queries, [tokens, heads, head dim], whose keys and values are in the KV cache.

    `sinks` has a logit for each head, which joins its softmax. Unless a `scale` is given, it is 1 / sqrt(head dim).
    """
    scale = scale or 1 / math.sqrt(queries.shape[2])
    if isinstance(metadata, CpuAttentionMetadata):
        return attend_torch(queries, pages, metadata, scale, sinks)
    return attend_triton(queries, pages, places, metadata, scale, sinks)


def attend_triton(
    queries: torch.Tensor,
    pages: KVPages,
    places: TokenPlaces,
    metadata: GpuAttentionMetadata,
    scale: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    _, heads, head_dim = queries.shape
    _, kv_heads, page, _ = pages.keys.shape
    padded_dim = triton.next_power_of_2(head_dim)
    shape = Shape(
        places.block_table.stride(0), pages.keys.stride(0), page, heads, heads // kv_heads, head_dim, padded_dim,
        math.log2(math.e) * scale, pages.keys.stride(1), places.window, min(padded_dim, _MOST_VALUES), queries.is_cuda,
    )  # fmt: skip
    out, kv_programs = torch.empty_like(queries), kv_heads * triton.cdiv(head_dim, shape.value_dim)
    # Five stages keep two blocks in flight behind the look-up of their ids. Of wider heads, one fits at most.
    wide_stages = 3 if out.itemsize == 2 and has_hoppers_shared_memory(out.device) else 1
    options = {"num_stages": 5 if head_dim * out.itemsize <= 256 else wide_stages, **launch_options(out.device)}
    if split := len(metadata.first_parts):
        rows = TILE_ROWS if split <= FEW_TOKENS else max(PART_ROWS, triton.next_power_of_2(shape.group))
        # A CUDA graph fixes the grid before the parts are known. Programs loop if there are more.
        grid = kv_programs, max(3 * split, min(32 * split, 256))
        if rows == PART_ROWS and metadata.hopper_forms and split_hopper.suits(queries, pages, shape, split):
            split_hopper.attend_parts(queries, pages, places.block_table, metadata, shape, grid[1])
        else:
            _attend_parts[grid](
                queries, *pages, places.block_table, metadata.parts, metadata.first_parts, metadata.partials, shape,
                rows, num_warps=rows // 16, **options,
            )  # fmt: skip
        fold_parts(metadata, places.positions, out, shape, sinks)
    if len(metadata.tiles) and metadata.hopper_forms and paged_hopper.suits(queries, pages, places):
        paged_hopper.attend_tiles(queries, pages, places, metadata.tiles, sinks, out, shape)
    elif len(metadata.tiles):
        pointers = is_before_hopper(out.device) or head_dim * pages.keys.itemsize % 16 > 0
        blocks = ([1, 1, page, width] for width in (padded_dim, shape.value_dim))
        pools = pages if pointers else map(TensorDescriptor.from_tensor, pages, blocks)
        _attend_tiles[kv_programs, 2 * len(metadata.tiles)](
            queries, *pools, places.block_table, metadata.tiles, places.ahead, sinks, out, shape, TILE_ROWS, pointers,
            num_warps=TILE_ROWS // 16, **options,
        )  # fmt: skip
    return out.flatten(1)


def fold_parts(
    metadata: GpuAttentionMetadata,
    last_keys: torch.Tensor,
    out: torch.Tensor,
    shape: Shape,
    sinks: torch.Tensor | None = None,
) -> None:
    """Merge split-KV's partial results into their tokens' rows of `out`. `last_keys` indexes each token's last key."""
    _fold_parts[len(metadata.first_parts), triton.cdiv(shape.heads, 4)](
        metadata.partials,
        metadata.first_parts,
        last_keys,
        sinks,
        out,
        shape,
        4,
        num_stages=1,
        **launch_options(out.device),
    )


@triton.jit
def _for_cache(query: tl.tensor, pool: tl.tensor) -> tl.tensor:
    """Give queries the type in which they meet the KV cache. From FP8, only float16 is one instruction away."""
    stored: tl.constexpr = pool.dtype.element_ty if pool.dtype.is_ptr() else pool.dtype
    return query.to(tl.float16) if stored.is_fp8() and query.dtype.is_bf16() else query


@triton.jit
def _load_page(
    pool: tl.tensor,
    block: tl.tensor,
    tokens: int,
    first_lane: int,
    WIDTH: tl.constexpr,
    SHAPE: tl.constexpr,
    POINTERS: tl.constexpr,
) -> tl.tensor:
    """Load some lanes of one KV head's page of a block.

    With `POINTERS` only `tokens` are read, which pays where memory is the limit. Otherwise `pool` is a TMA descriptor,
    whose copies leave the registers to the arithmetic. GPUs before Hopper only emulate those.
    """
    kv_head, _ = own_values(SHAPE)
    if POINTERS:
        slot, lane = tl.arange(0, SHAPE.page)[:, None], first_lane + tl.arange(0, WIDTH)[None, :]
        in_page = kv_head * SHAPE.head_stride + slot * SHAPE.head_dim + lane
        mask = (lane < SHAPE.head_dim) & (slot < tokens)
        page = tl.load(pool + block.to(tl.int64) * SHAPE.block_stride + in_page, mask, other=0.0)
    else:
        page = pool.load([block, kv_head, 0, first_lane]).reshape(SHAPE.page, WIDTH)
    return widen(page, SHAPE.on_gpu)


@triton.jit
def _attend_segment(
    query: tl.tensor,
    positions: tl.tensor,
    last_keys: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: int,
    end: int,
    SHAPE: tl.constexpr,
    MASKED: tl.constexpr,
    POINTERS: tl.constexpr,
) -> tl.tuple:
    """The online softmax over the positions from `start` to `end`, for queries that see up to their `last_keys`."""
    slot, first_value = tl.arange(0, SHAPE.page), own_values(SHAPE)[1]
    acc, row_max, row_sum = empty_state(query.shape[0], SHAPE.value_dim)
    for index in range(start // SHAPE.page, tl.cdiv(end, SHAPE.page)):
        block, remaining = tl.load(blocks + index), end - index * SHAPE.page
        page_keys = _load_page(keys, block, remaining, 0, SHAPE.padded_dim, SHAPE, POINTERS).to(query.dtype)
        scores = tl.dot(query, page_keys.T, input_precision="ieee")
        if MASKED:
            visible = slot[None, :] <= (last_keys - index * SHAPE.page)[:, None]
            if SHAPE.window:
                visible &= slot[None, :] > (positions - index * SHAPE.page)[:, None] - SHAPE.window
            scores = tl.where(visible, scores, float("-inf"))
        weights, decay, row_max = weigh(scores, tl.max(scores, axis=1), row_max, SHAPE)
        row_sum = tl.fma(row_sum, decay, tl.sum(weights, axis=1))
        page_values = _load_page(values, block, remaining, first_value, SHAPE.value_dim, SHAPE, POINTERS).to(
            query.dtype
        )
        acc = tl.dot(weights.to(query.dtype), page_values, acc * decay[:, None], input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit
def _attend_tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    tiles: tl.tensor,
    ahead: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    POINTERS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The prefill kernel: a program takes one KV head of half a tile's tokens through their whole context."""
    tile, skipped = tiles + tl.program_id(1) // 2 * 4, tl.program_id(1) % 2 * (ROWS // SHAPE.group)
    first_token, first_position = tl.load(tile) + skipped, tl.load(tile + 2) + skipped
    count = tl.minimum(tl.load(tile + 3) - skipped, ROWS // SHAPE.group)
    blocks = block_table + tl.load(tile + 1) * SHAPE.table_stride
    row, lane = tl.arange(0, ROWS), tl.arange(0, SHAPE.padded_dim)[None, :]
    kv_head, first_value = own_values(SHAPE)
    token, head = row // SHAPE.group, kv_head * SHAPE.group + row % SHAPE.group
    offsets = ((first_token + token).to(tl.int64) * SHAPE.heads + head)[:, None] * SHAPE.head_dim
    await_inputs(OVERLAP)
    if count <= 0:
        return

    is_real = (token < count)[:, None]
    query = _for_cache(tl.load(queries + offsets + lane, is_real & (lane < SHAPE.head_dim), other=0.0), keys)
    positions, end = first_position + token, first_position + count
    unmasked_start, unmasked_end = 0, first_position // SEGMENT * SEGMENT
    if SHAPE.window:
        positions, first_key = tl.minimum(positions, end - 1), window_start(first_position, SHAPE)
        unmasked_start = tl.minimum(tl.cdiv(window_start(end - 1, SHAPE), SEGMENT) * SEGMENT, unmasked_end)
    last_keys = positions
    if ahead is not None:
        last_keys += tl.load(ahead + first_token + token, token < count, other=0)
        end = tl.max(tl.where(token < count, last_keys + 1, 0))
    state = with_sinks(empty_state(ROWS, SHAPE.value_dim), sinks, head, SHAPE)
    if SHAPE.window:  # The segments in which some token's window begins.
        for start in range(first_key // SEGMENT * SEGMENT, unmasked_start, SEGMENT):
            begin, stop = tl.maximum(start, first_key), start + SEGMENT
            part = _attend_segment(
                query, positions, last_keys, keys, values, blocks, begin, stop, SHAPE, True, POINTERS
            )
            state = fold(state, part)
    for start in range(unmasked_start, unmasked_end, SEGMENT):
        stop = start + SEGMENT
        part = _attend_segment(query, positions, last_keys, keys, values, blocks, start, stop, SHAPE, False, POINTERS)
        state = fold(state, part)
    for start in range(unmasked_end, end, SEGMENT):
        begin, stop = tl.maximum(start, first_key) if SHAPE.window else start, tl.minimum(start + SEGMENT, end)
        part = _attend_segment(query, positions, last_keys, keys, values, blocks, begin, stop, SHAPE, True, POINTERS)
        state = fold(state, part)
    value = first_value + tl.arange(0, SHAPE.value_dim)[None, :]
    tl.store(out + offsets + value, finish(state), is_real & (value < SHAPE.head_dim))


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
    """The split-KV decode kernel: a program takes one KV head of a part's tokens through one segment at a time."""
    row, lane = tl.arange(0, ROWS), tl.arange(0, SHAPE.padded_dim)
    kv_head, first_value = own_values(SHAPE)
    own_token, head = row // SHAPE.group, kv_head * SHAPE.group + row % SHAPE.group
    value = first_value + tl.arange(0, SHAPE.value_dim)[None, :]
    count = tl.load(parts)
    await_inputs(OVERLAP)

    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        token, position, tokens, segment, blocks, start, end = read_part(parts, index, first_parts, block_table, SHAPE)
        head_mask = own_token < tokens
        mask = head_mask[:, None] & (lane < SHAPE.head_dim)[None, :]
        offsets = ((token + own_token) * SHAPE.heads + head)[:, None] * SHAPE.head_dim + lane[None, :]
        query = _for_cache(tl.load(queries + offsets, mask, other=0.0), keys)
        positions = position + tl.minimum(own_token, tokens - 1)
        acc, row_max, row_sum = _attend_segment(
            query, positions, positions, keys, values, blocks, start, end, SHAPE, True, True
        )
        slot = tl.load(first_parts + token + own_token, head_mask, other=0) + segment
        partial = partials + (slot * SHAPE.heads + head) * (SHAPE.head_dim + 4)
        tl.store(partial[:, None] + value, acc, head_mask[:, None] & (value < SHAPE.head_dim))
        if first_value == 0:
            tl.store(partial + SHAPE.head_dim, row_max, head_mask)
            tl.store(partial + SHAPE.head_dim + 1, row_sum, head_mask)


@triton.jit
def _fold_parts(
    partials: tl.tensor,
    first_parts: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head, lane = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, SHAPE.padded_dim)
    first, position = tl.load(first_parts + token), tl.load(positions + token)
    segments = position // SEGMENT + 1
    if SHAPE.window:
        segments -= window_start(position, SHAPE) // SEGMENT
    # Masks come from comparing vectors: Triton's interpreter can turn a broadcast scalar comparison into integers.
    head_mask = (head < SHAPE.heads) & (tl.full(head.shape, first, tl.int32) >= 0)
    mask = head_mask[:, None] & (lane < SHAPE.head_dim)[None, :]
    await_inputs(OVERLAP)

    state = with_sinks(empty_state(TILE_HEADS, SHAPE.padded_dim), sinks, head, SHAPE)
    # Four at a time, so that their loads overlap. Folding an empty segment changes nothing.
    for base in range(0, segments, 4):
        loaded: tl.tuple = ()
        for step in tl.static_range(4):
            part = partials + ((first + base + step) * SHAPE.heads + head) * (SHAPE.head_dim + 4)
            present = tl.full(head.shape, base + step, tl.int32) < segments
            acc = tl.load(part[:, None] + lane[None, :], mask & present[:, None], other=0.0)
            row_max = tl.load(part + SHAPE.head_dim, head_mask & present, other=NO_MAXIMUM)
            loaded += ((acc, row_max, tl.load(part + SHAPE.head_dim + 1, head_mask & present, other=0.0)),)
        for step in tl.static_range(4):
            state = fold(state, loaded[step])
    tl.store(out + (token * SHAPE.heads + head)[:, None] * SHAPE.head_dim + lane[None, :], finish(state), mask)
