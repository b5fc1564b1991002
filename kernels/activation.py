"""Gated units, squared ReLU, sigmoid gates, soft caps and biases. They are elementwise, and so batch-invariant."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options


class Activation(NamedTuple):
    """A gated unit: cap(gate) sigmoid(linear gate + cubic gate³) cap(up), with soft caps where those are not 0.

    With gpt-oss's `limit`, gate is first cut to min(gate, limit), and up becomes clamp(up, -limit, limit) + 1.
    """

    linear: float = 1.0
    cubic: float = 0.0
    gate_cap: float = 0.0
    up_cap: float = 0.0
    limit: float = 0.0


SWIGLU = Activation()
GEGLU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # GELU's tanh form.


def square_relu(x: torch.Tensor) -> torch.Tensor:
    """Apply squared ReLU in place."""
    return x.relu_().square_()


def gate(gate_up: torch.Tensor, activation: Activation = SWIGLU) -> torch.Tensor:
    """Apply a gated unit. Each row holds the gate half, then the up half."""
    return (gate_triton if gate_up.is_cuda else gate_torch)(gate_up, activation)


def gate_torch(gate_up: torch.Tensor, activation: Activation = SWIGLU) -> torch.Tensor:
    gates, values = gate_up.float().chunk(2, dim=-1)
    linear, cubic, gate_cap, up_cap, limit = activation
    if limit:
        gates, values = gates.clamp(max=limit), values.clamp(-limit, limit).add_(1)
    # F.silu rounds differently in its vector and scalar loops, so its bits depend on where a row lies.
    out = (gates * gates).mul_(-cubic).sub_(linear).mul_(gates) if cubic else gates * -linear
    torch.div(soft_cap_torch(gates, gate_cap), out.exp_().add_(1), out=out)
    return out.mul_(soft_cap_torch(values, up_cap)).to(gate_up.dtype)


def gate_triton(gate_up: torch.Tensor, activation: Activation = SWIGLU) -> torch.Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, 2048)](gate_up, out, activation, width, 2048, **launch_options(out.device))
    return out


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    """Return cap tanh(x / cap), or `x` if `cap` is 0. It may overwrite `x`."""
    return soft_cap_triton(x, cap) if x.is_cuda and cap else soft_cap_torch(x, cap)


def soft_cap_torch(x: torch.Tensor, cap: float) -> torch.Tensor:
    return (x.float() * (2 / cap)).exp_().add_(1).reciprocal_().mul_(-2 * cap).add_(cap).to(x.dtype) if cap else x


def soft_cap_triton(x: torch.Tensor, cap: float) -> torch.Tensor:
    rows, width = x.shape
    _soft_cap[rows, triton.cdiv(width, 2048)](x, cap, x.stride(0), width, 2048, **launch_options(x.device))
    return x


def sigmoid_gate(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Return x * sigmoid(gates). `gates` may be some columns of a wider matrix."""
    return (sigmoid_gate_triton if x.is_cuda else sigmoid_gate_torch)(x, gates)


def sigmoid_gate_torch(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    return (x / gates.float().neg().exp_().add_(1)).to(x.dtype)


def sigmoid_gate_triton(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    _sigmoid_gate[rows, triton.cdiv(width, 2048)](
        x, gates, out, gates.stride(0), width, 2048, **launch_options(out.device)
    )
    return out


def add_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Add `bias` to each row, in place. On a GPU PyTorch would load the values one by one."""
    return add_bias_triton(x, bias) if x.is_cuda else x.add_(bias)


def add_bias_triton(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    _add_bias[len(x), triton.cdiv(len(bias), 2048)](x, bias, len(bias), 2048, **launch_options(x.device))
    return x


@triton.jit
def _add_bias(x: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x, mask = x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    await_inputs(OVERLAP)
    tl.store(x, tl.load(x, mask).to(tl.float32) + tl.load(bias + columns, mask).to(tl.float32), mask)


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    await_inputs(OVERLAP)
    gate = tl.load(gates + row * GATES_STRIDE + columns, mask).to(tl.float32)
    values = tl.load(x + row * WIDTH + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values / (1.0 + tl.exp(-gate)), mask)


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP != 0:
        x = CAP - 2.0 * CAP / (tl.exp(x * (2.0 / CAP)) + 1.0)
    return x


@triton.jit
def _soft_cap(
    x: tl.tensor,
    CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x += tl.program_id(0).to(tl.int64) * STRIDE + columns
    await_inputs(OVERLAP)
    tl.store(x, _capped(tl.load(x, columns < WIDTH).to(tl.float32), CAP), columns < WIDTH)


@triton.jit
def gated(gates: tl.tensor, values: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """A gated unit on a tile, in float32. The GEMM kernels fuse it into their epilogue."""
    x, up = gates.to(tl.float32), values.to(tl.float32)
    if UNIT.limit != 0:
        x = tl.minimum(x, UNIT.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -UNIT.limit, UNIT.limit, tl.PropagateNan.ALL) + 1.0
    slope = UNIT.linear + UNIT.cubic * x * x if UNIT.cubic != 0 else UNIT.linear
    result = _capped(x, UNIT.gate_cap) / (1.0 + tl.exp(-slope * x)) * _capped(up, UNIT.up_cap)
    return result.to(gates.dtype)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    await_inputs(OVERLAP)
    gates = tl.load(gate_up + row * 2 * WIDTH + columns, mask)
    values = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask)
    tl.store(out + row * WIDTH + columns, gated(gates, values, UNIT), mask)
