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
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from ekiden.kernels.attention.metadata import Ints, expand_counts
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
    segment, tile = expand_counts(-(-lengths // QUERY_ROWS))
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
    # With at most 128 registers, two programs share a multiprocessor and hide each other's softmax.
    fast = {"num_stages": 3, "maxnreg": 128} if (main + tail) * qkv.itemsize <= 192 else {"num_stages": 1}
    # A graph fixes the grid before the segments are known. Programs loop if there are more tiles.
    _attend_patches[heads, len(qkv) // QUERY_ROWS + _SPARE_PROGRAMS](
        qkv, create_ragged_descriptor(qkv, [KEY_ROWS, main]),
        create_ragged_descriptor(qkv, [KEY_ROWS, tail]) if tail else None,
        segments.tiles, out, heads, width, math.log2(math.e) / math.sqrt(width), QUERY_ROWS,
        num_warps=QUERY_ROWS // 16, **fast, **launch_options(qkv.device),
    )  # fmt: skip
    return out


def kernel_is_sound(heads: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether it agrees with the torch form. Some versions of ptxas miscompile a narrow product after a wide one."""
    lengths = np.array([4, 3 * KEY_ROWS + 4, KEY_ROWS])
    qkv = torch.randn(lengths.sum(), 3 * heads * width, generator=torch.Generator().manual_seed(0)).to(dtype)
    segments = Segments(lengths, torch.from_numpy(list_segment_tiles(lengths)).to(device))
    actual = attend_patches_triton(qkv.to(device), heads, segments).cpu()
    return torch.allclose(actual, attend_patches_torch(qkv, heads, segments), atol=0.03, rtol=0.03)


@triton.jit
def _load_head(
    main: tl.tensor_descriptor, tail: tl.tensor_descriptor, start: int, length: int, first: int, column: int
) -> tl.tuple:
    """Rows past the segment's end come as zeros. A tail may reach into the next head, where the queries are zero."""
    wide = load_ragged(main, start, length, [first, column])
    narrow = wide
    if tail is not None:
        narrow = load_ragged(tail, start, length, [first, column + main.block_shape[3]])
    return wide, narrow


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
    slot, lane = tl.arange(0, main.block_shape[2])[None, :], tl.arange(0, main.block_shape[3])[None, :]
    tail_lane = main.block_shape[3] + tl.arange(0, 1 if tail is None else tail.block_shape[3])[None, :]
    column = tl.program_id(0) * WIDTH
    count = tl.load(tiles)
    await_inputs(OVERLAP)

    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        tile = tiles + 4 + index * 4
        row, start, end = (tl.load(tile) + tl.arange(0, ROWS))[:, None], tl.load(tile + 1), tl.load(tile + 2)
        length, inside, inside_tail = end - start, row < end, (row < end) & (tail_lane < WIDTH)
        source = qkv + row.to(tl.int64) * (3 * HEADS * WIDTH) + column
        queries = tl.load(source + lane, inside, other=0.0)
        queries_tail = tl.load(source + tail_lane, inside_tail, other=0.0)
        weighted, weighted_tail = tl.zeros(queries.shape, tl.float32), tl.zeros(queries_tail.shape, tl.float32)
        peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        # The last keys stay in the loop: peeled off, they are what ptxas 12.8 miscompiles.
        for first in range(0, length, main.block_shape[2]):
            keys, keys_tail = _load_head(main, tail, start, length, first, column + HEADS * WIDTH)
            scores = tl.dot(queries, keys.T, input_precision="ieee")
            if tail is not None:
                scores = tl.dot(queries_tail, keys_tail.T, scores, "ieee")
            if length - first < main.block_shape[2]:
                scores = tl.where(slot < length - first, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
            weights, decay = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None])), tl.exp2(peak - new_peak)
            peak, total = new_peak, tl.fma(total, decay, tl.sum(weights, axis=1))
            weighted, weighted_tail = weighted * decay[:, None], weighted_tail * decay[:, None]
            values, values_tail = _load_head(main, tail, start, length, first, column + 2 * HEADS * WIDTH)
            weighted = tl.dot(weights.to(main.dtype), values, weighted, "ieee")
            if tail is not None:
                weighted_tail = tl.dot(weights.to(main.dtype), values_tail, weighted_tail, "ieee")
        target, share = out + row.to(tl.int64) * (HEADS * WIDTH) + column, (1.0 / total)[:, None]
        tl.store(target + lane, weighted * share, inside)
        tl.store(target + tail_lane, weighted_tail * share, inside_tail)
