"""The gated delta rule (Gated DeltaNet): linear attention whose state is corrected towards each token's value.

    S = exp(g) S;    S += k (beta (v - S'k))';    out = S'q

A token has one g for each head. In Kimi delta attention (KDA) it has one for each row of S.

The kernels take a chunk of tokens at a time by matrix products. Chunks are aligned to positions, and a slot has the
state at its last chunk's start, with that chunk's inputs so far. So a token is computed in the same row of the same
products in prefill and decode, and has the same bits. The torch form takes a token at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale_torch
from ekiden.kernels.ssm import delta_hopper
from ekiden.kernels.ssm.delta_chunks import (
    CHUNK,
    NORM_EPS,
    DeltaShape,
    chunk_dot,
    first_chunk,
    head_state,
    keep_inputs,
    locate,
    solve_chunks,
)
from ekiden.kernels.ssm.runs import load_run

_TILE_VALUES = 64
_ADVANCE_REGISTERS = 168  # So that three programs share an SM, as a stream's is mostly waiting for its state.


class DeltaPages(NamedTuple):
    """One layer's states: views into the pool, with each TP slice's apart."""

    conv_states: torch.Tensor  # [slots, slices, taps - 1, channels]
    states: torch.Tensor  # [slots, slices, value heads, key dim, value dim]
    inputs: torch.Tensor  # [slots, slices, CHUNK_TOKENS, a token's keys, values, b and a]


class DeltaParams(NamedTuple):
    """beta = sigmoid(b), and g = -exp(A_log) softplus(a + dt_bias), or floor sigmoid(exp(A_log) (a + dt_bias))."""

    A_log: torch.Tensor  # [value heads], in float32.
    dt_bias: torch.Tensor  # [value heads], or for KDA [value heads * key dim]. A token's a is as wide.
    floor: float = 0.0  # If it is not 0, the second form holds.


def delta_rule(
    qkv: torch.Tensor,
    ba: torch.Tensor,
    params: DeltaParams,
    pages: DeltaPages,
    metadata: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """Advance the states, and return the heads' outputs. Queries and keys are normalised here.

    `metadata` is as in runs.py. A key head serves several value heads in a row.
    """
    if qkv.is_cuda:
        return delta_rule_triton(qkv, ba, params, pages, metadata, positions)
    return delta_rule_torch(qkv, ba, params, pages.states, metadata)


def delta_rule_torch(
    qkv: torch.Tensor, ba: torch.Tensor, params: DeltaParams, states: torch.Tensor, metadata: torch.Tensor
) -> torch.Tensor:
    (_, slices, _, key_dim, value_dim), heads = states.shape, len(params.A_log)
    qk, v = qkv.float().tensor_split([-heads * value_dim], dim=1)
    qk = qk.reshape(len(qkv), 2, slices, -1, 1, key_dim)
    q, k = (qk * norm_scale_torch((qk * qk).sum(dim=-1, keepdim=True).add_(NORM_EPS)))[..., None].unbind(1)
    by_head = *q.shape[:3], -1, 1
    b, a = ba.float().tensor_split([heads], dim=1)
    biased, rate = (a + params.dt_bias).unflatten(1, (heads, -1)), -params.A_log.exp()[:, None]
    if params.floor:
        g = (biased * rate).exp_().add_(1).reciprocal_().mul_(params.floor)
    else:
        g = (biased.relu() + biased.abs().neg_().exp_().log1p_()) * rate
    decay = g.exp_().unflatten(1, by_head[1:4])[..., None]
    beta, v = b.neg().exp_().add_(1).reciprocal_().view(*by_head, 1), v.reshape(*by_head, value_dim)
    out = torch.zeros_like(v)
    for first, count, live_slot, snapshot, snapshot_after, kept in metadata.tolist():
        state = states[live_slot].unflatten(1, by_head[2:4])
        for token in range(first, first + count):
            if token == first + kept:
                state = state.clone()
            recalled = (state.mul_(decay[token]) * k[token]).sum(dim=-2, keepdim=True)
            state.add_(k[token] * ((v[token] - recalled) * beta[token]))
            out[token] = (state * q[token]).sum(dim=-2, keepdim=True)
            if token + 1 == first + snapshot_after:
                states[snapshot] = states[live_slot]
    return out.flatten(1).mul_(key_dim**-0.5).to(qkv.dtype)


def delta_rule_triton(
    qkv: torch.Tensor,
    ba: torch.Tensor,
    params: DeltaParams,
    pages: DeltaPages,
    metadata: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """Solve all chunks side by side, as far as they do not depend on the state. Then take the state through them."""
    (_, slices, _, key_dim, value_dim), heads = pages.states.shape, len(params.A_log)
    padded_key, padded_value = (max(16, triton.next_power_of_2(width)) for width in (key_dim, value_dim))
    keys = (qkv.shape[1] - heads * value_dim) // 2
    shape = DeltaShape(
        pages.states.stride(0), pages.states.stride(1), slices, heads, ba.shape[1], keys, key_dim, value_dim,
        padded_key, padded_value, "ieee" if qkv.itemsize == 4 else "tf32",
    )  # fmt: skip
    solved = solve_chunks(qkv, ba, params, pages.inputs, metadata, positions, shape)
    out, tile = qkv.new_empty(len(qkv), heads * value_dim), min(_TILE_VALUES, shape.padded_value)
    if delta_hopper.suits(shape, out):
        delta_hopper.advance(solved, pages.states, metadata, positions, out, shape)
    else:
        _advance[triton.cdiv(value_dim, tile), heads, len(metadata)](
            solved, pages.states, metadata, positions, out, shape, tile, num_warps=tile // 16,
            maxnreg=_ADVANCE_REGISTERS if qkv.dtype is torch.bfloat16 else None, **launch_options(out.device),
        )  # fmt: skip
    keep_inputs(qkv, ba, pages.inputs, metadata, positions, shape)
    return out


@triton.jit
def _advance(
    solved: tl.tuple,
    states: tl.tensor,
    metadata: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes some values of one head through one run.

    All is transposed, so that each warp has whole rows of the state, which then stay in its registers.
    """
    head, run, row = tl.program_id(1), tl.program_id(2), tl.arange(0, CHUNK)[:, None]
    value = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    first, count, live_slot, _, snapshot_after, kept = load_run(metadata, run)
    old_tokens = tl.load(positions + first) % CHUNK
    await_inputs(OVERLAP)
    if count == 0:
        return
    state = tl.load(*_state_at(states, live_slot, SHAPE, TILE), other=0.0)
    for index in tl.range(tl.cdiv(old_tokens + count, CHUNK), num_stages=2):
        chunk = first_chunk(first, run) + index
        start = index * CHUNK - old_tokens
        queries, recalls, writes, targets, reads, fading = locate(solved, chunk, head, value, SHAPE)
        is_real, end = start + row < count, start + CHUNK
        is_new, is_whole = is_real & (start + row >= 0), row < tl.where(end <= count, CHUNK, 0)
        recalled = chunk_dot(state, tl.load(recalls, is_real, other=0.0).T, SHAPE)
        result = chunk_dot(state, tl.load(queries, is_new, other=0.0).T, SHAPE)
        updates = tl.load(targets, is_real, other=0.0).T - recalled
        result = chunk_dot(updates, tl.load(reads).T, SHAPE, result)
        state = chunk_dot(updates, tl.load(writes, is_whole, other=0.0), SHAPE, state * tl.load(fading))
        own = out + ((first + start) * SHAPE.heads + head) * SHAPE.value_dim
        offsets = row * (SHAPE.heads * SHAPE.value_dim) + value
        tl.store(own + offsets, result.to(out.dtype.element_ty).T, is_new & (value < SHAPE.value_dim))
        # The slots are looked up again, or their pointers would hold registers throughout the loop.
        if end == snapshot_after:
            pointers, mask = _state_at(states, load_run(metadata, run)[3], SHAPE, TILE)
            tl.store(pointers, state, mask)
        if (end <= kept) & (end + CHUNK > kept):
            pointers, mask = _state_at(states, load_run(metadata, run)[2], SHAPE, TILE)
            tl.store(pointers, state, mask)


@triton.jit
def _state_at(states: tl.tensor, slot: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return the pointers to this program's part of a slot's state, [values, keys], and their mask."""
    first_value = tl.program_id(0) * TILE
    value, key = tl.arange(0, TILE)[:, None], tl.arange(0, SHAPE.padded_key)[None, :]
    mask = key < SHAPE.key_dim
    if SHAPE.value_dim % TILE:
        mask &= first_value + value < SHAPE.value_dim
    return head_state(states, slot, SHAPE) + first_value + (key * SHAPE.value_dim + value), mask
