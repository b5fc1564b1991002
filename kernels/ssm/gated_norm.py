"""The gated RMSNorm of Mamba-2 and Gated DeltaNet. A group is always summed alike, so it is batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.activation import gate_torch
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch

_TILE_VALUES = 1024


def gated_norm(
    x: torch.Tensor, gates: torch.Tensor, gamma: torch.Tensor, eps: float, gates_first: bool = True
) -> torch.Tensor:
    """Multiply by silu(gates) and take the RMSNorm of each group, in this order or the other.

    `gamma` is [groups, group width]. `gates` may be some columns of a wider matrix.
    """
    return (gated_norm_triton if x.is_cuda else gated_norm_torch)(x, gates, gamma, eps, gates_first)


def gated_norm_torch(
    x: torch.Tensor, gates: torch.Tensor, gamma: torch.Tensor, eps: float, gates_first: bool
) -> torch.Tensor:
    def gate(values: torch.Tensor) -> torch.Tensor:
        return gate_torch(torch.cat([gates.float(), values], dim=1))

    def norm(values: torch.Tensor) -> torch.Tensor:
        return norm_torch(values.unflatten(1, gamma.shape), gamma, eps).flatten(1)

    return (norm(gate(x.float())) if gates_first else gate(norm(x.float()))).to(x.dtype)


def gated_norm_triton(
    x: torch.Tensor, gates: torch.Tensor, gamma: torch.Tensor, eps: float, gates_first: bool
) -> torch.Tensor:
    out, (groups, width) = torch.empty_like(x), gamma.shape
    tile_groups = max(1, _TILE_VALUES // (tile := triton.next_power_of_2(width)))
    _gated_norm[len(x), triton.cdiv(groups, tile_groups)](
        x, gates, gamma, out, eps, gates.stride(0), groups, width, tile_groups, tile, gates_first,
        **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    group = tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[:, None]
    column, mask = group * WIDTH + lane, (group < GROUPS) & (lane < WIDTH)
    group_gamma = tl.load(gamma + column, mask).to(tl.float32)
    await_inputs(OVERLAP)
    gate = tl.load(gates + token * GATES_STRIDE + column, mask, other=0.0).to(tl.float32)
    value = tl.load(x + token * GROUPS * WIDTH + column, mask, other=0.0).to(tl.float32)
    gated = gate / (1.0 + tl.exp(-gate)) * value
    normed = gated if GATES_FIRST else value
    result = gated * norm_scale(tl.sum(normed * normed, axis=1, keep_dims=True) / WIDTH + EPS) * group_gamma
    tl.store(out + token * GROUPS * WIDTH + column, result, mask)
