"""Mamba-2's convolution and scan, over state that lies in slots.

Prompts and single tokens take the same loop, a token at a time on float32 state, so chunks change no bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options

# A run is one sequence's tokens in a step: the first's index, their count, the live slot, the snapshot's slot, and
# after how many of them to write the snapshot, or 0 for never. Padding has runs of no tokens.
RUN_FIELDS = 5
_RUN_FIELDS = tl.constexpr(RUN_FIELDS)


class StatePages(NamedTuple):
    """One layer's state: views into the pool."""

    windows: torch.Tensor  # [slots, taps - 1, channels]: the convolution's last inputs.
    states: torch.Tensor  # [slots, heads, head width, state width]


class SsmParams(NamedTuple):
    """Each tensor has a float32 value for each head."""

    A_log: torch.Tensor
    dt_bias: torch.Tensor
    D: torch.Tensor
    least_step: float
    most_step: float


def convolve(
    x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None, windows: torch.Tensor, runs: torch.Tensor
) -> torch.Tensor:
    """SiLU of each channel's causal convolution. `x` may be some columns of a wider matrix."""
    return (convolve_triton if x.is_cuda else convolve_torch)(x, taps, bias, windows, runs)


def convolve_torch(
    x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None, windows: torch.Tensor, runs: torch.Tensor
) -> torch.Tensor:
    total, kept = x.new_zeros(x.shape, dtype=torch.float32), windows.shape[1]
    for first, count, live, snapshot, after in runs.tolist():
        history = torch.cat([windows[live], x[first : first + count]])
        for tap, weight in enumerate(taps.T):
            total[first : first + count] += history[tap : tap + count] * weight
        windows[live] = history[count:]
        if after:
            windows[snapshot] = history[after : after + kept]
    if bias is not None:
        total += bias
    return total.div_(total.neg().exp_().add_(1)).to(x.dtype)


def convolve_triton(
    x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None, windows: torch.Tensor, runs: torch.Tensor
) -> torch.Tensor:
    out, (channels, count) = x.new_empty(x.shape), taps.shape
    _convolve[len(runs), triton.cdiv(channels, 128)](
        x,
        taps,
        bias,
        windows,
        runs,
        out,
        x.stride(0),
        windows.stride(0),
        channels,
        count,
        16,
        128,
        **launch_options(x.device),
    )  # fmt: D
    return out


def scan(
    mixed: torch.Tensor, steps: torch.Tensor, dynamics: SsmParams, states: torch.Tensor, runs: torch.Tensor
) -> torch.Tensor:
    """A row of `mixed` has the heads' inputs, then each group's B, then each group's C. Returns the heads' outputs."""
    return (scan_triton if mixed.is_cuda else scan_torch)(mixed, steps, dynamics, states, runs)


def scan_torch(
    mixed: torch.Tensor, steps: torch.Tensor, dynamics: SsmParams, states: torch.Tensor, runs: torch.Tensor
) -> torch.Tensor:
    _, heads, width, depth = states.shape
    x, vectors = mixed.float().tensor_split([heads * width], dim=1)
    writes, reads = vectors.unflatten(1, (2, -1, 1, 1, depth)).unbind(1)
    by_head = len(x), writes.shape[1], -1, 1, 1
    raw = steps.float() + dynamics.dt_bias
    sizes = (raw.relu() + raw.abs().neg_().exp_().log1p_()).clamp_(dynamics.least_step, dynamics.most_step)
    decays, x = (sizes * -dynamics.A_log.exp()).exp_().view(by_head), x.unflatten(1, (heads, width))
    inputs, out = (x * sizes[:, :, None]).view(*by_head[:3], width, 1), x * dynamics.D[:, None]
    for first, count, live, snapshot, after in runs.tolist():
        state = states[live].unflatten(0, by_head[1:3])
        for token in range(first, first + count):
            state.mul_(decays[token]).add_(inputs[token] * writes[token])
            out[token] += (state * reads[token]).sum(dim=-1).flatten(0, 1)
            if token + 1 == first + after:
                states[snapshot] = states[live]
    return out.flatten(1).to(mixed.dtype)


def scan_triton(
    mixed: torch.Tensor, steps: torch.Tensor, dynamics: SsmParams, states: torch.Tensor, runs: torch.Tensor
) -> torch.Tensor:
    _, heads, width, depth = states.shape
    out, groups = mixed.new_empty(len(mixed), heads * width), (mixed.shape[1] - heads * width) // (2 * depth)
    _scan[triton.cdiv(width, 32), heads, len(runs)](
        mixed,
        steps,
        states,
        runs,
        out,
        *dynamics,
        steps.stride(0),
        states.stride(0),
        heads,
        groups,
        width,
        depth,
        32,
        triton.next_power_of_2(depth),
        **launch_options(out.device),
    )  # fmt: D
    return out


@triton.jit
def _read_run(runs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    run = runs + index * _RUN_FIELDS
    first, live, snapshot = tl.load(run).to(tl.int64), tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    return first, tl.load(run + 1), live, snapshot, tl.load(run + 4)


@triton.jit
def _read_history(
    x: tl.tensor,
    window: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """Rows `at` of the window followed by the run's tokens."""
    old = tl.load(window + at * CHANNELS, inside & (at < KEPT), other=0.0)
    new = tl.load(x + (at - KEPT).to(tl.int64) * X_STRIDE, inside & (at >= KEPT), other=0.0)
    return tl.where(at < KEPT, old, new.to(tl.float32))


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    windows: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    lane, real = tl.arange(0, TILE_TOKENS)[:, None], channel < CHANNELS
    await_inputs(OVERLAP)
    first, count, live, snapshot, after = _read_run(runs, tl.program_id(0))
    if count == 0:
        return
    own, window = x + first * X_STRIDE + channel, windows + live * SLOT_STRIDE + channel
    for start in range(0, count, TILE_TOKENS):
        inside, total = real & (start + lane < count), tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _read_history(own, window, start + lane + tap, inside, X_STRIDE, CHANNELS, TAPS - 1)
            total += inputs * tl.load(taps + channel * TAPS + tap, real, other=0.0).to(tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, real, other=0.0).to(tl.float32)
        tl.store(out + (first + start + lane) * CHANNELS + channel, total / (1.0 + tl.exp(-total)), inside)

    kept, saving = real & (lane < TAPS - 1), real & (lane < tl.where(after > 0, TAPS - 1, 0))
    last = _read_history(own, window, count + lane, kept, X_STRIDE, CHANNELS, TAPS - 1)
    saved = _read_history(own, window, after + lane, saving, X_STRIDE, CHANNELS, TAPS - 1)
    tl.debug_barrier()  # Other threads read the rows that this one writes.
    tl.store(window + lane * CHANNELS, last, kept)
    tl.store(windows + snapshot * SLOT_STRIDE + lane * CHANNELS + channel, saved, saving)


@triton.jit
def _scan(
    mixed: tl.tensor,
    steps: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    least_step: float,
    most_step: float,
    STEPS_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, lane = tl.program_id(1), tl.program_id(0) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    depth, channel = tl.arange(0, TILE_DEPTH), head * WIDTH + lane
    in_head, in_depth = lane < WIDTH, depth < DEPTH
    inside, tile = in_head[:, None] & in_depth[None, :], states + channel[:, None] * DEPTH + depth[None, :]
    vector = HEADS * WIDTH + head // (HEADS // GROUPS) * DEPTH + depth
    rate, offset, direct = -tl.exp(tl.load(A_log + head)), tl.load(dt_bias + head), tl.load(D + head)
    await_inputs(OVERLAP)
    first, count, live, snapshot, after = _read_run(runs, tl.program_id(2))
    if count == 0:
        return
    state = tl.load(tile + live * SLOT_STRIDE, inside, other=0.0)
    for index in range(count):
        row = mixed + (first + index) * (HEADS * WIDTH + 2 * GROUPS * DEPTH)
        x = tl.load(row + channel, in_head, other=0.0).to(tl.float32)
        write = tl.load(row + vector, in_depth, other=0.0).to(tl.float32)
        read = tl.load(row + GROUPS * DEPTH + vector, in_depth, other=0.0).to(tl.float32)
        raw = tl.load(steps + (first + index) * STEPS_STRIDE + head).to(tl.float32) + offset
        small = tl.exp(-tl.abs(raw))
        # Adding 1 would round most of a tiny value away.
        size = tl.maximum(raw, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
        size = tl.minimum(tl.maximum(size, least_step), most_step)
        state = state * tl.exp(size * rate) + (x * size)[:, None] * write[None, :]
        result = tl.sum(state * read[None, :], axis=1) + x * direct
        tl.store(out + (first + index) * (HEADS * WIDTH) + channel, result, in_head)
        if index + 1 == after:
            tl.store(tile + snapshot * SLOT_STRIDE, state, inside)
    tl.store(tile + live * SLOT_STRIDE, state, inside)
