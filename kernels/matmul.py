"""x @ weight.T, where a row's bits do not depend on the other rows.

The kernel never splits the inner dimension, so each output is one running sum in one order, whatever the tile.
Libraries choose their order by the shape, so they are used only where a check at start finds that it is the same.
"""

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
_FIXED_ROWS = 16
# About what memory could deliver while the kernel before a product ends.
_EARLY_BYTES = 2**22
_LINE_BYTES = tl.constexpr(64)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def matmul(x: torch.Tensor, weight: torch.Tensor, *, gating: bool = False, library: bool = False) -> torch.Tensor:
    """`gating` applies `gate` to the product. `library` hands all the rows to cuBLASLt or oneDNN at once, which is
    faster, and allowed only as far as `library_rows` or `library_is_stable` says."""
    if x.is_cuda and not library:
        return matmul_triton(x, weight, gating)
    product = torch.mm(x, weight.T) if x.is_cuda else matmul_torch(x, weight, library)
    return gate(product) if gating else product


def matmul_in_float32(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The sums, before they would be rounded to a narrow type."""
    return matmul_triton(x, weight, dtype=torch.float32) if x.is_cuda else matmul_torch(x.float(), weight)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """The form in which `matmul` wants a weight. On a CPU in float32, that is a copy in oneDNN's own layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight) if weight.is_cpu and weight.itemsize == 4 else weight


def library_rows(weight: torch.Tensor, row_counts: Iterable[int]) -> frozenset[int]:
    """The row counts at which cuBLASLt, which is faster on many rows, gives exactly the Triton kernel's bits."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    counts = sorted(row_counts)
    if not counts:
        return frozenset()
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(counts[-1], weight.shape[1], dtype=weight.dtype, device=weight.device, generator=generator)
    ours = matmul_triton(x, weight)
    return frozenset(rows for rows in counts if torch.equal(torch.mm(x[:rows], weight.T), ours[:rows]))


def library_is_stable(weight: torch.Tensor) -> bool:
    """Whether oneDNN gives a row the same bits among any number of others, which depends on the CPU and the version."""
    x = torch.randn(160, weight.shape[1], generator=torch.Generator().manual_seed(0))
    whole = matmul_torch(x, weight, library=True)
    return all(torch.equal(matmul_torch(x[7:end], weight, library=True), whole[7:end]) for end in (8, 10, 12, 24, 72))


def matmul_torch(x: torch.Tensor, weight: torch.Tensor, library: bool = False) -> torch.Tensor:
    """Without `library`, every call of oneDNN has the same shape. With it, a lone row is still not left alone."""
    rows, wide = x.shape[0], weight if weight.is_mkldnn else weight.float()
    if library:
        return _one_dnn(x, wide) if rows > 1 else _one_dnn(torch.cat([x, x]), wide)[:1]
    padded = torch.nn.functional.pad(x.float(), (0, 0, 0, -rows % _FIXED_ROWS))
    return torch.cat([_one_dnn(tile, wide) for tile in padded.split(_FIXED_ROWS)])[:rows].to(x.dtype)


def _one_dnn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


@cache
def choose_tile(rows: int, columns: int, item_bytes: int, device: torch.device) -> Tile:
    """Tuned on an H100. A narrow weight needs narrow tiles to reach every multiprocessor, and so deep pipelines."""
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if not gpu or item_bytes == 4:
        return Tile(32, 64, 32, warps=4, stages=2)
    share = columns / gpu.multi_processor_count
    if rows > FEW_ROWS:
        tile = Tile(128, 128, 64, warps=8, stages=4)
    elif share > 64:
        tile = Tile(16, 64, 128, warps=4, stages=3) if rows <= 16 else Tile(64, 128, 64, warps=4, stages=3)
    elif share > 32:
        tile = Tile(16, 64, 128, warps=4, stages=6) if rows <= 16 else Tile(64, 32, 128, warps=4, stages=4)
    elif share < 4 and rows <= 16:
        tile = Tile(16, 16, 512, warps=2, stages=5)
    else:
        tile = Tile(16, 32, 256, warps=4, stages=6) if rows <= 16 else Tile(64, 32, 128, warps=4, stages=6)
    stage_bytes = (tile.rows + tile.columns) * tile.depth * item_bytes
    return tile._replace(stages=min(tile.stages, gpu.shared_memory_per_block_optin // stage_bytes))


def matmul_triton(
    x: torch.Tensor, weight: torch.Tensor, gating: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    rows, (columns, depth) = len(x), weight.shape
    tile = choose_tile(rows, columns, x.itemsize, x.device)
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
