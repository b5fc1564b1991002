"""Sparse attention's choice of the positions that each token attends to.

A score depends on one token and one key. Of equal scores the earliest wins, and positions are listed in order.
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import TokenPlaces
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.moe.routing import ordered_bits

# So many tokens' scores are held at once.
SCORED_TOKENS = 256
_PROGRAMS = 2048


def select(
    queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, places: TokenPlaces, top_k: int
) -> torch.Tensor:
    """[tokens, top_k], from queries [tokens, heads, width] and a weight for each. An early token's list is shorter."""
    return (select_triton if queries.is_cuda else select_torch)(queries, weights, keys, places, top_k)


def select_torch(
    queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, places: TokenPlaces, top_k: int
) -> torch.Tensor:
    selection = torch.arange(top_k, dtype=torch.int32).repeat(len(queries), 1)
    for token, (row, position) in enumerate(zip(places.rows.tolist(), places.positions.tolist(), strict=True)):
        if position >= top_k:
            own = keys[places.block_table[row, : position // places.page_size + 1]].flatten(0, 1)[: position + 1]
            scores = (own.float() @ queries[token].float().clone().T).relu_().mul_(weights[token]).sum(dim=1)
            selection[token] = scores.argsort(descending=True, stable=True)[:top_k].sort().values
    return selection


def select_triton(
    queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, places: TokenPlaces, top_k: int
) -> torch.Tensor:
    (tokens, heads, width), table, options = queries.shape, places.block_table, launch_options(queries.device)
    selection, longest = table.new_empty(tokens, top_k), table.shape[1] * places.page_size
    scores = table.new_empty(min(tokens, SCORED_TOKENS), longest)
    for first in range(0, tokens, SCORED_TOKENS):
        count = min(tokens - first, SCORED_TOKENS)
        # A graph fixes the grid before the lengths are known, so programs loop over a token's blocks.
        _score[count, min(table.shape[1], _PROGRAMS // count)](
            queries, weights, keys, table, places.rows, places.positions, scores, first, table.stride(0),
            keys.stride(0), places.page_size, longest, heads, width, top_k,
            max(16, triton.next_power_of_2(heads)), max(16, triton.next_power_of_2(width)), **options,
        )  # fmt: skip
        _select[(count,)](scores, places.positions, selection, first, longest, top_k, 8192, num_warps=16, **options)
    return selection


@triton.jit(do_not_specialize=["first"])
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    first: int,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    LONGEST: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = (first + tl.program_id(0)).to(tl.int64)
    head, lane, slot = tl.arange(0, TILE_HEADS)[None, :], tl.arange(0, TILE_WIDTH), tl.arange(0, PAGE)
    await_inputs(OVERLAP)
    position, blocks = tl.load(positions + token), block_table + tl.load(rows + token) * TABLE_STRIDE
    if position >= TOP_K:
        inside = (head < HEADS) & (lane < WIDTH)[:, None]
        own = tl.load(queries + (token * HEADS + head) * WIDTH + lane[:, None], inside, other=0.0)
        weight = tl.load(weights + token * HEADS + head, head < HEADS, other=0.0).to(tl.float32)
        for index in range(tl.program_id(1), position // PAGE + 1, tl.num_programs(1)):
            page = keys + tl.load(blocks + index).to(tl.int64) * BLOCK_STRIDE
            tile = tl.load(page + slot[:, None] * WIDTH + lane[None, :], (lane < WIDTH)[None, :], other=0.0)
            total = tl.sum(tl.maximum(tl.dot(tile, own, input_precision="ieee"), 0.0) * weight, axis=1)
            tl.store(scores + tl.program_id(0).to(tl.int64) * LONGEST + index * PAGE + slot, ordered_bits(total))


@triton.jit
def _load_scores(own: tl.tensor, start: int, length: int, TILE: tl.constexpr) -> tl.tensor:
    at = start + tl.arange(0, TILE)
    # With a mask that is the same for 16 neighbours, a thread loads several at once.
    return tl.where(at < length, tl.load(own + at, at < tl.cdiv(length, 16) * 16), -(2**31))


@triton.jit(do_not_specialize=["first"])
def _select(
    scores: tl.tensor,
    positions: tl.tensor,
    selection: tl.tensor,
    first: int,
    LONGEST: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finds the least chosen score by bisection, then lists those above it and the first that equal it."""
    token, own = (first + tl.program_id(0)).to(tl.int64), scores + tl.program_id(0).to(tl.int64) * LONGEST
    listed = selection + token * TOP_K
    await_inputs(OVERLAP)
    length = tl.load(positions + token) + 1
    if length <= TOP_K:
        for start in range(0, TOP_K, TILE):
            tl.store(
                listed + start + tl.arange(0, TILE), start + tl.arange(0, TILE), start + tl.arange(0, TILE) < TOP_K
            )
    else:
        # `reached` scores, TOP_K or more, reach `least`. `above` scores, fewer than TOP_K, reach `least + 2 * step`.
        least, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
        reached, above = length, tl.zeros((), tl.int32)
        while (step > 0) & (reached > TOP_K):
            reach = tl.zeros((TILE,), tl.int32)
            for start in range(0, length, TILE):
                reach += (_load_scores(own, start, length, TILE) >= (least + step).to(tl.int32)).to(tl.int32)
            count = tl.sum(reach)
            if count >= TOP_K:
                least, reached = least + step, count
            else:
                above = count
            step >>= 1
        filled, wanted = tl.zeros((), tl.int32), tl.where(reached > TOP_K, TOP_K - above, TOP_K)
        for start in range(0, length, TILE):
            score = _load_scores(own, start, length, TILE)
            at = start + tl.arange(0, TILE)
            # One scan counts both the higher scores, in the low half of a word, and the tied ones.
            marks = tl.where(
                score > least.to(tl.int32), 1, tl.where((score == least.to(tl.int32)) & (at < length), 2**16, 0)
            )
            so_far, total = tl.cumsum(marks), tl.sum(marks)
            place = filled + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, wanted) - 1
            tl.store(listed + place, at, (marks == 1) | ((marks > 1) & (so_far >> 16 <= wanted)))
            taken = tl.minimum(total >> 16, wanted)
            filled, wanted = filled + (total & 0xFFFF) + taken, wanted - taken
