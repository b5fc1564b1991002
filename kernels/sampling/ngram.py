"""N-gram drafts (prompt lookup): what followed the last time that a sequence ended as it does now."""

import numpy as np
import torch
import triton
import triton.language as tl

# The longest match wins, counted up to this many tokens, and of those the latest.
_LONGEST_MATCH = 8
_POSITION_BITS = 26
_TILE = 2048


def look_up(tokens: torch.Tensor, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> None:
    """Write `count` drafts after the first `lengths` tokens of these rows. Of a run of equal rows, the first counts.

    A continuation that reaches the sequence's end starts over, as the text then repeats itself.
    """
    (look_up_triton if tokens.is_cuda else look_up_torch)(tokens, rows, lengths, count)


def look_up_torch(tokens: torch.Tensor, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> None:
    table, last_row = tokens.numpy(), -1
    for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
        if row == last_row:
            continue
        last_row, history, ends = row, table[row], np.arange(length)
        for back in range(1, min(_LONGEST_MATCH, length) + 1):
            if not len(longer := ends[(history[ends - back] == history[length - back]) & (ends >= back)]):
                break
            ends = longer
        drafts = history[length : length + count]
        drafts[:] = np.resize(history[ends[-1] : length][:count], len(drafts))


def look_up_triton(tokens: torch.Tensor, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> None:
    _look_up[(len(rows),)](
        tokens, rows, lengths, tokens.shape[1], count, triton.next_power_of_2(count), _LONGEST_MATCH, _POSITION_BITS,
        _TILE, num_warps=8,
    )  # fmt: skip


@triton.jit
def _look_up(
    tokens: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    LONGEST: tl.constexpr,
    POSITION_BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, length = tl.load(rows + index), tl.load(lengths + index)
    if row == tl.load(rows + index - 1, index > 0, other=-1):
        return
    history, best = tokens + row.to(tl.int64) * WIDTH, tl.zeros((TILE,), tl.int32)
    for start in range(0, length, TILE):
        end = start + tl.arange(0, TILE)
        matches, matched = end < length, tl.zeros((TILE,), tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            earlier = tl.load(history + end - back, (end >= back) & (end < length), other=-1)
            matches &= earlier == tl.load(history + tl.maximum(length - back, 0))
            matched += matches.to(tl.int32)
        best = tl.maximum(best, tl.where(end < length, (matched << POSITION_BITS) + end, 0))
    source, lane = tl.max(best) % (1 << POSITION_BITS), tl.arange(0, PADDED_COUNT)
    drafts = tl.load(history + source + lane % (length - source))
    tl.store(history + length + lane, drafts, (lane < COUNT) & (length + lane < WIDTH))
