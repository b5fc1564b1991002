"""The indexer of DeepSeek sparse attention (DSA): it selects the top-k positions that each token attends to.

It is batch-invariant: a score depends on one token and one key, ties go to the earliest position, and positions are
listed in order.
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import TokenPlaces
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.moe.routing import ordered_bits

# The most query tokens whose scores are held at once.
SCORED_TOKENS = 256
_PROGRAMS = 2048


def select(
    queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, places: TokenPlaces, top_k: int
) -> torch.Tensor:
    """Return each token's top-k positions, [tokens, top_k]. An early token's list is shorter.

    `queries` is [tokens, heads, head dim], and `weights` has a weight for each token and head.
    """
    return (select_triton if queries.is_cuda else select_torch)(queries, weights, keys, places, top_k)


def select_torch(
    queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, places: TokenPlaces, top_k: int
) -> torch.Tensor:
    selection = torch.arange(top_k, dtype=torch.int32).repeat(len(queries), 1)
    for token, (row, position) in enumerate(zip(places.rows.tolist(), places.positions.tolist(), strict=True)):
        if position >= top_k:
            context_keys = keys[places.block_table[row, : position // places.page_size + 1]].flatten(0, 1)[
                : position + 1
            ]
            scores = (context_keys.float() @ queries[token].float().clone().T).relu_().mul_(weights[token]).sum(dim=1)
            selection[token] = scores.argsort(descending=True, stable=True)[:top_k].sort().values
    return selection


def select_triton(
    queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, places: TokenPlaces, top_k: int
) -> torch.Tensor:
    (tokens, heads, head_dim), table, options = queries.shape, places.block_table, launch_options(queries.device)
    selection, max_length = table.new_empty(tokens, top_k), table.shape[1] * places.page_size
    scores = table.new_empty(min(tokens, SCORED_TOKENS), max_length)
    for first in range(0, tokens, SCORED_TOKENS):
        count = min(tokens - first, SCORED_TOKENS)
        # A CUDA graph fixes the grid before the lengths are known, so programs loop over a token's blocks.
        _score[count, min(table.shape[1], _PROGRAMS // count)](
            queries, weights, keys, table, places.rows, places.positions, scores, first, table.stride(0),
            keys.stride(0), places.page_size, max_length, heads, head_dim, top_k,
            max(16, triton.next_power_of_2(heads)), max(16, triton.next_power_of_2(head_dim)), **options,
        )  # fmt: skip
        _select[(count,)](scores, places.positions, selection, first, max_length, top_k, 8192, num_warps=16, **options)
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
    MAX_LENGTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Score a token against its cached keys: the weighted sum over heads of ReLU(q · k), stored as `ordered_bits`."""
    token = (first + tl.program_id(0)).to(tl.int64)
    head, lane, slot = tl.arange(0, TILE_HEADS)[None, :], tl.arange(0, PADDED_DIM), tl.arange(0, PAGE)
    await_inputs(OVERLAP)
    position, blocks = tl.load(positions + token), block_table + tl.load(rows + token) * TABLE_STRIDE
    if position >= TOP_K:
        mask = (head < HEADS) & (lane < HEAD_DIM)[:, None]
        query = tl.load(queries + (token * HEADS + head) * HEAD_DIM + lane[:, None], mask, other=0.0)
        weight = tl.load(weights + token * HEADS + head, head < HEADS, other=0.0).to(tl.float32)
        for index in range(tl.program_id(1), position // PAGE + 1, tl.num_programs(1)):
            page = keys + tl.load(blocks + index).to(tl.int64) * BLOCK_STRIDE
            key_tile = tl.load(page + slot[:, None] * HEAD_DIM + lane[None, :], (lane < HEAD_DIM)[None, :], other=0.0)
            # A NaN ranks first, so that a token which is not finite is selected and shows in the logits.
            by_head = tl.maximum(tl.dot(key_tile, query, input_precision="ieee"), 0.0, tl.PropagateNan.ALL)
            key_scores = tl.sum(by_head * weight, axis=1)
            tl.store(
                scores + tl.program_id(0).to(tl.int64) * MAX_LENGTH + index * PAGE + slot, ordered_bits(key_scores)
            )


@triton.jit
def _load_scores(token_scores: tl.tensor, start: int, length: int, TILE: tl.constexpr) -> tl.tensor:
    offsets = start + tl.arange(0, TILE)
    # With a mask that is the same for 16 neighbours, a thread loads several at once.
    return tl.where(offsets < length, tl.load(token_scores + offsets, offsets < tl.cdiv(length, 16) * 16), -(2**31))


@triton.jit(do_not_specialize=["first"])
def _select(
    scores: tl.tensor,
    positions: tl.tensor,
    selection: tl.tensor,
    first: int,
    MAX_LENGTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Find the k-th highest score by bisection, then list the positions above it and the earliest that tie with it."""
    token, token_scores = (first + tl.program_id(0)).to(tl.int64), scores + tl.program_id(0).to(tl.int64) * MAX_LENGTH
    selected = selection + token * TOP_K
    await_inputs(OVERLAP)
    length = tl.load(positions + token) + 1
    if length <= TOP_K:
        for start in range(0, TOP_K, TILE):
            tl.store(
                selected + start + tl.arange(0, TILE), start + tl.arange(0, TILE), start + tl.arange(0, TILE) < TOP_K
            )
    else:
        # `reached` scores, TOP_K or more, reach `threshold`.
        # `above` scores, fewer than TOP_K, reach `threshold + 2 * step`.
        threshold, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
        reached, above = length, tl.zeros((), tl.int32)
        while (step > 0) & (reached > TOP_K):
            hits = tl.zeros((TILE,), tl.int32)
            for start in range(0, length, TILE):
                hits += (_load_scores(token_scores, start, length, TILE) >= (threshold + step).to(tl.int32)).to(
                    tl.int32
                )
            count = tl.sum(hits)
            if count >= TOP_K:
                threshold, reached = threshold + step, count
            else:
                above = count
            step >>= 1
        filled, ties_left = tl.zeros((), tl.int32), tl.where(reached > TOP_K, TOP_K - above, TOP_K)
        for start in range(0, length, TILE):
            score = _load_scores(token_scores, start, length, TILE)
            offsets = start + tl.arange(0, TILE)
            # One scan counts both the higher scores, in the low half of a word, and the tied ones.
            marks = tl.where(
                score > threshold.to(tl.int32),
                1,
                tl.where((score == threshold.to(tl.int32)) & (offsets < length), 2**16, 0),
            )
            prefix_sum, total = tl.cumsum(marks), tl.sum(marks)
            out_index = filled + (prefix_sum & 0xFFFF) + tl.minimum(prefix_sum >> 16, ties_left) - 1
            tl.store(selected + out_index, offsets, (marks == 1) | ((marks > 1) & (prefix_sum >> 16 <= ties_left)))
            taken = tl.minimum(total >> 16, ties_left)
            filled, ties_left = filled + (total & 0xFFFF) + taken, ties_left - taken
