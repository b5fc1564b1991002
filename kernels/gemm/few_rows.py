"""The GEMM of a few rows by 4-bit weights on Hopper, in Gluon. It has the arithmetic of kernel.py, and so its bits.

There a warpgroup unpacks a tile and then waits for its wgmma, and a narrow matrix leaves an SM no other work meanwhile.
Here each warp unpacks between narrow mma instructions, in the time that one waits for the last.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ekiden.kernels.activation import Activation, gated
from ekiden.kernels.gemm.quantized import Matrix, Quantized
from ekiden.kernels.gemm.tiles import FEW_ROWS_DEPTH, choose_few_rows_tile
from ekiden.kernels.gemm.unpack import Operands, apply_row_scales, unpack_words, weight_rows
from ekiden.kernels.launch import await_inputs, copy_to_shared, is_hopper, launch_options

_LEAST_DEPTH = 1024
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))


def suits(x: torch.Tensor, weight: Matrix) -> bool:
    """Whether this kernel can do it. It takes several whole tiles of the inner dimension, from aligned rows."""
    if not isinstance(weight, Quantized) or weight.encoding.kind == "fp8" or not is_hopper(x.device):
        return False
    is_whole = x.shape[1] % FEW_ROWS_DEPTH == FEW_ROWS_DEPTH % weight.encoding.group == 0 and x.shape[1] >= _LEAST_DEPTH
    has_pairs = x.dtype is torch.bfloat16 or (x.dtype is torch.float16 and weight.encoding.kind == "int4")
    return is_whole and has_pairs and x.stride(0) % 8 == x.data_ptr() % 16 == 0


def gemm(x: torch.Tensor, weight: Operands, activation: Activation | None, bias: torch.Tensor | None) -> torch.Tensor:
    (rows, depth), (codes, groups, scales, encoding) = x.shape, weight
    assert groups is not None
    tile = choose_few_rows_tile(columns := len(codes), depth, x.device)
    out = x.new_empty(rows, columns // 2 if activation else columns)
    _gemm_of_few_rows[triton.cdiv(columns, tile.columns), triton.cdiv(rows, tile.rows)](
        x, codes, groups, scales, bias, out, rows, columns, depth // tile.depth, groups.shape[1] * tile.depth // depth,
        x.stride(0), codes.stride(0), groups.stride(0), encoding, tile, activation, **launch_options(x.device),
    )  # fmt: skip
    return out


@gluon.constexpr_function
def _in_memory(rows: int, width: int, item_bits: int) -> gl.BlockedLayout:
    """The layout in which four warps copy a tile, with up to 16 bytes for each thread at a time."""
    each = max(1, min(128 // item_bits, rows * width // 128))
    across = min(32, width // each)
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _make_stream(
    matrix: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    STRIDE: gl.constexpr,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    STAGES: gl.constexpr,
    GATING: gl.constexpr,
) -> gl.tuple:
    """Allocate the stages for a matrix's tiles. Returns those, pointers to its first tile, and the mask of its rows."""
    dtype: gl.constexpr = matrix.dtype.element_ty
    layout: gl.constexpr = _in_memory(ROWS, WIDTH, dtype.primitive_bitwidth)
    per_line: gl.constexpr = 128 // dtype.primitive_bitwidth
    shared: gl.constexpr = gl.SwizzledSharedLayout(per_line, 1, 8 if 8 * per_line <= WIDTH else 1, [1, 0])
    row, lane = first + gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    pointers = matrix + weight_rows(row, count, GATING).to(gl.int64)[:, None] * STRIDE + lane[None, :]
    return gl.allocate_shared_memory(dtype, [STAGES, ROWS, WIDTH], shared), pointers, row[:, None] < count


@gluon.jit
def _fetch(streams: gl.tuple, step: gl.tensor, STEPS: gl.constexpr) -> None:
    if step < STEPS:
        for index in gl.static_range(len(streams)):
            stages, pointers, mask = streams[index]
            target = stages.index(step % stages.shape[0])
            copy_to_shared(target, pointers + step * stages.shape[2], mask)


@gluon.jit(do_not_specialize=["rows"])
def _gemm_of_few_rows(
    x: gl.tensor,
    codes: gl.tensor,
    groups: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    rows: int,
    COLUMNS: gl.constexpr,
    STEPS: gl.constexpr,
    TILE_GROUPS: gl.constexpr,
    X_STRIDE: gl.constexpr,
    CODES_STRIDE: gl.constexpr,
    GROUPS_STRIDE: gl.constexpr,
    ENCODING: gl.constexpr,
    TILE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    gating: gl.constexpr = ACTIVATION is not None
    height: gl.constexpr = TILE.rows
    width: gl.constexpr = TILE.columns
    depth: gl.constexpr = TILE.depth
    stages: gl.constexpr = TILE.stages
    first_column, first_row = gl.program_id(0) * width, gl.program_id(1) * height
    x = _make_stream(x, first_row, rows, X_STRIDE, height, depth, stages, False)
    codes = _make_stream(codes, first_column, COLUMNS, CODES_STRIDE, width, depth // 8, stages, gating)
    groups = _make_stream(groups, first_column, COLUMNS, GROUPS_STRIDE, width, TILE_GROUPS, stages, gating)
    column = weight_rows(first_column + gl.arange(0, width, gl.SliceLayout(0, _MMA)), COLUMNS, gating)
    scale = None if scales is None else gl.load(scales + column)[None, :]
    for step in gl.static_range(stages - 1):
        _fetch((codes, groups), step, STEPS)
    await_inputs(OVERLAP)
    for step in gl.static_range(stages - 1):
        _fetch((x,), step, STEPS)
        async_copy.commit_group()

    acc = gl.full([height, width], 0, gl.float32, _MMA)
    for step in range(STEPS):
        async_copy.wait_group(stages - 2)
        values = x[0].index(step % stages).load(gl.DotOperandLayout(0, _MMA, 2))
        words = codes[0].index(step % stages).load(gl.AutoLayout())
        weights = unpack_words(
            words, groups[0].index(step % stages).load(gl.AutoLayout()), ENCODING, values.dtype, True
        )
        weights = gl.set_auto_layout(weights.reshape(width, depth).permute(1, 0), gl.DotOperandLayout(1, _MMA, 2))
        acc = mma_v2(values, weights, acc)
        _fetch((x, codes, groups), step + stages - 1, STEPS)
        async_copy.commit_group()

    result = apply_row_scales(acc, scale, ENCODING, True).to(out.dtype.element_ty)
    if bias is not None:
        result = (result.to(gl.float32) + gl.load(bias + column)[None, :].to(gl.float32)).to(result.dtype)
    if gating:
        gates, values = gl.split(result.reshape(height, width // 2, 2))
        result = gl.convert_layout(gated(gates, values, ACTIVATION), _MMA)
    out_columns: gl.constexpr = COLUMNS // 2 if gating else COLUMNS
    row = first_row + gl.arange(0, height, gl.SliceLayout(1, _MMA))[:, None]
    lane = gl.program_id(0) * result.shape[1] + gl.arange(0, result.shape[1], gl.SliceLayout(0, _MMA))[None, :]
    gl.store(out + row * out_columns + lane, result, (row < rows) & (lane < out_columns))
