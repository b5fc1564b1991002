"""The gated delta rule (Gated DeltaNet): linear attention whose state is corrected towards each token's value.

    S = exp(g) S;    S += k (beta (v - S'k))';    out = S'q

A token has one g for each head. In Kimi delta attention (KDA) it has one for each row of S.

The kernel takes `CHUNK_TOKENS` at a time by matrix products. Chunks are aligned to positions, and a slot has the state
at its last chunk's start, with that chunk's inputs so far. So a token is computed in the same row of the same products
in prefill and decode, and has the same bits. The torch form takes a token at a time, and keeps no inputs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import is_finite
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.ssm.mamba2 import column_in_row, load_run

CHUNK_TOKENS = 16  # It divides a block, so a snapshot needs no inputs.
_CHUNK = tl.constexpr(CHUNK_TOKENS)
_NORM_EPS = 1e-6
_TILE_VALUES = 64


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

    `metadata` is as in mamba2.py. A key head serves several value heads in a row.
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
    q, k = (qk * (qk * qk).sum(dim=-1, keepdim=True).add_(_NORM_EPS).rsqrt_())[..., None].unbind(1)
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
    (_, slices, _, key_dim, value_dim), (_, states, inputs), heads = pages.states.shape, pages, len(params.A_log)
    out, keys = qkv.new_empty(len(qkv), heads * value_dim), (qkv.shape[1] - heads * value_dim) // 2
    tile, options = max(16, min(_TILE_VALUES, triton.next_power_of_2(value_dim))), launch_options(out.device)
    _advance[triton.cdiv(value_dim, tile), heads, len(metadata)](
        qkv, ba, inputs, states, metadata, positions, out, *params, *states.stride()[:2], slices, heads, ba.shape[1],
        keys, key_dim, value_dim, max(16, triton.next_power_of_2(key_dim)), tile, _NORM_EPS,
        "ieee" if qkv.itemsize == 4 else "tf32", num_warps=8, num_stages=1, **options,
    )  # fmt: skip
    # By a kernel of its own, as several programs read each of the inputs that these replace.
    widths = (width // slices for width in (keys, heads * value_dim, heads, ba.shape[1] - heads))
    _keep_inputs[len(metadata), triton.cdiv(inputs.shape[3], 512), slices](
        qkv, ba, inputs, metadata, positions, *states.stride()[:2], slices, *widths, 512, **options
    )
    return out


@triton.jit
def _load_rows(new: tl.tensor, old: tl.tensor, is_new: tl.tensor, is_old: tl.tensor) -> tl.tensor:
    """Load a chunk's inputs from the step or from the slot. Rows past the run's end are zero."""
    return tl.where(is_old, tl.load(old, is_old, other=0.0), tl.load(new, is_new, other=0.0).to(tl.float32))


@triton.jit
def _running_sums(x: tl.tensor) -> tl.tensor:
    """Sum down the rows. Triton 3.6 cannot compile that for a single column."""
    return tl.cumsum(tl.sum(x, axis=1))[:, None] if x.shape[1] == 1 else tl.cumsum(x, axis=0)


@triton.jit
def _log_decay(a: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    if FLOOR != 0:
        g = FLOOR / (1.0 + tl.exp(rate * a))
    else:
        small = tl.exp(-tl.abs(a))  # Adding 1 would round most of a tiny value away.
        g = rate * (tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small)))
    return g


@triton.jit
def _decayed_products(q: tl.tensor, k: tl.tensor, g: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """Multiply each query with the keys up to its own, and each key with those before, as decayed by then.

    `g` holds running sums of log decays. If they differ by lane, exp(g_i - g_j) must be split between the factors.
    It is split at a token between the two, so that neither overflows: the middle of their least common block.
    """
    row, column = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    if g.shape[1] == 1:
        decays = tl.exp(tl.minimum(g - g.T, 0.0))
        reads = tl.where(row >= column, tl.dot(q, k.T, input_precision=PRECISION) * decays, 0.0)
        overlaps = tl.where(row > column, tl.dot(k, k.T, input_precision=PRECISION) * decays, 0.0)
    else:
        reads = tl.where(row == column, tl.sum(q * k, axis=1, keep_dims=True), 0.0)
        overlaps = tl.zeros_like(reads)
        for level in tl.static_range(4):
            middle = tl.broadcast_to(((row >> level | 1) << level) - 1, g.shape)
            factors = tl.exp(-tl.abs(g - tl.gather(g, middle, 0)))
            keys, across = k * factors, ((row >> level) ^ (column >> level) == 1) & (row > column)
            reads = tl.where(across, tl.dot(q * factors, keys.T, input_precision=PRECISION), reads)
            overlaps = tl.where(across, tl.dot(keys, keys.T, input_precision=PRECISION), overlaps)
    return reads, overlaps


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Invert I + `lower`, by joining diagonal blocks of 1, 2, 4 and so on. A power series would be unstable."""
    row, column = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        between = tl.where((row >> level) ^ (column >> level) == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse


@triton.jit
def _advance(
    qkv: tl.tensor,
    ba: tl.tensor,
    inputs: tl.tensor,
    states: tl.tensor,
    metadata: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    FLOOR: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    SLICES: tl.constexpr,
    HEADS: tl.constexpr,
    GATES: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    EPS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes some values of one head through one run."""
    values: tl.constexpr = HEADS * VALUE_DIM
    head, row = tl.program_id(1), tl.arange(0, _CHUNK)
    key_lane, value_lane = tl.arange(0, TILE_KEY), tl.program_id(0) * TILE_VALUE + tl.arange(0, TILE_VALUE)
    key = (head // (HEADS * KEY_DIM // KEYS) * KEY_DIM + key_lane)[None, :]
    value = (head * VALUE_DIM + value_lane)[None, :]
    in_key, in_value = (key_lane < KEY_DIM)[None, :], (value_lane < VALUE_DIM)[None, :]
    if GATES == 2 * HEADS:
        gate, in_gate = head + tl.arange(0, 1)[None, :], tl.arange(0, 1)[None, :] < 1
    else:
        gate, in_gate = head * KEY_DIM + key_lane[None, :], in_key
    rate, bias = -tl.exp(tl.load(A_log + head)), tl.load(dt_bias + gate, in_gate, other=0.0)
    await_inputs(OVERLAP)
    first, count, live_slot, snapshot, snapshot_after, kept = load_run(metadata, tl.program_id(2))
    if count == 0:
        return
    own_heads: tl.constexpr = HEADS // SLICES
    index = head // own_heads if SLICES > 1 else 0
    states += index * SLICE_STRIDE + (head % own_heads * KEY_DIM + key_lane[:, None]) * VALUE_DIM + value_lane[None, :]
    in_state = (key_lane < KEY_DIM)[:, None] & in_value
    state = tl.load(states + live_slot * SLOT_STRIDE, in_state, other=0.0)
    # A slot has a slice's own columns of each input. These pointers take the columns of a whole row.
    old = inputs + live_slot * SLOT_STRIDE + index * SLICE_STRIDE + row[:, None] * ((KEYS + values + GATES) // SLICES)
    old_k, old_v = old - index * (KEYS // SLICES), old + KEYS // SLICES - index * (values // SLICES)
    old_b = old + (KEYS + values) // SLICES - index * own_heads
    old_a = old + (KEYS + values + HEADS) // SLICES - index * ((GATES - HEADS) // SLICES)
    for start in range(-(tl.load(positions + first) % _CHUNK), count, _CHUNK):
        is_old, is_new, token = start + row < 0, (start + row >= 0) & (start + row < count), first + start + row
        new, new_rows, old_rows = qkv + token[:, None] * (2 * KEYS + values), is_new[:, None], is_old[:, None]
        q = tl.load(new + key, new_rows & in_key, other=0.0).to(tl.float32)
        k = _load_rows(new + KEYS + key, old_k + key, new_rows & in_key, old_rows & in_key)
        v = _load_rows(new + 2 * KEYS + value, old_v + value, new_rows & in_value, old_rows & in_value)
        new_ba = ba + token[:, None] * GATES
        b = _load_rows(new_ba + head, old_b + head, new_rows, old_rows)
        a = _load_rows(new_ba + HEADS + gate, old_a + gate, new_rows & in_gate, old_rows & in_gate) + bias
        q *= tl.rsqrt(tl.sum(q * q, axis=1, keep_dims=True) + EPS) * KEY_DIM**-0.5
        squares = tl.sum(k * k, axis=1, keep_dims=True)
        # A token that is not finite must spoil no earlier one, as it would through 0 x NaN. It may be a draft.
        is_sound = is_finite(squares + tl.sum(v, axis=1, keep_dims=True) + tl.sum(a, axis=1, keep_dims=True) + b)
        k = tl.where(is_sound, k * tl.rsqrt(squares + EPS), 0.0)
        v, beta = tl.where(is_sound, v, 0.0), tl.where(is_sound, tl.sigmoid(b), 0.0)
        g = _running_sums(tl.where(is_sound, _log_decay(a, rate, FLOOR), 0.0))
        spoilt = _running_sums((~is_sound).to(tl.int32))

        reads, overlaps = _decayed_products(q, k, g, PRECISION)
        errors = (v - tl.dot(k * tl.exp(g), state, input_precision=PRECISION)) * beta
        updates = tl.dot(_invert(overlaps * beta), errors, input_precision=PRECISION)
        result = tl.dot(reads, updates, tl.dot(q * tl.exp(g), state, input_precision=PRECISION), PRECISION)
        result = tl.where(spoilt > 0, float("nan"), result)
        tl.store(out + token[:, None] * values + value, result, new_rows & in_value)
        if start + _CHUNK <= count:
            last = tl.sum(tl.where(row[:, None] == _CHUNK - 1, g, 0.0), axis=0)
            fading = tl.where(tl.max(spoilt) > 0, float("nan"), tl.exp(last))
            state = tl.dot((k * tl.exp(last[None, :] - g)).T, updates, state * fading[:, None], PRECISION)
            if start + _CHUNK == snapshot_after:
                tl.store(states + snapshot * SLOT_STRIDE, state, in_state)
            if (start + _CHUNK <= kept) & (start + 2 * _CHUNK > kept):
                tl.store(states + live_slot * SLOT_STRIDE, state, in_state)


@triton.jit
def _keep_inputs(
    qkv: tl.tensor,
    ba: tl.tensor,
    inputs: tl.tensor,
    metadata: tl.tensor,
    positions: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    SLICES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    DECAYS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write the inputs of a run's last chunk to its slot, up to any drafts. The widths are those of one slice."""
    row, own = tl.arange(0, _CHUNK)[:, None], tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    index, width = tl.program_id(2), KEYS + VALUES + HEADS + DECAYS
    qkv += column_in_row(own, index, SLICES, KEYS, KEYS, VALUES, KEYS)
    ba += column_in_row(own, index, SLICES, HEADS, DECAYS, 0, -KEYS - VALUES)
    await_inputs(OVERLAP)
    first, count, live_slot, _, _, kept = load_run(metadata, tl.program_id(0))
    if count == 0:
        return
    offset = kept - (tl.load(positions + first) + kept) % _CHUNK + row
    is_kept, in_qkv, token = (offset >= 0) & (offset < kept), own < KEYS + VALUES, first + offset
    mask = is_kept & (own < width)
    from_qkv = tl.load(qkv + token * SLICES * (2 * KEYS + VALUES), is_kept & in_qkv, other=0.0)
    from_ba = tl.load(ba + token * SLICES * (HEADS + DECAYS), mask & ~in_qkv, other=0.0)
    slot = inputs + live_slot * SLOT_STRIDE + index * SLICE_STRIDE + row * width
    tl.store(slot + own, tl.where(in_qkv, from_qkv, from_ba).to(tl.float32), mask)
