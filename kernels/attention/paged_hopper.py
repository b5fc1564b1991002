"""Prefill attention for Hopper, in Gluon. It has the arithmetic of paged.py, and so its bits.

Two warpgroups each take half of a tile and share its pages, which halves the reads from L2. Each computes a page's
softmax while the tensor cores add the values of the page before. So a stage has those values beside the page's keys.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.metadata import TILE_ROWS
from ekiden.kernels.attention.page_ring import (
    PAGE,
    PAGE_TOKENS,
    await_step,
    by_row,
    describe_pages,
    fill_ring,
    fill_ring_from_fp8,
    make_ring,
    mma_layout,
    page_at,
    scale_rows,
)
from ekiden.kernels.attention.softmax import (
    NO_MAXIMUM,
    SEGMENT,
    Shape,
    finish,
    fold,
    own_values,
    weigh,
    window_start,
    with_sinks,
)
from ekiden.kernels.launch import await_inputs, is_hopper, launch_options

_ROWS = gl.constexpr(TILE_ROWS)


def suits(queries: torch.Tensor, pages: KVPages, places: TokenPlaces) -> bool:
    """Whether this kernel can do it. Wider heads would not fit shared memory."""
    _, _, page, width = pages.keys.shape
    fits = page == PAGE_TOKENS and width in ((64, 128) if pages.keys.itemsize == 1 else (64, 128, 256))
    return fits and queries.itemsize == 2 and places.ahead is None and is_hopper(queries.device)


def attend_tiles(
    queries: torch.Tensor,
    pages: KVPages,
    places: TokenPlaces,
    tiles: torch.Tensor,
    sinks: torch.Tensor | None,
    out: torch.Tensor,
    shape: Shape,
) -> None:
    pools = describe_pages(pages.keys, shape.head_dim), describe_pages(pages.values, shape.value_dim)
    stages = 4 if shape.head_dim <= 128 else 3
    _attend_tiles_on_hopper[pages.keys.shape[1] * shape.head_dim // shape.value_dim, len(tiles)](
        queries, *pools, places.block_table, tiles, sinks, out, shape, stages, **launch_options(out.device)
    )


@gluon.jit
def _attend_tiles_on_hopper(
    queries: gl.tensor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    block_table: gl.tensor,
    tiles: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    SHAPE: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A program takes one KV head of one tile of tokens through their whole context."""
    listed = tiles + gl.program_id(1) * 4
    first_token, first_position, count = gl.load(listed), gl.load(listed + 2), gl.load(listed + 3)
    first_page = window_start(first_position, SHAPE) // PAGE if SHAPE.window else gl.to_tensor(0)
    pages = gl.cdiv(first_position + count, PAGE) - first_page
    blocks = block_table + gl.load(listed + 1) * SHAPE.table_stride + first_page
    ring, tile = make_ring((keys, values), STAGES), (first_token, first_position, count, first_page, pages)
    kv_head, first_value = own_values(SHAPE)
    source = (keys, values), (gl.to_tensor(0), first_value), blocks, kv_head, pages, gl.to_tensor(1)
    is_fp8: gl.constexpr = keys.dtype.is_fp8()
    await_inputs(OVERLAP)
    if count > 0:
        gl.warp_specialize(
            [
                (_attend_half, (ring, queries, sinks, out, tile, gl.constexpr(0), SHAPE)),
                (_attend_half, (ring, queries, sinks, out, tile, gl.constexpr(1), SHAPE)),
                (
                    fill_ring_from_fp8 if is_fp8 else fill_ring,
                    (ring, source, pages + 1, gl.constexpr(SHAPE.head_dim + SHAPE.value_dim)),
                ),
            ],
            worker_num_warps=[4, 4 if is_fp8 else 1],
            worker_num_regs=[224, 56] if is_fp8 else [240, 24],
        )


@gluon.jit
def _attend_half(
    ring: gl.tuple,
    queries: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    tile: gl.tuple,
    HALF: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    first_token, first_position, count, first_page, pages = tile
    in_memory: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    of_scores: gl.constexpr = mma_layout(PAGE)
    of_sums: gl.constexpr = mma_layout(SHAPE.value_dim)
    tokens: gl.constexpr = _ROWS // SHAPE.group
    kv_head, first_value = own_values(SHAPE)
    first_head = kv_head * SHAPE.group

    row = gl.arange(0, _ROWS, gl.SliceLayout(1, in_memory))[:, None]
    token, lane = HALF * tokens + row // SHAPE.group, gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, in_memory))
    offsets = (token * SHAPE.heads + row % SHAPE.group) * SHAPE.head_dim
    start = (first_token.to(gl.int64) * SHAPE.heads + first_head) * SHAPE.head_dim
    is_real = token < gl.minimum(count, (HALF + 1) * tokens)
    query = gl.load(queries + start + offsets + lane[None, :], is_real, other=0.0).to(ring[0][0].dtype)
    query = gl.allocate_shared_memory(query.dtype, query.shape, gl.NVMMASharedLayout(128, 16), query)
    fence_async_shared()

    row = gl.arange(0, _ROWS, gl.SliceLayout(1, of_scores))
    positions = first_position + gl.minimum(HALF * tokens + row // SHAPE.group, count - 1)
    acc = gl.full([_ROWS, SHAPE.value_dim], 0, gl.float32, of_sums)
    row_max, row_sum = gl.full_like(row, NO_MAXIMUM, dtype=gl.float32), gl.zeros_like(row, dtype=gl.float32)
    state = _relaid(with_sinks((acc, row_max, row_sum), sinks, first_head + row % SHAPE.group, SHAPE))
    weights = gl.zeros([_ROWS, PAGE], query.dtype, gl.DotOperandLayout(0, of_sums, 2))
    running = state, (acc, row_max, row_sum), weights, row_sum

    await_step(ring[1], 0)
    unmasked = 0
    if not SHAPE.window:
        unmasked = (first_position + 1) // PAGE
        for step in range(unmasked):
            running = _attend_page(ring, running, query, positions, first_page, step, SHAPE, False)
    for step in range(unmasked, pages):
        running = _attend_page(ring, running, query, positions, first_page, step, SHAPE, True)
    state, segment, weights, decay = running
    acc = warpgroup_mma(weights, page_at(ring[0][1], pages), scale_rows(segment[0], decay))
    result = finish(fold(state, _relaid((acc, segment[1], segment[2]))))
    value = first_value + gl.arange(0, SHAPE.value_dim, lane.type.layout)
    gl.store(
        out + start + offsets + value[None, :], gl.convert_layout(result.to(out.dtype.element_ty), in_memory), is_real
    )


@gluon.jit
def _attend_page(
    ring: gl.tuple,
    running: gl.tuple,
    query: gl.shared_memory_descriptor,
    positions: gl.tensor,
    first_page: gl.tensor,
    step: gl.tensor,
    SHAPE: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Score one page's keys, and add the values of the page before. At the first step their weights are zero.

    `running` has the fold of the earlier segments, this segment's state, and the page before's weights and decay.
    """
    stages, filled, freed = ring
    state, segment, last_weights, decay = running
    acc, last_max, last_sum = segment
    scores = gl.zeros([_ROWS, PAGE], gl.float32, mma_layout(PAGE))
    scores = warpgroup_mma(query, page_at(stages[0], step).permute([1, 0]), scores, use_acc=False, is_async=True)
    acc = warpgroup_mma(last_weights, page_at(stages[1], step), scale_rows(acc, decay), is_async=True)
    scores = warpgroup_mma_wait(1, [scores])
    if MASKED:
        scores = mask_scores(scores, positions - (first_page + step) * PAGE, SHAPE)
    is_border = (first_page + step) % (SEGMENT // PAGE) == 0
    row_max, row_sum = gl.where(is_border, NO_MAXIMUM, last_max), gl.where(is_border, 0.0, last_sum)
    weights, decay, row_max = weigh(scores, gl.max(scores, axis=1), row_max, SHAPE)
    row_sum = gl.fma(row_sum, decay, gl.sum(weights, axis=1))
    # Waiting for the next stage here, and naming the weights below, keep the compiler from delaying the softmax.
    await_step(filled, step + 1)
    acc, weights, row_sum = warpgroup_mma_wait(0, [acc, weights, row_sum])
    mbarrier.arrive(freed.index(step % freed.shape[0]))
    if is_border:
        state = fold(state, _relaid((acc, last_max, last_sum)))
        acc = gl.zeros_like(acc)
    operand = gl.convert_layout(weights.to(last_weights.dtype), last_weights.type.layout)
    return state, (acc, row_max, row_sum), operand, decay


@gluon.jit
def mask_scores(scores: gl.tensor, last_slots: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    slot = gl.arange(0, PAGE, gl.SliceLayout(0, scores.type.layout))[None, :]
    visible = slot <= last_slots[:, None]
    if SHAPE.window:
        visible &= slot > last_slots[:, None] - SHAPE.window
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def _relaid(state: gl.tuple) -> gl.tuple:
    return state[0], by_row(state[1], state[0]), by_row(state[2], state[0])
