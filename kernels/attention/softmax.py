"""The online softmax that all attention kernels share, and the fold of its segments."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ekiden.kernels.attention.metadata import PART_FIELDS, SEGMENT_TOKENS

SEGMENT, PART = tl.constexpr(SEGMENT_TOKENS), tl.constexpr(PART_FIELDS)
# Not minus infinity, which would make NaN of a row that a whole segment is hidden from.
NO_MAXIMUM = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Shape(NamedTuple):
    """The compile-time constants of the attention kernels. `group` is the count of query heads per KV head."""

    table_stride: int
    block_stride: int
    page: int
    heads: int
    group: int
    head_dim: int
    padded_dim: int
    scale: float
    head_stride: int = 0
    window: int = 0
    value_dim: int = 0  # A program's share of `padded_dim`.
    on_gpu: bool = False  # Or in the interpreter.


@triton.jit
def window_start(position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The first position in a token's sliding window."""
    return tl.maximum(position + 1 - SHAPE.window, 0)


@triton.jit
def own_values(SHAPE: tl.constexpr) -> tl.tuple:
    """This program's KV head, and the first of that head's values that it sums."""
    shares: tl.constexpr = (SHAPE.head_dim + SHAPE.value_dim - 1) // SHAPE.value_dim
    return tl.program_id(0) // shares, tl.program_id(0) % shares * SHAPE.value_dim


@triton.jit
def read_part(
    parts: tl.tensor, index: tl.tensor, first_parts: tl.tensor, block_table: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """A part's first token, its position and the count; their segment and blocks; and the keys' start and end."""
    part = parts + (1 + index) * PART
    token, position, tokens = tl.load(part), tl.load(part + 2), tl.load(part + 4)
    blocks = block_table + tl.load(part + 1) * SHAPE.table_stride
    segment = tl.load(part + 3) - tl.load(first_parts + token)
    start = segment * SEGMENT
    if SHAPE.window:
        start += window_start(position, SHAPE) // SEGMENT * SEGMENT
    end = tl.minimum(start + SEGMENT, position + tokens)
    if SHAPE.window:
        start = tl.maximum(start, window_start(position, SHAPE))
    return token, position, tokens, segment, blocks, start, end


@triton.jit
def empty_state(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """The initial state of an online softmax: weighted values, row maximum and sum of weights."""
    acc = tl.zeros((ROWS, HEAD_DIM), tl.float32)
    return acc, tl.full((ROWS,), NO_MAXIMUM, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def with_sinks(state: tl.tuple, sinks: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Give an empty state any sinks of its rows' heads. A sink is a first key, whose value is zero."""
    acc, row_max, row_sum = state
    if sinks is not None:
        row_max, row_sum = tl.load(sinks + head, head < SHAPE.heads, other=0.0) * _LOG2_E, row_sum + 1.0
    return acc, row_max, row_sum


@triton.jit
def weigh(scores: tl.tensor, page_max: tl.tensor, row_max: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the weights of a page's keys, the factor by which earlier weights decay, and the new row maximum."""
    new_max = tl.maximum(row_max, page_max * SHAPE.scale)
    return tl.exp2(tl.fma(scores, SHAPE.scale, -new_max[:, None])), tl.exp2(row_max - new_max), new_max


@triton.jit
def fold(state: tl.tuple, segment: tl.tuple) -> tl.tuple:
    """Merge a segment's softmax state into the running one."""
    row_max = tl.maximum(state[1], segment[1])
    state_scale, segment_scale = tl.exp2(state[1] - row_max), tl.exp2(segment[1] - row_max)
    return (
        tl.fma(state[0], state_scale[:, None], segment[0] * segment_scale[:, None]),
        row_max,
        tl.fma(state[2], state_scale, segment[2] * segment_scale),
    )


@triton.jit
def finish(state: tl.tuple) -> tl.tensor:
    """Normalise a softmax state into attention's output."""
    return state[0] * (1.0 / state[2])[:, None]
