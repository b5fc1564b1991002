"""Mamba-2's causal conv1d and selective scan, over SSM state that lies in slots.

Prefill and decode do the same arithmetic, a token at a time on float32 state, so chunked prefill changes no bits.
A slot holds each TP slice's state apart, as a rank with only that slice would, so that ranks of any size can read it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options

# The SSM metadata has a row for each run, which is one sequence's tokens in a step: the first's index, their count, the
# live slot, the snapshot's slot, after how many of them to write the snapshot, or 0 for never, and after how many to
# write the live state: the rest are drafts. Padding has runs of no tokens.
RUN_FIELDS = 6
_RUN_FIELDS = tl.constexpr(RUN_FIELDS)
# The scan loads the inputs of so many tokens at once, as each load would otherwise wait for memory alone.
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


def convolve(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    metadata: torch.Tensor,
    widths: Sequence[int],
) -> torch.Tensor:
    """Apply the depthwise causal conv1d and SiLU, and update its state. `x` may be some columns of a wider matrix.

    Its channels are three parts side by side, of which a slice has these `widths`.
    """
    return (convolve_triton if x.is_cuda else convolve_torch)(x, taps, bias, conv_states, metadata, widths)


def convolve_torch(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    metadata: torch.Tensor,
    widths: Sequence[int],
) -> torch.Tensor:
    acc, (_, slices, state_length, _) = x.new_zeros(x.shape, dtype=torch.float32), conv_states.shape
    parts = torch.arange(x.shape[1], device=x.device).split([slices * width for width in widths])
    channels = torch.cat([part.view(slices, -1) for part in parts], dim=1)
    stored_at = channels.flatten().argsort()
    for first, count, live_slot, snapshot, snapshot_after, kept in metadata.tolist():
        history = torch.cat([conv_states[live_slot].transpose(0, 1).flatten(1)[:, stored_at], x[first : first + count]])
        for tap, weight in enumerate(taps.T):
            acc[first : first + count] += history[tap : tap + count] * weight
        for slot, start in [(live_slot, kept), (snapshot, snapshot_after)][: 1 + bool(snapshot_after)]:
            conv_states[slot] = history[start : start + state_length, channels].transpose(0, 1)
    if bias is not None:
        acc += bias
    return acc.div_(acc.neg().exp_().add_(1)).to(x.dtype)


def convolve_triton(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    metadata: torch.Tensor,
    widths: Sequence[int],
) -> torch.Tensor:
    out, (_, slices, _, channels) = x.new_empty(x.shape), conv_states.shape
    _convolve[len(metadata), triton.cdiv(channels, 128), slices](
        x, taps, bias, conv_states, metadata, out, x.stride(0), *conv_states.stride()[:2], slices, channels,
        *widths[:2], taps.shape[1], 16, 128, **launch_options(x.device),
    )  # fmt: skip
    return out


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
    _scan[triton.cdiv(head_dim, 64), heads, len(metadata)](
        xBC, dt, ssm_states, metadata, out, *ssm, dt.stride(0), *ssm_states.stride()[:2], slice_heads, heads, groups,
        head_dim, d_state, 64, 32, tokens, num_warps=8, **launch_options(out.device),
    )  # fmt: skip
    return out


@triton.jit
def load_run(metadata: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    run = metadata + index * _RUN_FIELDS
    first, live_slot, snapshot = tl.load(run).to(tl.int64), tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    return first, tl.load(run + 1), live_slot, snapshot, tl.load(run + 4), tl.load(run + 5)


@triton.jit
def column_in_row(
    own: tl.tensor,
    index: int,
    SLICES: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    SHIFT: tl.constexpr = 0,
) -> tl.tensor:
    """Where the columns `own + SHIFT` of slice `index` lie in a row of three parts, of which it has these widths."""
    own += SHIFT
    if SLICES > 1:
        second, third = (SLICES - 1) * FIRST + index * SECOND, (SLICES - 1) * (FIRST + SECOND) + index * THIRD
        own += tl.where(own < FIRST, index * FIRST, tl.where(own < FIRST + SECOND, second, third))
        if (FIRST | SECOND | THIRD | SHIFT) % 8 == 0:  # Without this hint, a thread would load its values one by one.
            own = tl.max_contiguous(tl.multiple_of(own, (1, 8)), (1, 8))
    return own


@triton.jit
def _read_history(
    x: tl.tensor,
    conv_state: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_LENGTH: tl.constexpr,
) -> tl.tensor:
    """Load these `rows` of the convolution's state followed by the run's tokens."""
    from_state = tl.load(conv_state + rows * CHANNELS, mask & (rows < STATE_LENGTH), other=0.0)
    from_x = tl.load(x + (rows - STATE_LENGTH).to(tl.int64) * X_STRIDE, mask & (rows >= STATE_LENGTH), other=0.0)
    return tl.where(rows < STATE_LENGTH, from_state, from_x.to(tl.float32))


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    conv_states: tl.tensor,
    metadata: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    SLICES: tl.constexpr,
    CHANNELS: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes some of one slice's `CHANNELS` through one run."""
    own = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    channel = column_in_row(own, tl.program_id(2), SLICES, FIRST, SECOND, CHANNELS - FIRST - SECOND)
    lane, channel_mask = tl.arange(0, TILE_TOKENS)[:, None], own < CHANNELS
    conv_states += tl.program_id(2) * SLICE_STRIDE + own
    await_inputs(OVERLAP)
    first, count, live_slot, snapshot, snapshot_after, kept = load_run(metadata, tl.program_id(0))
    if count == 0:
        return
    x_ptrs, conv_state = x + first * X_STRIDE + channel, conv_states + live_slot * SLOT_STRIDE
    for start in range(0, count, TILE_TOKENS):
        mask, acc = channel_mask & (start + lane < count), tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _read_history(x_ptrs, conv_state, start + lane + tap, mask, X_STRIDE, CHANNELS, TAPS - 1)
            acc += inputs * tl.load(taps + channel * TAPS + tap, channel_mask, other=0.0).to(tl.float32)
        if bias is not None:
            acc += tl.load(bias + channel, channel_mask, other=0.0).to(tl.float32)
        tl.store(out + (first + start + lane) * SLICES * CHANNELS + channel, acc / (1.0 + tl.exp(-acc)), mask)

    state_mask, snapshot_mask = (
        channel_mask & (lane < TAPS - 1),
        channel_mask & (lane < tl.where(snapshot_after > 0, TAPS - 1, 0)),
    )
    last = _read_history(x_ptrs, conv_state, kept + lane, state_mask, X_STRIDE, CHANNELS, TAPS - 1)
    saved = _read_history(x_ptrs, conv_state, snapshot_after + lane, snapshot_mask, X_STRIDE, CHANNELS, TAPS - 1)
    tl.debug_barrier()  # Other threads read the rows that this one writes.
    tl.store(conv_state + lane * CHANNELS, last, state_mask)
    tl.store(conv_states + snapshot * SLOT_STRIDE + lane * CHANNELS, saved, snapshot_mask)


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
    DT_STRIDE: tl.constexpr,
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
    width: tl.constexpr = HEADS * HEAD_DIM + 2 * GROUPS * D_STATE
    xBC, dt, out = xBC + first * width, dt + first * DT_STRIDE + head, out + first * (HEADS * HEAD_DIM) + channel
    state, index = _load_strips(state_rows + live_slot * SLOT_STRIDE, in_head, D_STATE, STRIP), 0
    while index < count:
        end = tl.where(index < snapshot_after, snapshot_after, tl.where(index < kept, kept, count))
        for size in tl.static_range(TOKENS, 0, 1 - TOKENS if TOKENS > 1 else -1):  # That many at a time, then singly.
            while index + size <= end:
                inputs: tl.tuple = ()
                for offset in tl.static_range(size):
                    row = xBC + (index + offset) * width
                    x, raw_dt = tl.load(row + channel, in_head, other=0.0), tl.load(dt + (index + offset) * DT_STRIDE)
                    B = _load_strips(row + B_start, True, D_STATE, STRIP)
                    C = _load_strips(row + B_start + GROUPS * D_STATE, True, D_STATE, STRIP)
                    inputs += ((x, raw_dt, B, C),)
                for offset in tl.static_range(size):
                    state, result = _advance(state, inputs[offset], params)
                    tl.store(out + (index + offset) * (HEADS * HEAD_DIM), result, in_head)
                index += size
        if end == snapshot_after:
            _store_strips(state_rows + snapshot * SLOT_STRIDE, state, in_head, D_STATE)
        if end == kept:
            _store_strips(state_rows + live_slot * SLOT_STRIDE, state, in_head, D_STATE)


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
