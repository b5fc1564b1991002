"""A vision tower's attention for Hopper, in Gluon, for heads of 72 or 80 values.

Each warpgroup takes 64 of a tile's queries, and all share a ring of keys and values, which one warp fills. So one's
softmax runs beside another's GEMMs.
It is batch-invariant as attention.py is, but its bits are its own: a layer on one device uses only one of the two.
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from ekiden.kernels.attention.page_ring import async_load, await_step, make_barriers, mma_layout, page_at, scale_rows
from ekiden.kernels.launch import await_inputs, is_hopper, launch_options

_WARPGROUPS, _ROWS, _KEYS, _STAGES = map(gl.constexpr, (3, 64, 128, 4))
_MAIN, _TAIL = gl.constexpr(64), gl.constexpr(16)  # The lanes of a head's two parts.
QUERY_ROWS = _WARPGROUPS.value * _ROWS.value


def suits(head_dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    return head_dim in (72, 80) and dtype.itemsize == 2 and is_hopper(device)


def attend_tiles(qkv: torch.Tensor, tiles: torch.Tensor, out: torch.Tensor, heads: int, scale: float) -> None:
    _attend_patches_on_hopper[(torch.cuda.get_device_properties(qkv.device).multi_processor_count,)](
        qkv, _describe(qkv, _MAIN.value), _describe(qkv, _TAIL.value), tiles, out, heads, out.shape[1] // heads, scale,
        **launch_options(qkv.device),
    )  # fmt: skip


def _describe(qkv: torch.Tensor, lanes: int) -> TensorDescriptor:
    """Make a TMA descriptor whose rows past a segment's end come as zeros."""
    ragged = create_ragged_descriptor(qkv, [_KEYS.value, lanes])
    layout = gl.NVMMASharedLayout(2 * lanes, 16, rank=4)
    return TensorDescriptor(qkv, ragged.shape, ragged.strides, ragged.block_shape, layout)


@gluon.jit
def _attend_patches_on_hopper(
    qkv: gl.tensor,
    main: tma.tensor_descriptor,
    tail: tma.tensor_descriptor,
    tiles: gl.tensor,
    out: gl.tensor,
    HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    SCALE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """The programs take the tiles' heads in turn."""
    keys, values = (_make_stages(main), _make_stages(tail)), (_make_stages(main), _make_stages(tail))
    ring = keys, values, make_barriers(_STAGES, 1), make_barriers(_STAGES, _WARPGROUPS)
    fence_async_shared()
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_attend_rows, (ring, qkv, tiles, out, gl.constexpr(0), HEADS, HEAD_DIM, SCALE)),
            (_attend_rows, (ring, qkv, tiles, out, gl.constexpr(1), HEADS, HEAD_DIM, SCALE)),
            (_attend_rows, (ring, qkv, tiles, out, gl.constexpr(2), HEADS, HEAD_DIM, SCALE)),
            (_fill_ring, (ring, (main, tail), tiles, HEADS, HEAD_DIM)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[160, 160, 32],
    )


@gluon.jit
def _make_stages(part: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(part.dtype, [_STAGES, 1, 1, _KEYS, part.block_shape[3]], part.layout)


@gluon.jit
def _read_tile(tiles: gl.tensor, index: gl.tensor, HEADS: gl.constexpr, HEAD_DIM: gl.constexpr) -> gl.tuple:
    """Return the first query, the segment's start and end, and the head's first column."""
    tile = tiles + 4 + index // HEADS * 4
    return gl.load(tile), gl.load(tile + 1), gl.load(tile + 2), index % HEADS * HEAD_DIM


@gluon.jit
def _fill_ring(ring: gl.tuple, parts: gl.tuple, tiles: gl.tensor, HEADS: gl.constexpr, HEAD_DIM: gl.constexpr) -> None:
    keys, values, filled, freed = ring
    step = 0
    for index in range(gl.program_id(0), gl.load(tiles) * HEADS, gl.num_programs(0)):
        _, start, end, column = _read_tile(tiles, index, HEADS, HEAD_DIM)
        for first in range(0, end - start, _KEYS):
            await_step(freed, step + _STAGES)  # The round before's. At first that passes at once.
            stage = step % _STAGES
            mbarrier.expect(filled.index(stage), 4 * _KEYS * (_MAIN + _TAIL))
            outer, inner, row = to_ragged_indices(start, end - start, first)
            for part in gl.static_range(2):
                lane = column + HEADS * HEAD_DIM + part * _MAIN
                async_load(parts[part], [outer, inner, row, lane], filled.index(stage), keys[part].index(stage))
                lane += HEADS * HEAD_DIM
                async_load(parts[part], [outer, inner, row, lane], filled.index(stage), values[part].index(stage))
            step += 1


@gluon.jit
def _attend_rows(
    ring: gl.tuple,
    qkv: gl.tensor,
    tiles: gl.tensor,
    out: gl.tensor,
    WARPGROUP: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    SCALE: gl.constexpr,
) -> None:
    keys, values, filled, freed = ring
    of_scores: gl.constexpr = mma_layout(_KEYS)
    of_weights: gl.constexpr = gl.DotOperandLayout(0, mma_layout(_MAIN), 2)
    step = 0
    for index in range(gl.program_id(0), gl.load(tiles) * HEADS, gl.num_programs(0)):
        first_row, start, end, column = _read_tile(tiles, index, HEADS, HEAD_DIM)
        rows = first_row + WARPGROUP * _ROWS, end
        query = _load_queries(_point_at(qkv + column, rows, 3 * HEADS, HEAD_DIM, 0, _MAIN))
        query_tail = _load_queries(_point_at(qkv + column, rows, 3 * HEADS, HEAD_DIM, _MAIN, _TAIL))
        acc = gl.zeros([_ROWS, _MAIN], gl.float32, mma_layout(_MAIN))
        acc_tail = gl.zeros([_ROWS, _TAIL], gl.float32, mma_layout(_TAIL))
        row_max = gl.full([_ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, of_scores))
        row_sum = gl.zeros_like(row_max)
        for left in range(end - start, 0, -_KEYS):
            await_step(filled, step)
            scores = gl.zeros([_ROWS, _KEYS], gl.float32, of_scores)
            scores = warpgroup_mma(query, page_at(keys[0], step).permute([1, 0]), scores, use_acc=False, is_async=True)
            scores = warpgroup_mma(query_tail, page_at(keys[1], step).permute([1, 0]), scores, is_async=True)
            scores = warpgroup_mma_wait(0, [scores])
            if left < _KEYS:
                slot = gl.arange(0, _KEYS, gl.SliceLayout(0, of_scores))[None, :]
                scores = gl.where(slot < left, scores, float("-inf"))
            new_max = gl.maximum(row_max, gl.max(scores, axis=1) * SCALE)
            weights, decay = gl.exp2(gl.fma(scores, SCALE, -new_max[:, None])), gl.exp2(row_max - new_max)
            row_max, row_sum = new_max, gl.fma(row_sum, decay, gl.sum(weights, axis=1))
            operand = gl.convert_layout(weights.to(query.dtype), of_weights)
            main, tail = _add_values(operand, values, step, scale_rows(acc, decay), scale_rows(acc_tail, decay))
            acc, acc_tail = warpgroup_mma_wait(0, [main, tail])
            mbarrier.arrive(freed.index(step % _STAGES))
            step += 1
        target, is_real = _point_at(out + column, rows, HEADS, HEAD_DIM, 0, _MAIN)
        gl.store(target, scale_rows(acc, 1.0 / row_sum).to(query.dtype), is_real)
        tail_target, tail_is_real = _point_at(out + column, rows, HEADS, HEAD_DIM, _MAIN, _TAIL)
        gl.store(tail_target, scale_rows(acc_tail, 1.0 / row_sum).to(query.dtype), tail_is_real)


@gluon.jit
def _point_at(
    head: gl.tensor, rows: gl.tuple, HEADS: gl.constexpr, WIDTH: gl.constexpr, FIRST: gl.constexpr, LANES: gl.constexpr
) -> gl.tuple:
    """Return pointers to one part of a head in a warpgroup's rows, and which lie inside the head and the segment."""
    first_row, end = rows
    row = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, mma_layout(LANES)))[:, None]
    lane = FIRST + gl.arange(0, LANES, gl.SliceLayout(0, mma_layout(LANES)))[None, :]
    return head + row.to(gl.int64) * (HEADS * WIDTH) + lane, (row < end) & (lane < WIDTH)


@gluon.jit
def _load_queries(source: gl.tuple) -> gl.tensor:
    return gl.convert_layout(gl.load(source[0], source[1], other=0.0), gl.DotOperandLayout(0, mma_layout(_KEYS), 2))


@gluon.jit
def _add_values(weights: gl.tensor, values: gl.tuple, step: gl.tensor, acc: gl.tensor, acc_tail: gl.tensor) -> gl.tuple:
    """Start both parts' GEMMs."""
    for_tail = gl.convert_layout(weights, gl.DotOperandLayout(0, acc_tail.type.layout, 2), assert_trivial=True)
    main = warpgroup_mma(weights, page_at(values[0], step), acc, is_async=True)
    return main, warpgroup_mma(for_tail, page_at(values[1], step), acc_tail, is_async=True)
