"""Activations: SwiGLU, squared ReLU and sigmoid gates. They are elementwise, and so batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options


def square_relu(x: torch.Tensor) -> torch.Tensor:
    """Apply squared ReLU in place."""
    return x.relu_().square_()


def gate(gate_up: torch.Tensor) -> torch.Tensor:
    """SwiGLU (SiLU-and-mul): silu(gate) * up. Each row holds the gate half, then the up half."""
    return gate_triton(gate_up) if gate_up.is_cuda else gate_torch(gate_up)


def gate_torch(gate_up: torch.Tensor) -> torch.Tensor:
    gates, values = gate_up.float().chunk(2, dim=-1)
    # F.silu rounds differently in its vector and scalar loops, so its bits depend on where a row lies.
    out = gates.neg().exp_().add_(1)
    return torch.div(gates, out, out=out).mul_(values).to(gate_up.dtype)


def gate_triton(gate_up: torch.Tensor) -> torch.Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, 2048)](gate_up, out, width, 2048, **launch_options(out.device))
    return out


def sigmoid_gate(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Return x * sigmoid(gates). `gates` may be some columns of a wider matrix, or one for a whole row."""
    return (sigmoid_gate_triton if x.is_cuda else sigmoid_gate_torch)(x, gates)


def sigmoid_gate_torch(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    return (x / gates.float().neg().exp_().add_(1)).to(x.dtype)


def sigmoid_gate_triton(x: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    _sigmoid_gate[rows, triton.cdiv(width, 2048)](
        x, gates, out, gates.stride(0), int(gates.shape[1] > 1), width, 2048, **launch_options(out.device)
    )
    return out


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    await_inputs(OVERLAP)
    gate = tl.load(gates + row * ROW_STRIDE + columns * COLUMN_STRIDE, mask).to(tl.float32)
    values = tl.load(x + row * WIDTH + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values / (1.0 + tl.exp(-gate)), mask)


@triton.jit
def gated(gates: tl.tensor, values: tl.tensor) -> tl.tensor:
    """SwiGLU on a tile, in float32. The GEMM kernels fuse it into their epilogue."""
    gates_fp32 = gates.to(tl.float32)
    return (gates_fp32 / (1.0 + tl.exp(-gates_fp32)) * values.to(tl.float32)).to(gates.dtype)


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    await_inputs(OVERLAP)
    gates = tl.load(gate_up + row * 2 * WIDTH + columns, mask)
    values = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask)
    tl.store(out + row * WIDTH + columns, gated(gates, values), mask)
