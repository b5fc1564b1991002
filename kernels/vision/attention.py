"""Variable-length bidirectional attention among the patches of each segment: an image, an image tile or a window.

Tiles of queries and of keys are counted from their segment's start, and no value outside it is used. So it is
batch-invariant: a segment's bits depend on neither where it lies nor what lies beside it, NaN included.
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
from ekiden.kernels.vision import attention_hopper

# Changing how many keys a tile has changes bits.
QUERY_ROWS, KEY_ROWS = 128, 64
_SPARE_PROGRAMS = 16


class Segments(NamedTuple):
    """The metadata of variable-length attention: the segments' lengths on the host, and their tiles on the device."""

    lengths: Ints  # A CUDA graph does not know them.
    tiles: torch.Tensor  # [1 + tiles, 4]: their count, then (first query, segment's start, segment's end, unused)
    query_rows: int  # Of a tile. They say which kernel takes it.


def count_query_rows(head_dim: int, dtype: torch.dtype, device: torch.device, windowed: bool = False) -> int:
    """Return the rows of a tile, for the kernel that such heads get. Windows would fill Hopper's tiles badly."""
    is_hoppers = attention_hopper.suits(head_dim, dtype, device) and not windowed
    return attention_hopper.QUERY_ROWS if is_hoppers else QUERY_ROWS


def place_segments(lengths: Ints, query_rows: int, device: torch.device) -> Segments:
    return Segments(lengths, torch.from_numpy(list_segment_tiles(lengths, query_rows)).to(device), query_rows)


def list_segment_tiles(lengths: Ints, query_rows: int) -> Ints:
    """Build `Segments.tiles`. Those of long segments come first, so that short ones fill the tail."""
    ends = np.cumsum(lengths)
    segment, tile = expand_counts(-(-lengths // query_rows))
    starts = (ends - lengths)[segment]
    tiles = np.stack([starts + tile * query_rows, starts, ends[segment], tile], axis=1)
    longest_first = tiles[np.argsort(-lengths[segment], kind="stable")]
    return np.concatenate([np.full((1, 4), len(tiles)), longest_first]).astype(np.int32)


def attend_patches(qkv: torch.Tensor, heads: int, segments: Segments, scaled: bool = True) -> torch.Tensor:
    """Attend within each segment. A row of `qkv` holds a patch's queries, then its keys, then its values.

    If `scaled`, scores are divided by the root of a head's width.
    """
    return (attend_patches_triton if qkv.is_cuda else attend_patches_torch)(qkv, heads, segments, scaled)


def attend_patches_torch(qkv: torch.Tensor, heads: int, segments: Segments, scaled: bool = True) -> torch.Tensor:
    out, lengths = qkv.new_empty(len(qkv), qkv.shape[1] // 3), segments.lengths.tolist()
    for segment_qkv, target in zip(qkv.split(lengths), out.split(lengths), strict=True):
        # A copy is aligned alike wherever the segment lay, and the library's order of summation depends on that.
        by_head = segment_qkv.unflatten(1, (3, 1, heads, -1)).permute(1, 2, 3, 0, 4)
        q, k, v = by_head.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=None if scaled else 1.0)
        target[:] = attended[0].transpose(0, 1).flatten(1)
    return out


def attend_patches_triton(qkv: torch.Tensor, heads: int, segments: Segments, scaled: bool = True) -> torch.Tensor:
    out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    head_dim = out.shape[1] // heads
    scale = math.log2(math.e) / math.sqrt(head_dim if scaled else 1)
    if segments.query_rows == attention_hopper.QUERY_ROWS:
        attention_hopper.attend_tiles(qkv, segments.tiles, out, heads, scale)
        return out
    # Heads are often 72 or 80 wide. Two dots, 64 and 16 wide, waste far less than one of 128.
    main = 2 ** int(math.log2(head_dim))
    tail = max(16, triton.next_power_of_2(head_dim - main)) if head_dim > main else 0
    # With at most 128 registers, two programs share an SM and hide each other's softmax.
    tuning = {"num_stages": 3, "maxnreg": 128} if (main + tail) * qkv.itemsize <= 192 else {"num_stages": 1}
    # A CUDA graph fixes the grid before the segments are known. Programs loop if there are more tiles.
    _attend_patches[heads, len(qkv) // QUERY_ROWS + _SPARE_PROGRAMS](
        qkv, create_ragged_descriptor(qkv, [KEY_ROWS, main]),
        create_ragged_descriptor(qkv, [KEY_ROWS, tail]) if tail else None,
        segments.tiles, out, heads, head_dim, scale, QUERY_ROWS,
        num_warps=QUERY_ROWS // 16, **tuning, **launch_options(qkv.device),
    )  # fmt: skip
    return out


def kernel_is_sound(heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, windowed: bool) -> bool:
    """Whether the kernel agrees with the torch form. Some ptxas versions miscompile a narrow dot after a wide one."""
    lengths = np.array([4, 3 * KEY_ROWS + 4, KEY_ROWS])
    qkv = torch.randn(lengths.sum(), 3 * heads * head_dim, generator=torch.Generator().manual_seed(0)).to(dtype)
    segments = place_segments(lengths, count_query_rows(head_dim, dtype, device, windowed), device)
    actual = attend_patches_triton(qkv.to(device), heads, segments).cpu()
    return torch.allclose(actual, attend_patches_torch(qkv, heads, segments), atol=0.03, rtol=0.03)


@triton.jit
def _load_head(
    main: tl.tensor_descriptor, tail: tl.tensor_descriptor, start: int, length: int, first: int, column: int
) -> tl.tuple:
    """Load a tile of one head's keys or values, as its main part and its tail.

    Rows past the segment's end come as zeros. A tail may reach into the next head, where the queries are zero.
    """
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
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    slot, lane = tl.arange(0, main.block_shape[2])[None, :], tl.arange(0, main.block_shape[3])[None, :]
    tail_lane = main.block_shape[3] + tl.arange(0, 1 if tail is None else tail.block_shape[3])[None, :]
    column = tl.program_id(0) * HEAD_DIM
    count = tl.load(tiles)
    await_inputs(OVERLAP)

    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        tile = tiles + 4 + index * 4
        row, start, end = (tl.load(tile) + tl.arange(0, ROWS))[:, None], tl.load(tile + 1), tl.load(tile + 2)
        length, mask, tail_mask = end - start, row < end, (row < end) & (tail_lane < HEAD_DIM)
        source = qkv + row.to(tl.int64) * (3 * HEADS * HEAD_DIM) + column
        queries = tl.load(source + lane, mask, other=0.0)
        queries_tail = tl.load(source + tail_lane, tail_mask, other=0.0)
        acc, acc_tail = tl.zeros(queries.shape, tl.float32), tl.zeros(queries_tail.shape, tl.float32)
        row_max, row_sum = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        # The last keys stay in the loop: peeled off, they are what ptxas 12.8 miscompiles.
        for first in range(0, length, main.block_shape[2]):
            keys, keys_tail = _load_head(main, tail, start, length, first, column + HEADS * HEAD_DIM)
            scores = tl.dot(queries, keys.T, input_precision="ieee")
            if tail is not None:
                scores = tl.dot(queries_tail, keys_tail.T, scores, "ieee")
            if length - first < main.block_shape[2]:
                scores = tl.where(slot < length - first, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, axis=1) * SCALE)
            weights, decay = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None])), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, tl.fma(row_sum, decay, tl.sum(weights, axis=1))
            acc, acc_tail = acc * decay[:, None], acc_tail * decay[:, None]
            values, values_tail = _load_head(main, tail, start, length, first, column + 2 * HEADS * HEAD_DIM)
            acc = tl.dot(weights.to(main.dtype), values, acc, "ieee")
            if tail is not None:
                acc_tail = tl.dot(weights.to(main.dtype), values_tail, acc_tail, "ieee")
        target, inv_sum = out + row.to(tl.int64) * (HEADS * HEAD_DIM) + column, (1.0 / row_sum)[:, None]
        tl.store(target + lane, acc * inv_sum, mask)
        tl.store(target + tail_lane, acc_tail * inv_sum, tail_mask)
