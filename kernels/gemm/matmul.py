"""The batch-invariant GEMM, x @ weight.T: a row's bits do not depend on the other rows.

The kernel has no split-K, so each output is one running sum in one order, whatever the tile. cuBLASLt and oneDNN choose
their order by the shape, so they are used only where a check at start finds that it is the same.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.activation import gate, gated
from ekiden.kernels.launch import await_inputs, launch_options

# Up to here a GEMM only streams its weights, which Triton does faster than cuBLASLt without split-K.
FEW_ROWS = 64
# The most rows for each of the kernel's tiles but the last.
_TILE_ROWS = 16, FEW_ROWS
FORMS = len(_TILE_ROWS) + 1
# oneDNN is called with no other counts of rows, so that each can be checked at start.
CPU_ROWS = 2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128
_FIXED_ROWS = (16,)
# About what memory could deliver while the kernel before a GEMM ends.
_PREFETCH_BYTES = 2**22
_LINE_BYTES = tl.constexpr(64)


class Tile(NamedTuple):
    """A GEMM's launch configuration. `rows`, `columns` and `depth` are the tile's M, N and K."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def matmul(
    x: torch.Tensor, weight: torch.Tensor, *, gating: bool = False, library: bool = False, form: int | None = None
) -> torch.Tensor:
    """Compute x @ weight.T, with SwiGLU fused if `gating`. `form` pins the kernel's tile.

    `library` leaves the tiling to cuBLASLt or oneDNN. That is faster, and allowed only as far as `library_rows` or
    `library_is_stable` says.
    """
    if x.is_cuda and not library:
        return matmul_triton(x, weight, gating, form=form)
    out = torch.mm(x, weight.T) if x.is_cuda else matmul_torch(x, weight, library)
    return gate(out) if gating else out


def matmul_in_float32(x: torch.Tensor, weight: torch.Tensor, form: int | None = None) -> torch.Tensor:
    """Compute x @ weight.T, and return the float32 accumulator without rounding it."""
    return matmul_triton(x, weight, dtype=torch.float32, form=form) if x.is_cuda else matmul_torch(x.float(), weight)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """Prepack a weight for `matmul`. On a CPU in float32, that makes a copy in oneDNN's layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight) if weight.is_cpu and weight.itemsize == 4 else weight


def library_rows(weight: torch.Tensor, row_counts: Iterable[int], gating: bool = False) -> frozenset[int]:
    """Find the row counts at which cuBLASLt, which is faster on many rows, gives exactly the Triton kernel's bits.

    This also sets torch's process-wide choice of cuBLASLt, without reduced-precision reductions.
    """
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    counts = sorted(row_counts)
    if not counts:
        return frozenset()
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(counts[-1], weight.shape[1], dtype=weight.dtype, device=weight.device, generator=generator)
    expected = matmul(x, weight, gating=gating)
    return frozenset(
        rows for rows in counts if torch.equal(matmul(x[:rows], weight, gating=gating, library=True), expected[:rows])
    )


def library_is_stable(weight: torch.Tensor) -> bool:
    """Whether oneDNN is batch-invariant over the counts in `CPU_ROWS`, which depends on CPU and version."""
    x = torch.randn(CPU_ROWS[-1], weight.shape[1], generator=torch.Generator().manual_seed(0))
    expected, shifted = _one_dnn(x, weight).roll(1, 0), x.roll(1, 0)
    return all(torch.equal(_one_dnn(shifted[:rows], weight), expected[:rows]) for rows in CPU_ROWS)


def matmul_torch(x: torch.Tensor, weight: torch.Tensor, library: bool = False) -> torch.Tensor:
    """Call oneDNN on padded pieces: of any count in `CPU_ROWS` with `library`, or else all of one shape."""
    weight_fp32, counts = weight if weight.is_mkldnn else weight.float(), CPU_ROWS if library else _FIXED_ROWS
    outputs = []
    for piece in x.float().split(counts[-1]):
        padding = counts[bisect_left(counts, len(piece))] - len(piece)
        padded = torch.cat([piece, piece.new_zeros(padding, piece.shape[1])]) if padding else piece.contiguous()
        outputs.append(_one_dnn(padded, weight_fp32)[: len(piece)])
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(x.dtype)


def _one_dnn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


@cache
def choose_tile(form: int, columns: int, item_bytes: int, device: torch.device) -> Tile:
    """Choose the tile, as tuned on an H100. A narrow weight needs narrow tiles to fill the SMs, so deep pipelines."""
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if not gpu or item_bytes == 4:
        return Tile(32, 64, 32, warps=4, stages=2)
    columns_per_sm = columns / gpu.multi_processor_count
    if form == FORMS - 1:
        tile = Tile(128, 128, 64, warps=8, stages=4)
    elif columns_per_sm > 64:
        tile = Tile(16, 64, 128, warps=4, stages=3) if form == 0 else Tile(64, 128, 64, warps=4, stages=3)
    elif columns_per_sm > 32:
        tile = Tile(16, 64, 128, warps=4, stages=6) if form == 0 else Tile(64, 32, 128, warps=4, stages=4)
    elif columns_per_sm < 4 and form == 0:
        tile = Tile(16, 16, 512, warps=2, stages=5)
    else:
        tile = Tile(16, 32, 256, warps=4, stages=6) if form == 0 else Tile(64, 32, 128, warps=4, stages=6)
    stage_bytes = (tile.rows + tile.columns) * tile.depth * item_bytes
    return tile._replace(stages=min(tile.stages, gpu.shared_memory_per_block_optin // stage_bytes))


def matmul_triton(
    x: torch.Tensor,
    weight: torch.Tensor,
    gating: bool = False,
    dtype: torch.dtype | None = None,
    form: int | None = None,
) -> torch.Tensor:
    rows, (columns, depth) = len(x), weight.shape
    tile = choose_tile(bisect_left(_TILE_ROWS, rows) if form is None else form, columns, x.itemsize, x.device)
    out = x.new_empty(rows, columns // 2 if gating else columns, dtype=dtype)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns)
    max_lines = min(_PREFETCH_BYTES // columns, depth * x.itemsize) // _LINE_BYTES.value
    prefetch_lines = next(count for count in (16, 8, 4, 2, 1, 0) if count <= max_lines)
    _matmul[grid](
        x, weight, out, rows, columns, depth, gating, tile.rows, tile.columns, tile.depth, prefetch_lines,
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATING: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    column = tl.minimum(tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), COLUMNS - 1)
    if GATING:  # Put each gate beside its value.
        column = column // 2 + column % 2 * (COLUMNS // 2)
    weight_rows = weight + column.to(tl.int64) * DEPTH
    if OVERLAP and PREFETCH_LINES:
        lines = weight_rows.to(tl.int64)[:, None] + tl.arange(0, PREFETCH_LINES)[None, :] * _LINE_BYTES
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
    await_inputs(OVERLAP)

    depth = tl.arange(0, TILE_DEPTH)
    x_ptrs = x + row * DEPTH + depth[None, :]
    weight_ptrs = weight_rows[None, :] + depth[:, None]
    acc = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH == 0:
            a, b = tl.load(x_ptrs + start, row < rows, other=0.0), tl.load(weight_ptrs + start)
        else:
            mask = start + depth < DEPTH
            a = tl.load(x_ptrs + start, (row < rows) & mask[None, :], other=0.0)
            b = tl.load(weight_ptrs + start, mask[:, None], other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")

    result = acc.to(out.dtype.element_ty)
    if GATING:
        gates, values = tl.split(tl.reshape(result, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        result = gated(gates, values)
    width: tl.constexpr = COLUMNS // 2 if GATING else COLUMNS
    offsets = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row * width + offsets, result, (row < rows) & (offsets < width))
