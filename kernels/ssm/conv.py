"""The short causal conv1d of the recurrent layers. It is elementwise in the batch, and so batch-invariant."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.ssm.runs import column_in_row, load_run

_TILE_TOKENS, _TILE_CHANNELS, _RUN_CHANNELS = 32, 128, 512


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
    """Convolve all tokens as if they were one run. Then redo each run's first few, which must see its state."""
    out, (_, slices, state_length, channels), options = (
        x.new_empty(x.shape),
        conv_states.shape,
        launch_options(x.device),
    )
    if len(x) > state_length:
        _convolve_tokens[triton.cdiv(len(x), _TILE_TOKENS), triton.cdiv(x.shape[1], _TILE_CHANNELS)](
            x, taps, bias, out, len(x), x.stride(0), *taps.shape, _TILE_TOKENS, _TILE_CHANNELS, **options
        )
    _convolve_starts[len(metadata), triton.cdiv(channels, _RUN_CHANNELS), slices](
        x, taps, bias, conv_states, metadata, out, x.stride(0), *conv_states.stride()[:2], slices, channels,
        *widths[:2], taps.shape[1], triton.next_power_of_2(state_length), _RUN_CHANNELS, **options,
    )  # fmt: skip
    return out


@triton.jit
def _read_history(history: tl.tuple, rows: tl.tensor, mask: tl.tensor, X_STRIDE: tl.constexpr) -> tl.tensor:
    """Load these `rows` of x. Those before its first come from any state, whose end and stride `history` also has."""
    values = tl.load(history[0] + rows.to(tl.int64) * X_STRIDE, mask & (rows >= 0), other=0.0).to(tl.float32)
    if len(history) > 1:
        values = tl.where(rows < 0, tl.load(history[1] + rows * history[2], mask & (rows < 0), other=0.0), values)
    return values


@triton.jit
def _convolve(
    history: tl.tuple,
    rows: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    channel: tl.tensor,
    is_row: tl.tensor,
    is_channel: tl.tensor,
    X_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    acc = tl.zeros((rows.shape[0], channel.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _read_history(history, rows + tap + 1 - TAPS, is_row & is_channel, X_STRIDE)
        acc += inputs * tl.load(taps + channel * TAPS + tap, is_channel, other=0.0).to(tl.float32)
    if bias is not None:
        acc += tl.load(bias + channel, is_channel, other=0.0).to(tl.float32)
    return acc / (1.0 + tl.exp(-acc))


@triton.jit(do_not_specialize=["tokens"])
def _convolve_tokens(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    await_inputs(OVERLAP)
    result = _convolve((x + channel,), row, taps, bias, channel, row < tokens, channel < WIDTH, X_STRIDE, TAPS)
    tl.store(out + row.to(tl.int64) * WIDTH + channel, result, (row < tokens) & (channel < WIDTH))


@triton.jit
def _convolve_starts(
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
    """A program takes some of one slice's `CHANNELS` through the start of one run, and writes their next states."""
    own = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    channel = column_in_row(own, tl.program_id(2), SLICES, FIRST, SECOND, CHANNELS - FIRST - SECOND)
    row, is_channel, length = tl.arange(0, TILE_TOKENS)[:, None], own < CHANNELS, TAPS - 1
    first, count, live_slot, snapshot, snapshot_after, kept = load_run(metadata, tl.program_id(0))
    await_inputs(OVERLAP)
    if count == 0:
        return
    conv_states += tl.program_id(2) * SLICE_STRIDE + own
    live = conv_states + live_slot * SLOT_STRIDE
    history = x + first * X_STRIDE + channel, live + length * CHANNELS, CHANNELS
    result = _convolve(history, row, taps, bias, channel, row < count, is_channel, X_STRIDE, TAPS)
    tl.store(out + (first + row) * SLICES * CHANNELS + channel, result, (row < count) & is_channel)

    in_state, in_snapshot = is_channel & (row < length), is_channel & (row < tl.where(snapshot_after > 0, length, 0))
    last = _read_history(history, kept - length + row, in_state, X_STRIDE)
    saved = _read_history(history, snapshot_after - length + row, in_snapshot, X_STRIDE)
    tl.debug_barrier()  # Other threads read the rows that this one writes.
    tl.store(live + row * CHANNELS, last, in_state)
    tl.store(conv_states + snapshot * SLOT_STRIDE + row * CHANNELS, saved, in_snapshot)
