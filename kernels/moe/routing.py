"""MoE routing on the device: top-k gating, dispatch of tokens to experts, and the combine of their outputs.

It is batch-invariant: a token's experts and its sum depend on its own row alone, and ties go to the first expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.activation import sigmoid_gate_torch
from ekiden.kernels.launch import await_inputs, launch_options


class Routes(NamedTuple):
    """Which rows each expert computes in the grouped GEMM.

    An assignment is one token's to one expert, and its index is token * top_k + its rank among the token's choices.
    Assignments that are too few to share experts are not listed, and each gets a tile of its own.
    """

    ids: torch.Tensor  # [tokens, top_k]
    experts: int
    assignments: torch.Tensor | None = None  # [experts, tokens]: each expert's assignments, then anything.
    counts: torch.Tensor | None = None  # [experts]


class Owners(NamedTuple):
    """Under expert parallelism, which of a rank's slices has the expert of each assignment."""

    ids: torch.Tensor  # [tokens, top_k], counted from the rank's first expert.
    experts: int  # Of a slice.
    slices: int


class Shared(NamedTuple):
    """What the experts that take every token add to its sum."""

    outputs: torch.Tensor  # [slices, tokens, width]
    gates: torch.Tensor | None = None  # [tokens], whose sigmoids weigh the outputs. It may be a matrix's column.


class GroupedTopK(NamedTuple):
    """DeepSeek's group-limited routing: a token goes only to the groups whose two best scores add up to the most."""

    num_groups: int
    top_groups: int
    top_k: int
    normalize: bool
    scaling_factor: float


def choose_in_groups(
    logits: torch.Tensor, bias: torch.Tensor, groups: GroupedTopK
) -> tuple[torch.Tensor, torch.Tensor]:
    """Route by grouped top-k over sigmoids, and return expert ids and weights. The bias affects only the ids."""
    return (choose_in_groups_triton if logits.is_cuda else choose_in_groups_torch)(logits, bias, groups)


def choose_in_groups_torch(
    logits: torch.Tensor, bias: torch.Tensor, groups: GroupedTopK
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = 1 / (1 + logits.neg().exp())
    by_group = (scores + bias).unflatten(1, (groups.num_groups, -1))
    ranked = by_group.topk(2).values.sum(dim=2).argsort(dim=1, descending=True, stable=True)
    by_group[torch.arange(len(logits))[:, None], ranked[:, groups.top_groups :]] = -torch.inf
    ids = by_group.flatten(1).argsort(dim=1, descending=True, stable=True)[:, : groups.top_k]
    weights = scores.gather(1, ids)
    return ids.int(), weights / (
        weights.sum(dim=1, keepdim=True) + 1e-20 if groups.normalize else 1
    ) * groups.scaling_factor


def choose_in_groups_triton(
    logits: torch.Tensor, bias: torch.Tensor, groups: GroupedTopK
) -> tuple[torch.Tensor, torch.Tensor]:
    ids, weights = _empty_top_k(logits, groups.top_k)
    tiles = map(triton.next_power_of_2, (groups.num_groups, logits.shape[1] // groups.num_groups, groups.top_k))
    _choose_in_groups[(len(logits),)](
        logits, bias, ids, weights, logits.shape[1], groups, *tiles, num_warps=1, **launch_options(logits.device)
    )
    return ids, weights


def _empty_top_k(logits: torch.Tensor, top_k: int) -> list[torch.Tensor]:
    return [logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)]


def choose_experts(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Route by top-k, and return expert ids and weights, [tokens, top_k].

    The weights are a softmax over the chosen experts if `normalize`, or else over all. `logits` may be some columns of
    a wider matrix.
    """
    return (choose_experts_triton if logits.is_cuda else choose_experts_torch)(logits, top_k, normalize)


def choose_experts_torch(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    best, ids = (part[:, :top_k] for part in logits.float().sort(dim=1, descending=True, stable=True))
    weights = best.softmax(dim=1) if normalize else logits.float().softmax(dim=1).gather(1, ids)
    return ids.int(), weights


def choose_experts_triton(logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    ids, weights = _empty_top_k(logits, top_k)
    tiles = map(triton.next_power_of_2, (experts, top_k))
    _choose[(tokens,)](
        logits, ids, weights, logits.stride(0), experts, top_k, normalize, *tiles, num_warps=1,
        **launch_options(logits.device),
    )  # fmt: skip
    return ids, weights


def dispatch_tokens(ids: torch.Tensor, experts: int, always: bool = False) -> Routes:
    """List each expert's assignments. Unless `always`, skip that for tokens too few to share experts."""
    tokens, top_k = ids.shape
    if not always and (tokens == 1 or 8 * tokens * top_k <= experts):
        return Routes(ids, experts)
    routes = Routes(ids, experts, ids.new_empty(experts, tokens), ids.new_empty(experts))
    tile, warps = (512, 4) if tokens * top_k <= 1024 else (4096, 8)
    _dispatch_tokens[(experts,)](
        ids, routes.assignments, routes.counts, tokens, top_k, tile, num_warps=warps, **launch_options(ids.device)
    )
    return routes


def combine(
    expert_outputs: torch.Tensor, weights: torch.Tensor, owners: Owners | None = None, shared: Shared | None = None
) -> torch.Tensor:
    """Reduce [slices, assignments, width] to a weighted sum for each token, added in the order of its choices.

    With `owners` an assignment has one row, which counts only in the sum of the slice that has its expert.
    """
    return (combine_triton if expert_outputs.is_cuda else combine_torch)(expert_outputs, weights, owners, shared)


def combine_torch(
    expert_outputs: torch.Tensor, weights: torch.Tensor, owners: Owners | None = None, shared: Shared | None = None
) -> torch.Tensor:
    weighted = expert_outputs.unflatten(1, weights.shape) * weights[:, :, None]
    if owners:
        is_own = owners.ids // owners.experts == torch.arange(owners.slices, device=weights.device)[:, None, None]
        weighted = torch.where(is_own[..., None], weighted, 0)
    first, *others = weighted.unbind(2)
    if shared:
        outputs, gates = shared
        others.append(outputs if gates is None else sigmoid_gate_torch(outputs.float(), gates[:, None]))
    return sum(others, first).to(expert_outputs.dtype)


def combine_triton(
    expert_outputs: torch.Tensor, weights: torch.Tensor, owners: Owners | None = None, shared: Shared | None = None
) -> torch.Tensor:
    (tokens, top_k), width = weights.shape, expert_outputs.shape[2]
    ids, experts, slices = owners or (None, 0, len(expert_outputs))
    out = expert_outputs.new_empty(slices, tokens, width)
    shared_outputs, gates = shared or (None, None)
    _combine[tokens, triton.cdiv(width, 1024), slices](
        expert_outputs, weights, ids, shared_outputs, gates, out, 0 if gates is None else gates.stride(0), experts,
        width, top_k, 1024, **launch_options(out.device),
    )  # fmt: skip
    return out


@triton.jit
def ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Map float32 values to integers in the same order. NaN has a place too, and both zeros have the same."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _top_k(scores: tl.tensor, ids: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return the ids of the `COUNT` best scores in order, as [TILE]. They are valid and distinct even beside NaN."""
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
    expert, choice = group[:, None] * (EXPERTS // GROUPS.num_groups) + member, tl.arange(0, TILE_K)
    mask = (group < GROUPS.num_groups)[:, None] & (member < EXPERTS // GROUPS.num_groups)
    await_inputs(OVERLAP)
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + expert, mask, other=0.0))
    scores += tl.load(bias + expert, mask, other=float("-inf"))
    others = tl.where(member == tl.argmax(scores, axis=1)[:, None], float("-inf"), scores)
    best = _top_k(
        tl.max(scores, 1) + tl.max(others, 1), group, group < GROUPS.num_groups, GROUPS.top_groups, TILE_GROUPS
    )
    allowed = (
        tl.max(((group[:, None] == best[None, :]) & (group < GROUPS.top_groups)[None, :]).to(tl.int32), axis=1) > 0
    )
    chosen = _top_k(scores, expert, mask & allowed[:, None], GROUPS.top_k, TILE_K)
    gates = tl.sigmoid(tl.load(logits + token * EXPERTS + chosen, choice < GROUPS.top_k, other=float("-inf")))
    if GROUPS.normalize:
        gates /= tl.sum(gates) + 1e-20
    tl.store(ids + token * GROUPS.top_k + choice, chosen, choice < GROUPS.top_k)
    tl.store(weights + token * GROUPS.top_k + choice, gates * GROUPS.scaling_factor, choice < GROUPS.top_k)


@triton.jit
def _choose(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert, choice, token = tl.arange(0, TILE), tl.arange(0, TILE_K), tl.program_id(0)
    await_inputs(OVERLAP)
    row = tl.load(logits + token * STRIDE + expert, expert < EXPERTS, other=float("-inf")).to(tl.float32)
    chosen = _top_k(row, expert, expert < EXPERTS, TOP_K, TILE_K)
    scores = tl.load(logits + token * STRIDE + chosen, choice < TOP_K, other=float("-inf")).to(tl.float32)
    row_max = tl.max(scores)
    gates = tl.exp(scores - row_max)
    denominator = tl.sum(gates) if NORMALIZE else tl.sum(tl.exp(row - row_max))
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, gates / denominator, choice < TOP_K)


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
        assignment = start + tl.arange(0, TILE)
        is_routed_here = (tl.load(ids + assignment, assignment < tokens * TOP_K, other=-1) == expert).to(tl.int32)
        tl.store(assignments + expert * tokens + count + tl.cumsum(is_routed_here) - 1, assignment, is_routed_here > 0)
        count += tl.sum(is_routed_here)
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    expert_outputs: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row = tl.program_id(2) * tl.num_programs(0) + token
    await_inputs(OVERLAP)
    acc = tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(TOP_K):
        assignment, source, width = token * TOP_K + choice, row * TOP_K + choice, WIDTH
        if ids is not None:
            place = tl.load(ids + assignment) - tl.program_id(2) * EXPERTS
            source, width = assignment, tl.where((place >= 0) & (place < EXPERTS), WIDTH, 0)
        expert_output = tl.load(expert_outputs + source * WIDTH + column, column < width, other=0.0).to(tl.float32)
        acc = tl.fma(expert_output, tl.load(weights + assignment), acc)
    if shared is not None:
        gate = 1.0 if gates is None else tl.sigmoid(tl.load(gates + token * GATES_STRIDE).to(tl.float32))
        acc += tl.load(shared + row * WIDTH + column, column < WIDTH).to(tl.float32) * gate
    tl.store(out + row * WIDTH + column, acc, column < WIDTH)
