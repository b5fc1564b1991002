"""x @ weight.T, where a row's bits do not depend on the other rows.

The kernel never splits the inner dimension, so each output is one running sum in one order, whatever the tile.
Libraries choose their order by the shape, so they are used only where a check at start finds that it is the same.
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

# Up to here a product only streams its weights, which Triton does faster than cuBLASLt without split-K.
FEW_ROWS = 64
# The most rows for each of the kernel's tiles but the last.
_TILE_ROWS = 16, FEW_ROWS
FORMS = len(_TILE_ROWS) + 1
# oneDNN is called with no other counts of rows, so that each can be checked at start.
CPU_ROWS = 2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128
_FIXED_ROWS = (16,)
# About what memory could deliver while the kernel before a product ends.
_EARLY_BYTES = 2**22
_LINE_BYTES = tl.constexpr(64)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def matmul(
    x: torch.Tensor, weight: torch.Tensor, *, gating: bool = False, library: bool = False, form: int | None = None
) -> torch.Tensor:
    """Multiply, and with `gating` apply `gate` to the product. `form` pins the kernel's tile.

    `library` leaves the tiling to cuBLASLt or oneDNN. That is faster, and allowed only as far as `library_rows` or
    `library_is_stable` says.
    """
    if x.is_cuda and not library:
        return matmul_triton(x, weight, gating, form=form)
    product = torch.mm(x, weight.T) if x.is_cuda else matmul_torch(x, weight, library)
    return gate(product) if gating else product


def matmul_in_float32(x: torch.Tensor, weight: torch.Tensor, form: int | None = None) -> torch.Tensor:
    """The sums, before they would be rounded to a narrow type."""
    return matmul_triton(x, weight, dtype=torch.float32, form=form) if x.is_cuda else matmul_torch(x.float(), weight)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """The form in which `matmul` wants a weight. On a CPU in float32, that is a copy in oneDNN's own layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight) if weight.is_cpu and weight.itemsize == 4 else weight


def library_rows(weight: torch.Tensor, row_counts: Iterable[int], gating: bool = False) -> frozenset[int]:
    """The row counts at which cuBLASLt, which is faster on many rows, gives exactly the Triton kernel's bits."""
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
    """Whether oneDNN gives a row the same bits at every count of `CPU_ROWS`, which depends on CPU and version."""
    x = torch.randn(CPU_ROWS[-1], weight.shape[1], generator=torch.Generator().manual_seed(0))
    expected, shifted = _one_dnn(x, weight).roll(1, 0), x.roll(1, 0)
    return all(torch.equal(_one_dnn(shifted[:rows], weight), expected[:rows]) for rows in CPU_ROWS)


def matmul_torch(x: torch.Tensor, weight: torch.Tensor, library: bool = False) -> torch.Tensor:
    """Call oneDNN on padded pieces: of any count in `CPU_ROWS` with `library`, or else all of one shape."""
    wide, counts = weight if weight.is_mkldnn else weight.float(), CPU_ROWS if library else _FIXED_ROWS
    products = []
    for piece in x.float().split(counts[-1]):
        padding = counts[bisect_left(counts, len(piece))] - len(piece)
        padded = torch.cat([piece, piece.new_zeros(padding, piece.shape[1])]) if padding else piece.contiguous()
        products.append(_one_dnn(padded, wide)[: len(piece)])
    return (products[0] if len(products) == 1 else torch.cat(products)).to(x.dtype)


def _one_dnn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


@cache
def choose_tile(form: int, columns: int, item_bytes: int, device: torch.device) -> Tile:
    """Tuned on an H100. A narrow weight needs narrow tiles to reach every multiprocessor, and so deep pipelines."""
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if not gpu or item_bytes == 4:
        return Tile(32, 64, 32, warps=4, stages=2)
    share = columns / gpu.multi_processor_count
    if form == FORMS - 1:
        tile = Tile(128, 128, 64, warps=8, stages=4)
    elif share > 64:
        tile = Tile(16, 64, 128, warps=4, stages=3) if form == 0 else Tile(64, 128, 64, warps=4, stages=3)
    elif share > 32:
        tile = Tile(16, 64, 128, warps=4, stages=6) if form == 0 else Tile(64, 32, 128, warps=4, stages=4)
    elif share < 4 and form == 0:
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
    most_lines = min(_EARLY_BYTES // columns, depth * x.itemsize) // _LINE_BYTES.value
    early_lines = next(count for count in (16, 8, 4, 2, 1, 0) if count <= most_lines)
    _matmul[grid](
        x, weight, out, rows, columns, depth, gating, tile.rows, tile.columns, tile.depth, early_lines,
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
    EARLY_LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    column = tl.minimum(tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), COLUMNS - 1)
    if GATING:  # Put each gate beside its value.
        column = column // 2 + column % 2 * (COLUMNS // 2)
    weight_rows = weight + column.to(tl.int64) * DEPTH
    if OVERLAP and EARLY_LINES:
        lines = weight_rows.to(tl.int64)[:, None] + tl.arange(0, EARLY_LINES)[None, :] * _LINE_BYTES
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
    await_inputs(OVERLAP)

    depth = tl.arange(0, TILE_DEPTH)
    left = x + row * DEPTH + depth[None, :]
    right = weight_rows[None, :] + depth[:, None]
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH == 0:
            a, b = tl.load(left + start, row < rows, other=0.0), tl.load(right + start)
        else:
            inside = start + depth < DEPTH
            a = tl.load(left + start, (row < rows) & inside[None, :], other=0.0)
            b = tl.load(right + start, inside[:, None], other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")

    result = total.to(out.dtype.element_ty)
    if GATING:
        gates, values = tl.split(tl.reshape(result, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        result = gated(gates, values)
    width: tl.constexpr = COLUMNS // 2 if GATING else COLUMNS
    at = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row * width + at, result, (row < rows) & (at < width))
