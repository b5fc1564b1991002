"""gpt-oss's form of SwiGLU, after each expert's bias. It is elementwise, and so batch-invariant.

gate = min(gate, limit);    out = gate sigmoid(alpha gate) (clamp(up, -limit, limit) + 1)
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options


def clamped_gate(
    gate_up: torch.Tensor, biases: torch.Tensor, ids: torch.Tensor, alpha: float, limit: float
) -> torch.Tensor:
    """A row of `gate_up` and of `biases` holds the gate half, then the up half. `ids` has each row's expert."""
    return (clamped_gate_triton if gate_up.is_cuda else clamped_gate_torch)(gate_up, biases, ids, alpha, limit)


def clamped_gate_torch(
    gate_up: torch.Tensor, biases: torch.Tensor, ids: torch.Tensor, alpha: float, limit: float
) -> torch.Tensor:
    gates, values = (gate_up.float() + biases[ids]).chunk(2, dim=1)
    gates = gates.clamp(max=limit)
    return (gates / (gates * -alpha).exp_().add_(1) * values.clamp(-limit, limit).add_(1)).to(gate_up.dtype)


def clamped_gate_triton(
    gate_up: torch.Tensor, biases: torch.Tensor, ids: torch.Tensor, alpha: float, limit: float
) -> torch.Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _clamped_gate[rows, triton.cdiv(width, 1024)](
        gate_up, biases, ids, out, alpha, limit, width, 1024, **launch_options(out.device)
    )
    return out


@triton.jit
def _clamped_gate(
    gate_up: tl.tensor,
    biases: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    await_inputs(OVERLAP)
    own, bias = gate_up + row * 2 * WIDTH + columns, biases + tl.load(ids + row) * 2 * WIDTH + columns
    gates = tl.load(own, mask).to(tl.float32) + tl.load(bias, mask).to(tl.float32)
    values = tl.load(own + WIDTH, mask).to(tl.float32) + tl.load(bias + WIDTH, mask).to(tl.float32)
    gates = tl.minimum(gates, LIMIT, tl.PropagateNan.ALL)
    values = tl.clamp(values, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    tl.store(out + row * WIDTH + columns, gates / (1.0 + tl.exp(-ALPHA * gates)) * (values + 1.0), mask)
