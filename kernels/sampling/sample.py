"""Sampling by the Gumbel-max trick: one token from each row of logits, without sorting.

The token with the greatest logit / temperature + Gumbel noise is a sample of the softmax. The noise is a hash of the
row's key and the token id, and each row is computed alone, so it is batch-invariant. Top-k, top-p and min-p come down
to one threshold per row; tokens that tie with it are kept.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ekiden.kernels.sampling.top_k_top_p import find_thresholds, load_logits

# SplitMix64's increment and multipliers.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_BELOW_ONE = 1 - 2.0**-24
_TILE = 4096


class Draws(NamedTuple):
    """What a batch draws with: two tables with a row for each sequence, and an entry for each row of logits."""

    streams: torch.Tensor  # int64 [sequences]: of random numbers, from `mix`
    settings: torch.Tensor  # float32 [sequences, 4]: temperature (0 is greedy), top-k (0 is off), top-p, min-p
    rows: torch.Tensor  # int32: in those tables
    positions: torch.Tensor  # int32: of the token to draw. With the stream it gives the draw's key.


def mix(keys: NDArray[np.uint64], counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash keys with counters: return output number `counters` of the SplitMix64 generators seeded with `keys`."""
    z = keys + (counters + np.uint64(1)) * np.uint64(_STEP)
    for shift, multiplier in (30, _FIRST), (27, _SECOND):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(multiplier)
    z ^= z >> np.uint64(31)
    return z


def sample(logits: torch.Tensor, draws: Draws, raw: torch.Tensor | None = None) -> torch.Tensor:
    """Sample each row. Return [2, rows]: the tokens, and 1 where a token is invalid as a logit was not finite.

    `raw` are the model's logits, if `logits` have had tokens masked.
    """
    return (sample_triton if logits.is_cuda else sample_torch)(logits, draws, raw)


def sample_torch(logits: torch.Tensor, draws: Draws, raw: torch.Tensor | None = None) -> torch.Tensor:
    ids = np.arange(logits.shape[1], dtype=np.uint64)
    keys = mix(draws.streams[draws.rows].numpy().view(np.uint64), draws.positions.numpy().astype(np.uint64))
    chosen, invalid = [], [not np.isfinite(row.float().numpy()).all() for row in (logits if raw is None else raw)]
    for row, (temperature, top_k, top_p, min_p) in enumerate(draws.settings[draws.rows].tolist()):
        scores = logits[row].float().numpy()
        if temperature > 0 and not invalid[row]:
            scores = (scores - scores.max()) / temperature
            scores[scores < _threshold(scores, int(top_k), top_p, min_p)] = -np.inf
            bits = (mix(keys[row : row + 1], ids) >> np.uint64(32)).astype(np.uint32)
            uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
            scores -= np.log(-torch.from_numpy(-uniform).log1p_().numpy())  # NumPy's log1p has no AVX2 form.
        chosen.append(scores.argmax())
    return torch.tensor([chosen, invalid], dtype=torch.int32)


def _threshold(scores: NDArray[np.float32], top_k: int, top_p: float, min_p: float) -> float:
    """Return the lowest score that top-k, top-p and min-p keep."""
    threshold = np.partition(scores, -top_k)[-top_k] if 0 < top_k < len(scores) else -math.inf
    if top_p < 1 and len(ranked := np.sort(scores[scores >= threshold])[::-1]):
        mass = np.cumsum(np.exp(ranked), dtype=np.float64)
        threshold = ranked[np.searchsorted(mass, top_p * mass[-1])]
    return max(threshold, math.log(min_p)) if min_p > 0 else threshold


def sample_triton(logits: torch.Tensor, draws: Draws, raw: torch.Tensor | None = None) -> torch.Tensor:
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, _TILE)
    threshold = find_thresholds(logits, draws.settings, draws.rows)
    scores = logits.new_empty(rows, tiles, dtype=torch.float32)
    ids = logits.new_empty(rows, tiles, dtype=torch.int32)
    chosen = logits.new_empty(2, rows, dtype=torch.int32)
    _gumbel_max_tiles[rows, tiles](
        logits, raw, *draws, threshold, scores, ids, vocab, _TILE, _STEP, _FIRST, _SECOND, _BELOW_ONE, num_warps=8
    )
    _reduce_tiles[(rows,)](scores, ids, chosen, vocab, tiles, triton.next_power_of_2(tiles), num_warps=1)
    return chosen


@triton.jit
def _mix(
    key: tl.tensor, counters: tl.tensor, STEP: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> tl.tensor:
    z = key + (counters + 1).to(tl.uint64) * STEP
    z = (z ^ (z >> 30)) * FIRST
    z = (z ^ (z >> 27)) * SECOND
    return z ^ (z >> 31)


@triton.jit
def _gumbel_max_tiles(
    logits: tl.tensor,
    raw: tl.tensor,
    streams: tl.tensor,
    settings: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    threshold: tl.tensor,
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    BELOW_ONE: tl.constexpr,
) -> None:
    """Find the best noisy score in each tile of the vocabulary. Its id is -1 if a logit there is not finite."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    scores = load_logits(logits + row * VOCAB, ids, VOCAB)
    checked = scores if raw is None else load_logits(raw + row * VOCAB, ids, VOCAB)
    finite = tl.min(((tl.abs(checked) < float("inf")) | (ids >= VOCAB)).to(tl.int32))
    sequence = tl.load(sequences + row)
    temperature = tl.load(settings + sequence * 4)
    if temperature > 0:
        stream = tl.load(streams + sequence).to(tl.uint64, bitcast=True)
        key = _mix(stream, tl.load(positions + row), STEP, FIRST, SECOND)
        u = tl.minimum(
            ((_mix(key, ids, STEP, FIRST, SECOND) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, BELOW_ONE
        )
        # An unlikely token wins only with a tiny u, where 1 - u has no precision left and the series has.
        exponential = tl.where(u < 2.0**-6, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
        scores = tl.where(scores >= tl.load(threshold + row), scores - temperature * tl.log(exponential), float("-inf"))
    best, index = tl.max(tl.where(finite > 0, scores, 0.0), axis=0, return_indices=True)
    offset = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + offset, best)
    tl.store(best_ids + offset, tl.where(finite > 0, tl.program_id(1) * TILE + index, -1))


@triton.jit
def _reduce_tiles(
    scores: tl.tensor, ids: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, TILES: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Pick each row's token from its tiles' winners."""
    first, tiles = tl.program_id(0) * TILES, tl.arange(0, PADDED)
    winner = tl.argmax(tl.load(scores + first + tiles, tiles < TILES, other=float("-inf")), axis=0)
    invalid = tl.min(tl.load(ids + first + tiles, tiles < TILES, other=0)) < 0
    # An invalid token must still be one that the next step can look up.
    token = tl.minimum(tl.load(ids + first + tl.minimum(winner, TILES - 1)), VOCAB - 1)
    tl.store(out + tl.program_id(0), tl.maximum(token, 0))
    tl.store(out + tl.num_programs(0) + tl.program_id(0), invalid.to(tl.int32))
