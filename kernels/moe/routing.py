"""Which experts each token goes to, worked out on the device, and the sum of what they answer.

A token's choice and its sum depend on its own row alone. Of equal scores, the first expert wins.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options


class Routes(NamedTuple):
    """A visit is one token's to one expert. Its index is token * top_k + the place among the token's choices.

    Visits that are too few to share experts are not listed, and each gets a tile of its own.
    """

    ids: torch.Tensor  # [tokens, top_k]
    experts: int
    assignments: torch.Tensor | None = None  # [experts, tokens]: each expert's assignments, then anything.
    counts: torch.Tensor | None = None  # [experts]


class Groups(NamedTuple):
    """Experts lie in groups, and a token goes only to those whose two best scores add up to the most."""

    total: int
    chosen: int
    top_k: int
    normalize: bool
    gain: float


def choose_in_groups(logits: torch.Tensor, bias: torch.Tensor, groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and weights from sigmoids. The bias counts for the choice, and not for the weights."""
    return (choose_in_groups_triton if logits.is_cuda else choose_in_groups_torch)(logits, bias, groups)


def choose_in_groups_torch(
    logits: torch.Tensor, bias: torch.Tensor, groups: Groups
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = 1 / (1 + logits.neg().exp())
    by_group = (scores + bias).unflatten(1, (groups.total, -1))
    ranked = by_group.topk(2).values.sum(dim=2).argsort(dim=1, descending=True, stable=True)
    by_group[torch.arange(len(logits))[:, None], ranked[:, groups.chosen :]] = -torch.inf
    ids = by_group.flatten(1).argsort(dim=1, descending=True, stable=True)[:, : groups.top_k]
    weights = scores.gather(1, ids)
    return ids.int(), weights / (weights.sum(dim=1, keepdim=True) + 1e-20 if groups.normalize else 1) * groups.gain


def choose_in_groups_triton(
    logits: torch.Tensor, bias: torch.Tensor, groups: Groups
) -> tuple[torch.Tensor, torch.Tensor]:
    ids, weights = _new_choice(logits, groups.top_k)
    tiles = map(triton.next_power_of_2, (groups.total, logits.shape[1] // groups.total, groups.top_k))
    _choose_in_groups[(len(logits),)](
        logits, bias, ids, weights, logits.shape[1], groups, *tiles, num_warps=1, **launch_options(logits.device)
    )
    return ids, weights


def _new_choice(logits: torch.Tensor, top_k: int) -> list[torch.Tensor]:
    return [logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)]


def choose_experts(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and weights, [tokens, top_k]. Weights are a softmax over the chosen if `normalize`, or else over all."""
    return (choose_experts_triton if logits.is_cuda else choose_experts_torch)(logits, top_k, normalize)


def choose_experts_torch(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    best, ids = (part[:, :top_k] for part in logits.float().sort(dim=1, descending=True, stable=True))
    weights = best.softmax(dim=1) if normalize else logits.float().softmax(dim=1).gather(1, ids)
    return ids.int(), weights


def choose_experts_triton(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    ids, weights = _new_choice(logits, top_k)
    _choose[(tokens,)](
        logits, ids, weights, experts, top_k, normalize, triton.next_power_of_2(experts), triton.next_power_of_2(top_k),
        num_warps=1, **launch_options(logits.device),
    )  # fmt: skip
    return ids, weights


def dispatch_tokens(ids: torch.Tensor, experts: int, always: bool = False) -> Routes:
    tokens, top_k = ids.shape
    if not always and (tokens == 1 or 8 * tokens * top_k <= experts):
        return Routes(ids, experts)
    routes = Routes(ids, experts, ids.new_empty(experts, tokens), ids.new_empty(experts))
    _dispatch_tokens[(experts,)](
        ids, routes.assignments, routes.counts, tokens, top_k, 512, **launch_options(ids.device)
    )
    return routes


def combine(answers: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """From a row for each visit to one for each token, added up in the order of its choices."""
    return (combine_triton if answers.is_cuda else combine_torch)(answers, weights)


def combine_torch(answers: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    first, *others = (answers.unflatten(0, weights.shape) * weights[:, :, None]).unbind(1)
    return sum(others, first).to(answers.dtype)


def combine_triton(answers: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), width = weights.shape, answers.shape[1]
    out = answers.new_empty(tokens, width)
    _combine[tokens, triton.cdiv(width, 1024)](answers, weights, out, width, top_k, 1024, **launch_options(out.device))
    return out


@triton.jit
def ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of these float32 values. NaN has a place too, and both zeros have the same."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _take_best(
    scores: tl.tensor, ids: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[TILE], with the ids of the best in order. They are valid and distinct even beside NaN."""
    keys, ids = tl.where(allowed, ordered_bits(scores), -(2**31)), tl.where(allowed, ids, 2**31 - 1)
    chosen = tl.zeros((TILE,), tl.int32)
    for index in range(COUNT):
        best = tl.min(tl.where(keys == tl.max(keys), ids, 2**31 - 1))
        keys = tl.where(ids == best, -(2**31), keys)
        chosen = tl.where(tl.arange(0, TILE) == index, best, chosen)
    return chosen


@triton.jit
def _choose_in_groups(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_MEMBERS: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, group, member = tl.program_id(0), tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_MEMBERS)[None, :]
    expert, place = group[:, None] * (EXPERTS // GROUPS.total) + member, tl.arange(0, TILE_K)
    real = (group < GROUPS.total)[:, None] & (member < EXPERTS // GROUPS.total)
    await_inputs(OVERLAP)
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + expert, real, other=0.0))
    scores += tl.load(bias + expert, real, other=float("-inf"))
    others = tl.where(member == tl.argmax(scores, axis=1)[:, None], float("-inf"), scores)
    best = _take_best(tl.max(scores, 1) + tl.max(others, 1), group, group < GROUPS.total, GROUPS.chosen, TILE_GROUPS)
    allowed = tl.max(((group[:, None] == best[None, :]) & (group < GROUPS.chosen)[None, :]).to(tl.int32), axis=1) > 0
    chosen = _take_best(scores, expert, real & allowed[:, None], GROUPS.top_k, TILE_K)
    shares = tl.sigmoid(tl.load(logits + token * EXPERTS + chosen, place < GROUPS.top_k, other=float("-inf")))
    if GROUPS.normalize:
        shares /= tl.sum(shares) + 1e-20
    tl.store(ids + token * GROUPS.top_k + place, chosen, place < GROUPS.top_k)
    tl.store(weights + token * GROUPS.top_k + place, shares * GROUPS.gain, place < GROUPS.top_k)


@triton.jit
def _choose(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert, place, token = tl.arange(0, TILE), tl.arange(0, TILE_K), tl.program_id(0)
    await_inputs(OVERLAP)
    row = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, other=float("-inf")).to(tl.float32)
    chosen = _take_best(row, expert, expert < EXPERTS, TOP_K, TILE_K)
    scores = tl.load(logits + token * EXPERTS + chosen, place < TOP_K, other=float("-inf")).to(tl.float32)
    peak = tl.max(scores)
    shares = tl.exp(scores - peak)
    total = tl.sum(shares) if NORMALIZE else tl.sum(tl.exp(row - peak))
    tl.store(ids + token * TOP_K + place, chosen, place < TOP_K)
    tl.store(weights + token * TOP_K + place, shares / total, place < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def _dispatch_tokens(
    ids: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    await_inputs(OVERLAP)
    for start in range(0, tokens * TOP_K, TILE):
        visit = start + tl.arange(0, TILE)
        mine = (tl.load(ids + visit, visit < tokens * TOP_K, other=-1) == expert).to(tl.int32)
        tl.store(assignments + expert * tokens + count + tl.cumsum(mine) - 1, visit, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    answers: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(OVERLAP)
    total = tl.zeros((TILE,), tl.float32)
    for place in tl.static_range(TOP_K):
        visit = token * TOP_K + place
        answer = tl.load(answers + visit * WIDTH + column, column < WIDTH).to(tl.float32)
        total = tl.fma(answer, tl.load(weights + visit), total)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
