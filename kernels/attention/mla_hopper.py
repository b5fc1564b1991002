"""MLA's prefill for Hopper, in Gluon. It has the arithmetic of mla.py, and so its bits.

Two warpgroups each sum half of the latent's width, as the whole would not fit the registers of one. The first also
scores the keys. It leaves their weights for the second in place of the page's rotary keys, which nothing needs by then.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import TILE_ROWS
from ekiden.kernels.attention.page_ring import (
    PAGE,
    PAGE_TOKENS,
    await_step,
    by_row,
    describe_pages,
    fill_ring,
    make_barriers,
    make_ring,
    mma_layout,
    page_at,
)
from ekiden.kernels.attention.softmax import NO_MAXIMUM, SEGMENT, Shape, finish, fold, weigh
from ekiden.kernels.launch import await_inputs, is_hopper, launch_options

_ROWS, _HALF, _ROTARY, _STAGES = map(gl.constexpr, (TILE_ROWS, 256, 64, 2))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


def suits(pages: LatentPages) -> bool:
    """Whether this kernel can do it. It takes the widths that published models have."""
    shapes = pages.latents.shape[1:], pages.rotary.shape[1:]
    is_supported = pages.latents.itemsize == 2 and shapes == ((PAGE_TOKENS, 512), (PAGE_TOKENS, 64))
    return is_supported and is_hopper(pages.latents.device)


def attend_tiles(
    latent_queries: torch.Tensor,
    rotary_queries: torch.Tensor,
    pages: LatentPages,
    places: TokenPlaces,
    tiles: torch.Tensor,
    out: torch.Tensor,
    shape: Shape,
) -> None:
    pools = describe_pages(pages.latents[:, None], _HALF.value), describe_pages(pages.rotary[:, None], _ROTARY.value)
    _attend_latents_on_hopper[2 * triton.cdiv(shape.heads, TILE_ROWS), len(tiles)](
        latent_queries, rotary_queries, *pools, places.block_table, tiles, out, *rotary_queries.stride()[:2], shape,
        **launch_options(out.device),
    )  # fmt: skip


@gluon.jit
def _attend_latents_on_hopper(
    latent_queries: gl.tensor,
    rotary_queries: gl.tensor,
    latents: tma.tensor_descriptor,
    rotary_keys: tma.tensor_descriptor,
    block_table: gl.tensor,
    tiles: gl.tensor,
    out: gl.tensor,
    ROTARY_TOKEN: gl.constexpr,
    ROTARY_HEAD: gl.constexpr,
    SHAPE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A program takes half a tile's tokens, or some heads of one token, through their whole context."""
    tokens: gl.constexpr = _ROWS // SHAPE.heads if SHAPE.heads < _ROWS else 1
    listed, skipped = tiles + gl.program_id(1) * 4, gl.program_id(0) % 2 * tokens
    first_token, first_position = (gl.load(listed) + skipped).to(gl.int64), gl.load(listed + 2) + skipped
    count, first_row = gl.minimum(gl.load(listed + 3) - skipped, tokens), gl.program_id(0) // 2 * _ROWS
    blocks, pages = block_table + gl.load(listed + 1) * SHAPE.table_stride, gl.cdiv(first_position + count, PAGE)
    await_inputs(OVERLAP)
    if count > 0:
        in_memory: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        row = gl.minimum(first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, in_memory)), count * SHAPE.heads - 1)
        latent = latent_queries + (first_token * SHAPE.heads + row) * SHAPE.head_dim
        rotary = rotary_queries + (first_token + row // SHAPE.heads) * ROTARY_TOKEN + row % SHAPE.heads * ROTARY_HEAD
        queries = _share(latent, _HALF), _share(latent + _HALF, _HALF), _share(rotary, _ROTARY)
        ones = gl.full([PAGE, 16], 1, out.dtype.element_ty, in_memory)
        ones = gl.allocate_shared_memory(ones.dtype, ones.shape, gl.NVMMASharedLayout(32, 16), ones)
        maxima = gl.allocate_shared_memory(gl.float32, [_STAGES, _ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        shared = queries, ones, maxima, make_barriers(_STAGES, 1)
        pools, zero = (latents, latents, rotary_keys), gl.to_tensor(0)
        ring, tile = make_ring(pools, _STAGES), (first_row, first_position, count, pages)
        source = pools, (zero, zero + _HALF, zero), blocks, zero, pages, zero
        out += first_token * SHAPE.heads * SHAPE.head_dim
        gl.warp_specialize(
            [
                (_sum_half, (ring, shared, out, tile, gl.constexpr(0), SHAPE)),
                (_sum_half, (ring, shared, out, tile, gl.constexpr(1), SHAPE)),
                (fill_ring, (ring, source, pages, 2 * _HALF + _ROTARY)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[240, 24],
        )


@gluon.jit
def _share(rows: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """Copy this many values from each row's pointer into shared memory."""
    values = gl.load(rows[:, None] + gl.arange(0, WIDTH, gl.SliceLayout(0, rows.type.layout.parent))[None, :])
    return gl.allocate_shared_memory(values.dtype, values.shape, _SWIZZLED, values)


@gluon.jit
def _empty_state(COLUMNS: gl.constexpr) -> gl.tuple:
    of_rows: gl.constexpr = gl.SliceLayout(1, mma_layout(COLUMNS))
    acc = gl.full([_ROWS, COLUMNS], 0, gl.float32, mma_layout(COLUMNS))
    return acc, gl.full([_ROWS], NO_MAXIMUM, gl.float32, of_rows), gl.full([_ROWS], 0, gl.float32, of_rows)


@gluon.jit
def _sum_half(
    ring: gl.tuple, shared: gl.tuple, out: gl.tensor, tile: gl.tuple, HALF: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    stages, filled, freed = ring
    queries, ones, maxima, weighed = shared
    first_row, first_position, count, pages = tile
    state = _empty_state(_HALF)
    row = first_row + gl.arange(0, _ROWS, state[1].type.layout)
    positions = first_position + gl.minimum(row // SHAPE.heads, count - 1)
    for first_page in range(0, pages, SEGMENT // PAGE):
        acc, row_max, _ = _empty_state(_HALF)
        sums = _empty_state(16)[0]
        for page in range(first_page, gl.minimum(first_page + SEGMENT // PAGE, pages)):
            stage, weights = page % _STAGES, page_at(stages[2], page)
            await_step(filled, page)
            if HALF == 0:
                decay, row_max = _weigh_page(queries, stages, page, positions, row_max, SHAPE)
                maxima.index(stage).store(row_max)
                fence_async_shared()
                mbarrier.arrive(weighed.index(stage))
            else:
                await_step(weighed, page)
                new_max = maxima.index(stage).load(row_max.type.layout)
                decay, row_max = gl.exp2(row_max - new_max), new_max
            acc, sums = acc * decay[:, None], sums * by_row(decay, sums)[:, None]
            acc = warpgroup_mma(weights, page_at(stages[HALF], page), acc, is_async=True)
            acc, sums = warpgroup_mma_wait(0, [acc, warpgroup_mma(weights, ones, sums, is_async=True)])
            mbarrier.arrive(freed.index(stage))
        state = fold(state, (acc, row_max, by_row(gl.max(sums, axis=1), acc)))
    lane = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, mma_layout(_HALF)))
    gl.store(out + row[:, None] * SHAPE.head_dim + lane[None, :], finish(state), row[:, None] < count * SHAPE.heads)


@gluon.jit
def _weigh_page(
    queries: gl.tuple, stages: gl.tuple, page: gl.tensor, positions: gl.tensor, row_max: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """Put a page's weights in place of its rotary keys. Returns the decay of earlier weights, and the new maximum."""
    scores = _empty_state(PAGE)[0]
    for part in gl.static_range(3):
        keys = page_at(stages[part], page).permute([1, 0])
        scores = warpgroup_mma(queries[part], keys, scores, use_acc=part > 0, is_async=True)
    scores = warpgroup_mma_wait(0, [scores])
    slot = gl.arange(0, PAGE, gl.SliceLayout(0, scores.type.layout))[None, :]
    scores = gl.where(slot <= by_row(positions - page * PAGE, scores)[:, None], scores, float("-inf"))
    weights, decay, new_max = weigh(scores, gl.max(scores, axis=1), by_row(row_max, scores), SHAPE)
    page_at(stages[2], page).store(weights.to(stages[2].dtype))
    return gl.convert_layout(decay, row_max.type.layout), gl.convert_layout(new_max, row_max.type.layout)
