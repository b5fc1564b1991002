"""Attention metadata: how a step's attention is divided into work.

It is planned once per step on the host, and used by every layer. A *part* is one token against one segment of its
context, as in split-KV (flash-decoding), or a few neighbours that share the read: a stream and its drafts, or streams
with a shared prefix. A *tile* is a run of a prefill chunk's tokens against their whole context.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# The softmax runs over fixed segments of the context, which then fold in order. Changing this changes bits.
SEGMENT_TOKENS = 512
# Longer chunks go by tiles, which read the context once for many tokens.
_SHORT_CHUNK = 64
_SHORT_CHUNK_PARTS = 256
_ALWAYS_SHORT = 32  # A stream with its drafts, and any that it replays. As a tile it would leave most of the GPU idle.
PART_FIELDS = 5
# The rows of queries that four warps take at a time. A tile has twice as many.
TILE_ROWS = 64
# The fewest rows of queries in a part. A warp always takes 16 whole rows, so a row is summed in one order.
PART_ROWS = 16

Ints = NDArray[np.int32]


class Chunks(NamedTuple):
    """The tokens that a step computes: `counts` of them from position `starts`, for the sequence in each row.

    A chunk is a piece of a prompt under chunked prefill, or the token of a decode with its drafts.
    """

    rows: Ints
    starts: Ints
    counts: Ints

    def take(self, which: NDArray[np.intp] | slice) -> "Chunks":
        return Chunks(self.rows[which], self.starts[which], self.counts[which])


@dataclass(frozen=True)
class GpuAttentionMetadata:
    """The work lists of the Triton attention kernels.

    The step's first tokens, those with an entry in `first_parts`, are split into one part per segment. The rest go by
    tiles.
    """

    # [1 + parts, PART_FIELDS]: their count, then (first token, row, its position, its slot in `partials`, tokens)
    parts: torch.Tensor
    first_parts: torch.Tensor  # [split tokens]: the slot of the token's first segment, or -1 if it is not split
    tiles: torch.Tensor  # [tiles, 4]: (first token, row, first position, tokens), or zeros for padding
    partials: torch.Tensor  # [slots, heads, head width + 4]: a part's weighted values, maximum and sum
    hopper_forms: bool = True  # Whether the Gluon kernels may be taken, where they suit.


def tile_tokens(group: int) -> int:
    """The most tokens in a tile, where this many query heads share their keys."""
    return 2 * max(1, TILE_ROWS // group)


def expand_counts(counts: Ints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For items in consecutive runs of these lengths, return each item's run and its offset in that run."""
    runs = np.arange(len(counts)).repeat(counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def _first_segments(positions: Ints, window: int) -> Ints | int:
    """The first segment that a token at each position attends to."""
    return np.maximum(positions + 1 - window, 0) // SEGMENT_TOKENS if window else 0


def most_segments(window: int) -> int:
    """How many segments a sliding window can touch."""
    return (window - 2) // SEGMENT_TOKENS + 2


def choose_split(
    chunks: Chunks, slots: int, window: int = 0, most_tokens: float = math.inf, tiled: Collection[int] = ()
) -> NDArray[np.bool_]:
    """Choose the chunks that run split-KV: the short ones, up to `most_tokens` and to `slots` partial results.

    The chunks with the indexes `tiled` never do.
    """
    last_segments = (chunks.starts + chunks.counts - 1) // SEGMENT_TOKENS
    parts = chunks.counts * (last_segments + 1 - _first_segments(chunks.starts, window))
    short = (chunks.counts <= _ALWAYS_SHORT) | ((chunks.counts <= _SHORT_CHUNK) & (parts <= _SHORT_CHUNK_PARTS))
    if tiled:
        short[list(tiled)] = False
    return short & ((parts * short).cumsum() <= slots) & ((chunks.counts * short).cumsum() <= most_tokens)


def count_shared_segments(block_table: Ints, page_tokens: int, rows: Ints, positions: Ints) -> Ints:
    """For each token but the first, how many whole segments of its context are the blocks of the token before."""
    left, right = rows[:-1], rows[1:]
    shared = (np.minimum(positions[:-1], positions[1:]) + 1) // SEGMENT_TOKENS
    shared *= (left != right) & (block_table[left, 0] == block_table[right, 0])
    if len(pairs := shared.nonzero()[0]):
        blocks = block_table[:, : shared.max() * SEGMENT_TOKENS // page_tokens]
        same = np.logical_and.accumulate(blocks[left[pairs]] == blocks[right[pairs]], axis=1).sum(axis=1)
        shared[pairs] = np.minimum(shared[pairs], same * page_tokens // SEGMENT_TOKENS)
    return shared


def list_parts(
    rows: Ints, positions: Ints, window: int = 0, part_tokens: int = 1, shared: Ints | None = None
) -> tuple[Ints, Ints]:
    """Build `parts` and `first_parts` for these tokens. `shared` is from `count_shared_segments`.

    A part has up to `part_tokens` neighbours that see the same segment. Long parts come first, so that short ones fill
    the tail. Those of one segment lie together, so that all but the first read a shared one from the L2 cache.
    """
    segments = positions // SEGMENT_TOKENS + 1 - _first_segments(positions, window)
    first_parts, (tokens, segment) = segments.cumsum() - segments, expand_counts(segments)
    counts, shared = np.ones(len(tokens), np.intp), np.zeros(1, np.int32) if shared is None else shared
    if part_tokens > 1 and len(rows) > 1 and ((follows := rows[1:] == rows[:-1]).any() or shared.any()):
        follows &= (np.diff(positions) == 1) & (np.diff(segments) == 0) & (np.diff(positions // SEGMENT_TOKENS) == 0)
        with_last = np.append(0, np.where(follows, segments[1:], shared))
        by_segment = np.argsort(segment, kind="stable")
        tokens, segment = tokens[by_segment], segment[by_segment]
        runs = np.diff(np.flatnonzero(segment >= with_last[tokens]), append=len(tokens))
        firsts = np.flatnonzero(expand_counts(runs)[1] % part_tokens == 0)
        tokens, segment, counts = tokens[firsts], segment[firsts], np.diff(firsts, append=len(tokens))
    parts = np.array([tokens, rows[tokens], own := positions[tokens], first_parts[tokens] + segment, counts]).T
    segment += _first_segments(own, window)
    lengths = np.minimum(own + 1 - segment * SEGMENT_TOKENS, SEGMENT_TOKENS)
    with_count = np.empty((1 + len(parts), PART_FIELDS), np.int32)
    with_count[0], with_count[1:] = len(parts), parts[np.lexsort((segment, -lengths))]
    return with_count, first_parts.astype(np.int32)


def list_tiles(chunks: Chunks, first_token: int, size: int) -> Ints:
    """Build `tiles` for chunks whose tokens lie in order from `first_token`. The longest contexts come first."""
    chunk, tile = expand_counts(-(-chunks.counts // size))
    skipped = tile * size
    tokens = first_token + (np.cumsum(chunks.counts) - chunks.counts)[chunk] + skipped
    positions = chunks.starts[chunk] + skipped
    sizes = np.minimum(chunks.counts[chunk] - skipped, size)
    tiles = np.stack([tokens, chunks.rows[chunk], positions, sizes], axis=1)
    return tiles[np.argsort(-positions, kind="stable")].astype(np.int32)
