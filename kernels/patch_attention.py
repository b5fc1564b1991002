"""Attention among the patches of each segment: an image, one of its tiles, or a window.

Tiles of queries and of keys are counted from their segment's start, and no value outside it is used. So a segment's
bits depend on neither where it lies nor what lies beside it, NaN included.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.kernels.attention_plan import Ints, spread
from ekiden.kernels.launch import await_inputs, launch_options

# Changing how many keys a tile has changes bits.
QUERY_ROWS, KEY_ROWS = 128, 64
_SPARE_PROGRAMS = 16


class Segments(NamedTuple):
    lengths: Ints  # A graph does not know them.
    tiles: torch.Tensor  # [1 + tiles, 4]: their count, then (first query, segment's start, segment's end, unused)


def list_segment_tiles(lengths: Ints) -> Ints:
    """Those of long segments come first, so that short ones fill the tail."""
    ends = np.cumsum(lengths)
    segment, tile = spread(-(-lengths // QUERY_ROWS))
    starts = (ends - lengths)[segment]
    tiles = np.stack([starts + tile * QUERY_ROWS, starts, ends[segment], tile], axis=1)
    longest_first = tiles[np.argsort(-lengths[segment], kind="stable")]
    return np.concatenate([np.full((1, 4), len(tiles)), longest_first]).astype(np.int32)


def attend_patches(qkv: torch.Tensor, heads: int, segments: Segments) -> torch.Tensor:
    """A row of `qkv` holds a patch's queries, then its keys, then its values."""
    return (attend_patches_triton if qkv.is_cuda else attend_patches_torch)(qkv, heads, segments)


def attend_patches_torch(qkv: torch.Tensor, heads: int, segments: Segments) -> torch.Tensor:
    out, lengths = qkv.new_empty(len(qkv), qkv.shape[1] // 3), segments.lengths.tolist()
    for own, target in zip(qkv.split(lengths), out.split(lengths), strict=True):
        # A copy is aligned alike wherever the segment lay, and the library's order of summation depends on that.
        by_head = own.unflatten(1, (3, 1, heads, -1)).permute(1, 2, 3, 0, 4)
        copy = by_head.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        target[:] = torch.nn.functional.scaled_dot_product_attention(*copy)[0].transpose(0, 1).flatten(1)
    return out


def attend_patches_triton(qkv: torch.Tensor, heads: int, segments: Segments) -> torch.Tensor:
    out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    width = out.shape[1] // heads
    # Heads are often 72 or 80 wide. Two products, 64 and 16 wide, waste far less than one of 128.
    main = 2 ** int(math.log2(width))
    tail = max(16, triton.next_power_of_2(width - main)) if width > main else 0
    # A graph fixes the grid before the segments are known. Programs loop if there are more tiles.
    _attend_patches[heads, len(qkv) // QUERY_ROWS + _SPARE_PROGRAMS](
        qkv, TensorDescriptor.from_tensor(qkv, [KEY_ROWS, main]),
        TensorDescriptor.from_tensor(qkv, [KEY_ROWS, tail]) if tail else None,
        segments.tiles, out, heads, width, math.log2(math.e) / math.sqrt(width), QUERY_ROWS,
        num_warps=QUERY_ROWS // 16, num_stages=3 if qkv.itemsize == 2 else 1, **launch_options(qkv.device),
    )  # fmt: skip
    return out


@triton.jit
def _attend_keys(
    state: tl.tuple,
    queries: tl.tuple,
    main: tl.tensor_descriptor,
    tail: tl.tensor_descriptor,
    first: int,
    end: int,
    key_column: int,
    value_column: int,
    SCALE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """One step of the running softmax. A tail may reach into the next head, where the queries are zero."""
    weighted, weighted_tail, peak, total = state
    scores = tl.dot(queries[0], main.load([first, key_column]).T, input_precision="ieee")
    if tail is not None:
        scores = tl.dot(queries[1], tail.load([first, key_column + main.block_shape[1]]).T, scores, "ieee")
    inside = first + tl.arange(0, main.block_shape[0]) < end
    if MASKED:
        scores = tl.where(inside[None, :], scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
    weights, decay = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None])), tl.exp2(peak - new_peak)
    total = tl.fma(total, decay, tl.sum(weights, axis=1))
    weights, values = weights.to(main.dtype), main.load([first, value_column])
    if MASKED:
        values = tl.where(inside[:, None], values, 0.0)
    weighted = tl.dot(weights, values, weighted * decay[:, None], "ieee")
    if tail is not None:
        values_tail = tail.load([first, value_column + main.block_shape[1]])
        if MASKED:
            values_tail = tl.where(inside[:, None], values_tail, 0.0)
        weighted_tail = tl.dot(weights, values_tail, weighted_tail * decay[:, None], "ieee")
    return weighted, weighted_tail, new_peak, total


@triton.jit
def _attend_patches(
    qkv: tl.tensor,
    main: tl.tensor_descriptor,
    tail: tl.tensor_descriptor,
    tiles: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    keys: tl.constexpr = main.block_shape[0]
    lane = tl.arange(0, main.block_shape[1])[None, :]
    tail_lane = main.block_shape[1] + tl.arange(0, 1 if tail is None else tail.block_shape[1])[None, :]
    column = tl.program_id(0) * WIDTH
    key_column, value_column = column + HEADS * WIDTH, column + 2 * HEADS * WIDTH
    count = tl.load(tiles)
    await_inputs(OVERLAP)

    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        tile = tiles + 4 + index * 4
        row, start, end = (tl.load(tile) + tl.arange(0, ROWS))[:, None], tl.load(tile + 1), tl.load(tile + 2)
        inside, inside_tail = row < end, (row < end) & (tail_lane < WIDTH)
        source = qkv + row.to(tl.int64) * (3 * HEADS * WIDTH) + column
        queries = tl.load(source + lane, inside, other=0.0), tl.load(source + tail_lane, inside_tail, other=0.0)
        state = (
            tl.zeros(queries[0].shape, tl.float32), tl.zeros(queries[1].shape, tl.float32),
            tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32),
        )  # fmt: skip
        last = end - (end - start) % keys
        for first in range(start, last, keys):
            state = _attend_keys(state, queries, main, tail, first, end, key_column, value_column, SCALE, False)
        if last < end:
            state = _attend_keys(state, queries, main, tail, last, end, key_column, value_column, SCALE, True)
        target, share = out + row.to(tl.int64) * (HEADS * WIDTH) + column, (1.0 / state[3])[:, None]
        tl.store(target + lane, state[0] * share, inside)
        tl.store(target + tail_lane, state[1] * share, inside_tail)
