"""MLP activations: SwiGLU and squared ReLU. They are elementwise, and so batch-invariant."""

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
