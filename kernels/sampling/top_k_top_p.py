"""Top-k, top-p and min-p on a GPU: the lowest logit that each row keeps, found by bisection and without sorting.

Two passes over a row collect its best logits, the candidates, and the search runs over those. It reads the whole row
again and again only if they are too few, as for a nucleus of many thousands of tokens.
"""

import torch
import triton
import triton.language as tl

CANDIDATES = 8192


def find_thresholds(logits: torch.Tensor, settings: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
    """Return each row's threshold. `sequences` gives its row in `settings`, which are as in `Draws`."""
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.float32)
    candidates = logits.new_empty(rows, CANDIDATES, dtype=torch.float32)
    _find_threshold[(rows,)](logits, settings, sequences, candidates, out, vocab, CANDIDATES, num_warps=16)
    return out


@triton.jit
def load_logits(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def _mass_above(
    row: tl.tensor, pivot: float, max_logit: float, inv_temperature: float, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Return the unnormalised probability of the logits from `pivot` up, their minimum, and the others' maximum."""
    mass = tl.zeros((TILE,), tl.float32)
    above, below = tl.full((TILE,), float("inf"), tl.float32), tl.full((TILE,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, TILE):
        x = load_logits(row, start + tl.arange(0, TILE), VOCAB)
        counted = (x >= pivot) & (x > float("-inf"))
        mass += tl.where(counted, tl.exp((tl.where(counted, x, max_logit) - max_logit) * inv_temperature), 0.0)
        above = tl.where(counted, tl.minimum(above, x), above)
        below = tl.where(counted, below, tl.maximum(below, x))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    row: tl.tensor,
    low: float,
    max_logit: float,
    inv_temperature: float,
    target: float,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> float:
    """Find the greatest logit from which up the mass reaches `target`. Both bounds move to logits, so it ends."""
    high = max_logit
    while low < high:
        middle = 0.5 * low + 0.5 * high
        mass, above, below = _mass_above(
            row, tl.where(middle > low, middle, high), max_logit, inv_temperature, VOCAB, TILE
        )
        low, high = tl.where(mass >= target, above, low), tl.where(mass >= target, high, below)
    return low


@triton.jit
def _search(
    row: tl.tensor,
    low: float,
    max_logit: float,
    total_mass: float,
    settings: tl.tuple,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> float:
    """Apply top-k and then top-p to the logits from `low` up."""
    temperature, top_k, top_p = settings
    if top_k > 0:  # At an inverse temperature of 0, the mass is a count of tokens.
        low = _bisect(row, low, max_logit, 0.0, top_k, VOCAB, TILE)
        total_mass, _, _ = _mass_above(row, low, max_logit, 1 / temperature, VOCAB, TILE)
    if top_p < 1:
        low = _bisect(row, low, max_logit, 1 / temperature, top_p * total_mass, VOCAB, TILE)
    return low


@triton.jit
def _collect(
    row: tl.tensor,
    candidates: tl.tensor,
    floor: float,
    max_logit: float,
    inv_temperature: float,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Copy the logits from `floor` up, as far as they fit. Return their count and mass, the row's, and its minimum."""
    count = tl.zeros((), tl.int32)
    kept_mass, total_mass = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    lowest = tl.full((TILE,), float("inf"), tl.float32)
    for start in range(0, VOCAB, TILE):
        x = load_logits(row, start + tl.arange(0, TILE), VOCAB)
        allowed = x > float("-inf")
        kept = allowed & (x >= floor)
        places = count + tl.cumsum(kept.to(tl.int32), axis=0) - 1
        tl.store(candidates + places, x, kept & (places < TILE))
        count += tl.sum(kept.to(tl.int32))
        mass = tl.where(allowed, tl.exp((tl.where(allowed, x, max_logit) - max_logit) * inv_temperature), 0.0)
        kept_mass, total_mass = kept_mass + tl.where(kept, mass, 0.0), total_mass + mass
        lowest = tl.where(allowed, tl.minimum(lowest, x), lowest)
    return count, tl.sum(kept_mass), tl.sum(total_mass), tl.min(lowest)


@triton.jit
def _truncate(
    row: tl.tensor,
    candidates: tl.tensor,
    maxima: tl.tensor,
    settings: tl.tuple,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> float:
    """The threshold of top-k and top-p. `maxima` are the best logit in each lane of the row's tiles."""
    temperature, top_k, top_p = settings
    lanes, max_logit = tl.arange(0, TILE), tl.max(maxima)
    # At least k logits reach the k-th best of the maxima, and seldom many more. Top-p alone tries a quarter of them.
    tl.store(candidates + lanes, maxima)
    tl.debug_barrier()
    least_maximum = tl.min(tl.where(maxima > float("-inf"), maxima, float("inf")))
    floor = _bisect(candidates, least_maximum, max_logit, 0.0, tl.where(top_k > 0, top_k, TILE / 4), TILE, TILE)
    tl.debug_barrier()
    tl.store(candidates + lanes, float("-inf"))
    tl.debug_barrier()
    count, kept_mass, total_mass, lowest = _collect(row, candidates, floor, max_logit, 1 / temperature, VOCAB, TILE)
    tl.debug_barrier()

    has_enough = tl.where(top_k > 0, count >= top_k, kept_mass >= top_p * total_mass) | (floor <= lowest)
    if has_enough & (count <= TILE):
        threshold = _search(candidates, floor, max_logit, total_mass, settings, TILE, TILE)
    else:
        threshold = _search(row, lowest, max_logit, total_mass, settings, VOCAB, TILE)
    return threshold


@triton.jit
def _find_threshold(
    logits: tl.tensor,
    settings: tl.tensor,
    sequences: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * VOCAB, settings + tl.load(sequences + index) * 4
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    threshold = tl.full((), float("-inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        maxima = tl.full((TILE,), float("-inf"), tl.float32)
        for start in range(0, VOCAB, TILE):
            maxima = tl.maximum(maxima, load_logits(row, start + tl.arange(0, TILE), VOCAB))
        if (top_k > 0) | (top_p < 1):
            threshold = _truncate(row, candidates + index * TILE, maxima, (temperature, top_k, top_p), VOCAB, TILE)
        if min_p > 0:
            max_logit = tl.max(maxima)
            threshold = tl.minimum(max_logit, tl.maximum(threshold, max_logit + temperature * tl.log(min_p)))
    tl.store(out + index, threshold)
