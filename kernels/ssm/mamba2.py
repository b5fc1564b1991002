"""Mamba-2's selective scan, over SSM state that lies in slots.

Prefill and decode do the same arithmetic, a token at a time on float32 state, so chunked prefill changes no bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.ssm.runs import load_run

# The scan takes so many tokens at a time, and loads their inputs while it computes those before.
SCAN_TOKENS = 4


class StatePages(NamedTuple):
    """One layer's convolution and SSM states: views into the pool."""

    conv_states: torch.Tensor  # [slots, slices, taps - 1, a slice's channels]: the convolution's last inputs.
    ssm_states: torch.Tensor  # [slots, slices, a slice's heads, head dim, d_state]


class SsmParams(NamedTuple):
    """The scan's parameters. Each tensor has a float32 value for each head, and `D` scales the skip connection."""

    A_log: torch.Tensor
    dt_bias: torch.Tensor
    D: torch.Tensor
    dt_min: float
    dt_max: float


class _Strides(NamedTuple):
    """From a token's inputs and output to the next one's, and from its B to its C; and the width of those."""

    xBC: int
    dt: int
    out: int
    to_C: int
    d_state: int


def scan(
    xBC: torch.Tensor,
    dt: torch.Tensor,
    ssm: SsmParams,
    ssm_states: torch.Tensor,
    metadata: torch.Tensor,
    tokens: int = SCAN_TOKENS,
) -> torch.Tensor:
    """Run the selective scan, update the SSM states, and return the heads' outputs.

    A row of `xBC` has the heads' inputs, then each group's B, then each group's C. `dt` is before its bias and
    softplus. The kernel takes `tokens` at a time, and the rest singly.
    """
    if xBC.is_cuda:
        return scan_triton(xBC, dt, ssm, ssm_states, metadata, tokens)
    return scan_torch(xBC, dt, ssm, ssm_states, metadata)


def scan_torch(
    xBC: torch.Tensor, dt: torch.Tensor, ssm: SsmParams, ssm_states: torch.Tensor, metadata: torch.Tensor
) -> torch.Tensor:
    (_, slices, _, head_dim, d_state), heads = ssm_states.shape, dt.shape[1]
    x, BC = xBC.float().tensor_split([heads * head_dim], dim=1)
    B, C = BC.unflatten(1, (2, slices, -1, 1, 1, d_state)).unbind(1)
    by_head = *B.shape[:3], -1, 1, 1
    biased_dt = dt.float() + ssm.dt_bias
    delta = (biased_dt.relu() + biased_dt.abs().neg_().exp_().log1p_()).clamp_(ssm.dt_min, ssm.dt_max)
    decays, x = (delta * -ssm.A_log.exp()).exp_().view(by_head), x.unflatten(1, (heads, head_dim))
    inputs, out = (x * delta[:, :, None]).view(*by_head[:4], head_dim, 1), x * ssm.D[:, None]
    for first, count, live_slot, snapshot, snapshot_after, kept in metadata.tolist():
        state = ssm_states[live_slot].unflatten(1, by_head[2:4])
        for token in range(first, first + count):
            if token == first + kept:
                state = state.clone()
            state.mul_(decays[token]).add_(inputs[token] * B[token])
            out[token] += (state * C[token]).sum(dim=-1).flatten(0, 2)
            if token + 1 == first + snapshot_after:
                ssm_states[snapshot] = ssm_states[live_slot]
    return out.flatten(1).to(xBC.dtype)


def scan_triton(
    xBC: torch.Tensor,
    dt: torch.Tensor,
    ssm: SsmParams,
    ssm_states: torch.Tensor,
    metadata: torch.Tensor,
    tokens: int = SCAN_TOKENS,
) -> torch.Tensor:
    (_, _, slice_heads, head_dim, d_state), heads = ssm_states.shape, dt.shape[1]
    out, groups = xBC.new_empty(len(xBC), heads * head_dim), (xBC.shape[1] - heads * head_dim) // (2 * d_state)
    strides = _Strides(xBC.shape[1], dt.stride(0), out.shape[1], groups * d_state, d_state)
    _scan[triton.cdiv(head_dim, 64), heads, len(metadata)](
        xBC, dt, ssm_states, metadata, out, *ssm, strides, *ssm_states.stride()[:2], slice_heads, heads, groups,
        head_dim, d_state, 64, 32, tokens, num_warps=8, **launch_options(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _scan(
    xBC: tl.tensor,
    dt: tl.tensor,
    ssm_states: tl.tensor,
    metadata: tl.tensor,
    out: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    dt_min: float,
    dt_max: float,
    STRIDES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    SLICE_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    D_STATE: tl.constexpr,
    TILE_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The state is a tuple of strips, [head dim, STRIP]. A thread has its rows in all, so it sums much of a row."""
    head, lane = tl.program_id(1), tl.program_id(0) * TILE_DIM + tl.arange(0, TILE_DIM)[:, None]
    channel, in_head = head * HEAD_DIM + lane, lane < HEAD_DIM
    state_rows = ssm_states + head // SLICE_HEADS * SLICE_STRIDE + (head % SLICE_HEADS * HEAD_DIM + lane) * D_STATE
    B_start = HEADS * HEAD_DIM + head // (HEADS // GROUPS) * D_STATE
    params = -tl.exp(tl.load(A_log + head)), tl.load(dt_bias + head), tl.load(D + head), dt_min, dt_max
    await_inputs(OVERLAP)
    first, count, live_slot, snapshot, snapshot_after, kept = load_run(metadata, tl.program_id(2))
    if count == 0:
        return
    xBC, dt, out = xBC + first * STRIDES.xBC, dt + first * STRIDES.dt + head, out + first * STRIDES.out + channel
    pointers = xBC + channel, dt, xBC + B_start, out
    state, index = _load_strips(state_rows + live_slot * SLOT_STRIDE, in_head, D_STATE, STRIP), 0
    while index < count:
        end = tl.where(index < snapshot_after, snapshot_after, tl.where(index < kept, kept, count))
        for size in tl.static_range(TOKENS, 0, 1 - TOKENS if TOKENS > 1 else -1):  # That many at a time, then singly.
            if index + size <= end:
                state = _scan_groups(state, pointers, in_head, index, end, params, STRIDES, size)
                index = end - (end - index) % size
        if end == snapshot_after:
            _store_strips(state_rows + snapshot * SLOT_STRIDE, state, in_head, D_STATE)
        if end == kept:
            _store_strips(state_rows + live_slot * SLOT_STRIDE, state, in_head, D_STATE)


@triton.jit
def _scan_groups(
    state: tl.tuple,
    pointers: tl.tuple,
    in_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    params: tl.tuple,
    STRIDES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Take the state past as many whole groups of tokens as end by `end`, and store their outputs.

    The compiler loads B and C ahead. A head's own inputs are too narrow for that, so this does it.
    """
    strip: tl.constexpr = state[0].shape[1]
    following, token = _load_own(pointers, in_head, start, end, STRIDES, TOKENS), tl.arange(0, TOKENS)[None, :]
    for group in tl.range((end - start) // TOKENS, num_stages=3 if TOKENS > 1 else 1):
        first, own = start + group * TOKENS, following
        following = _load_own(pointers, in_head, first + TOKENS, end, STRIDES, TOKENS)
        results = tl.zeros((in_head.shape[0], TOKENS), tl.float32)
        for offset in tl.static_range(TOKENS):
            row = pointers[2] + (first + offset) * STRIDES.xBC
            B = _load_strips(row, True, STRIDES.d_state, strip)
            C = _load_strips(row + STRIDES.to_C, True, STRIDES.d_state, strip)
            state, result = _advance(state, own[offset] + (B, C), params)
            results = tl.where(token == offset, result, results)
        tl.store(pointers[3] + (first + token) * STRIDES.out, results, in_head)
    return state


@triton.jit
def _load_own(
    pointers: tl.tuple,
    in_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    STRIDES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Load the head's x and dt for a group of tokens. Past the end they are the last token's."""
    own: tl.tuple = ()
    for offset in tl.static_range(TOKENS):
        token = tl.minimum(first + offset, end - 1)
        x = tl.load(pointers[0] + token * STRIDES.xBC, in_head, other=0.0)
        own += ((x, tl.load(pointers[1] + token * STRIDES.dt)),)
    return own


@triton.jit
def _load_strips(rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, STRIP: tl.constexpr) -> tl.tuple:
    strips: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, STRIP):
        column = start + tl.arange(0, STRIP)[None, :]
        strips += (tl.load(rows + column, (column < WIDTH) & mask, other=0.0),)
    return strips


@triton.jit
def _store_strips(rows: tl.tensor, strips: tl.tuple, mask: tl.tensor, WIDTH: tl.constexpr) -> None:
    for index in tl.static_range(len(strips)):
        column = index * strips[0].shape[1] + tl.arange(0, strips[0].shape[1])[None, :]
        tl.store(rows + column, strips[index], (column < WIDTH) & mask)


@triton.jit
def _advance(state: tl.tuple, inputs: tl.tuple, params: tl.tuple) -> tl.tuple:
    """Take the state past one token, and return it with that token's output."""
    x, B, C = inputs[0].to(tl.float32), inputs[2], inputs[3]
    A, dt_bias, D, dt_min, dt_max = params
    biased_dt = inputs[1].to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(biased_dt))
    # Adding 1 would round most of a tiny value away.
    delta = tl.maximum(biased_dt, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
    delta = tl.minimum(tl.maximum(delta, dt_min), dt_max)
    advanced: tl.tuple = ()
    products = tl.zeros_like(state[0])
    for index in tl.static_range(len(state)):
        advanced += (tl.fma(x * delta, B[index].to(tl.float32), state[index] * tl.exp(delta * A)),)
        products = tl.fma(advanced[index], C[index].to(tl.float32), products)
    return advanced, tl.sum(products, axis=1, keep_dims=True) + x * D
