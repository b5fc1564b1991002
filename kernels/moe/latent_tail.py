"""One rank's shard of the latent MoE's tail: RMSNorm, up-projection GEMM and add in one kernel.

The norm's factor is applied after the GEMM. Its squares are summed by a `tl.dot` too, and so in one order for any tile,
which makes it batch-invariant.
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.gemm.matmul import FEW_ROWS, matmul_torch
from ekiden.kernels.gemm.tiles import Tile
from ekiden.kernels.launch import await_dot, await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch

_TILES = Tile(16, 16, 256, warps=4, stages=5), Tile(64, 128, 64, warps=4, stages=3)
FORMS = len(_TILES)


def add_projection(
    out: torch.Tensor,
    latent: torch.Tensor,
    weight: torch.Tensor,
    gamma: torch.Tensor | None,
    eps: float,
    form: int | None = None,
) -> None:
    """Compute out += RMSNorm(latent) @ weight.T, with no norm if there is no `gamma`.

    `out` may be some columns of a wider matrix. `form` pins the tile.
    """
    if out.is_cuda:
        add_projection_triton(out, latent, weight, gamma, eps, form)
    else:
        add_projection_torch(out, latent, weight, gamma, eps)


def add_projection_torch(
    out: torch.Tensor, latent: torch.Tensor, weight: torch.Tensor, gamma: torch.Tensor | None, eps: float
) -> None:
    out += matmul_torch(latent if gamma is None else norm_torch(latent, gamma, eps), weight)


def add_projection_triton(
    out: torch.Tensor,
    latent: torch.Tensor,
    weight: torch.Tensor,
    gamma: torch.Tensor | None,
    eps: float,
    form: int | None = None,
) -> None:
    rows, (columns, depth) = len(latent), weight.shape
    if out.itemsize == 4 or not out.is_cuda:
        tile = Tile(16, 32, 64, warps=4, stages=1)
    else:
        tile = _TILES[rows > FEW_ROWS if form is None else form]
    _add_projection[triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns)](
        out, latent, weight, gamma, rows, eps, out.stride(0), columns, depth, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(out.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _add_projection(
    out: tl.tensor,
    latent: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    rows: int,
    EPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    lane = tl.arange(0, TILE_ROWS)
    row = (tl.program_id(0) * TILE_ROWS + lane).to(tl.int64)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    acc, squares = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32), tl.zeros((TILE_ROWS, TILE_ROWS), tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, DEPTH, TILE_DEPTH):
        depth = start + tl.arange(0, TILE_DEPTH)
        x = tl.load(latent + row * DEPTH + depth[None, :], (row < rows) & (depth < DEPTH)[None, :], other=0.0)
        weight_tile = tl.load(
            weight + column * DEPTH + depth[:, None], (column < COLUMNS) & (depth < DEPTH)[:, None], other=0.0
        )
        if gamma is not None:
            squares = tl.dot(x, x.T, squares, input_precision="ieee")
            x *= tl.load(gamma + depth, depth < DEPTH, other=0.0)[None, :]
        acc = await_dot(tl.dot(x, weight_tile, acc, input_precision="ieee"), OVERLAP)
    if gamma is not None:
        sum_of_squares = tl.sum(tl.where(lane[:, None] == lane[None, :], squares, 0.0), axis=1)
        acc *= norm_scale(sum_of_squares / DEPTH + EPS)[:, None]
    out_ptrs, mask = out + row * OUT_STRIDE + column, (row < rows) & (column < COLUMNS)
    tl.store(out_ptrs, tl.load(out_ptrs, mask).to(tl.float32) + acc, mask)
