"""x @ weight.T by the Triton kernel or by a library: cuBLASLt and PyTorch's FP8 GEMM on a GPU, and oneDNN on a CPU.

A library chooses its order of summation by the shape, so it is used only where a check at start finds that a row's bits
do not depend on the batch.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import torch

from ekiden.kernels.activation import add_bias, gate, gate_torch
from ekiden.kernels.fp8 import Fp8Rows, Rows
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.quantized import Matrix, Quantized
from ekiden.kernels.launch import is_hopper

# Up to here a GEMM only streams its weights, which Triton does faster than cuBLASLt without split-K.
FEW_ROWS = 64
# oneDNN is called with no other counts of rows, so that each can be checked at start.
CPU_ROWS = 2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128
_FIXED_ROWS = (16,)
# Without split-K, cuBLASLt can take several times as long as the kernel on fewer columns.
_LEAST_LIBRARY_COLUMNS = 128
_LEAST_CUDA_FOR_BLOCKS = 12, 9
# With block scales split-K cannot be forbidden, and cuBLASLt takes it for up to about half as many outputs.
_LEAST_OUTPUTS_FOR_BLOCKS = 2**18


def matmul(
    x: Rows,
    weight: Matrix,
    *,
    bias: torch.Tensor | None = None,
    gating: bool = False,
    library: bool = False,
    form: int | None = None,
) -> torch.Tensor:
    """Compute x @ weight.T, and then add a `bias` or, if `gating`, apply SwiGLU. `form` pins the tile's height.

    `library` leaves the tiling to the library. That is faster, and allowed only as far as `library_rows` or
    `library_is_stable` says.
    """
    if not x.is_cuda:
        out = matmul_torch(x, pack(weight.float()) if isinstance(weight, Quantized) else weight, library)
    elif not library:
        return gemm(x, weight, gating, height=form, bias=bias)
    elif isinstance(x, Fp8Rows):
        assert isinstance(weight, Quantized)
        out = _scaled_mm(x, weight)
    else:
        assert isinstance(weight, torch.Tensor)
        out = torch.mm(x, weight.T)
    return gate(out) if gating else out if bias is None else add_bias(out, bias)


def _scaled_mm(x: Fp8Rows, weight: Quantized) -> torch.Tensor:
    """PyTorch's FP8 GEMM. With block scales it takes those of `x` column-major, and its rows in fours."""
    if weight.block_scales is not None:
        scales = x.scales.T.contiguous().T, weight.block_scales.T
        return torch._scaled_mm(x.codes, weight.codes.T, *scales, out_dtype=x.dtype)
    assert weight.row_scales is not None
    scales = x.scales, weight.row_scales.view(1, -1)
    return torch._scaled_mm(x.codes, weight.codes.T, *scales, out_dtype=x.dtype, use_fast_accum=True)


def matmul_slices(
    x: Rows, weight: Matrix, slices: int, *, library: bool = False, form: int | None = None
) -> torch.Tensor:
    """On a GPU, multiply each slice of the inner dimension by itself, into [slices, rows, columns]."""
    if not library:
        return gemm(x, weight, height=form, slices=slices)
    assert isinstance(x, torch.Tensor)
    assert isinstance(weight, torch.Tensor)
    return torch.bmm(x.unflatten(1, (slices, -1)).transpose(0, 1), weight.unflatten(1, (slices, -1)).permute(1, 2, 0))


def matmul_in_float32(x: torch.Tensor, weight: torch.Tensor, form: int | None = None) -> torch.Tensor:
    """Compute x @ weight.T, and return the float32 accumulator without rounding it."""
    return gemm(x, weight, height=form, dtype=torch.float32) if x.is_cuda else matmul_torch(x.float(), weight)


def matmul_by_head(x: torch.Tensor, weight: torch.Tensor, form: int | None = None) -> torch.Tensor:
    """Multiply [tokens, heads, depth] by the heads' weights, which lie end to end, into [tokens, heads, columns]."""
    tokens, heads, _ = x.shape
    if x.is_cuda:
        return gemm(x.flatten(0, 1), weight, height=form, heads=heads).view(tokens, heads, -1)
    return torch.stack(list(map(matmul_torch, x.unbind(1), weight.chunk(heads))), dim=1)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """Prepack a weight for `matmul`. On a CPU in float32, that makes a copy in oneDNN's layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight) if weight.is_cpu and weight.itemsize == 4 else weight


def is_accurate(weight: Matrix, x: Rows, out: torch.Tensor, gating: bool, experts: int = 1) -> bool:
    """Whether the kernel's row `out` is close to the torch form's for the first row of `x` and the first expert."""
    count = min(64, len(out))
    parts = [weight[start : start + count] for start in ((0, weight.shape[0] // experts // 2) if gating else (0,))]
    projected = (torch.cat([part.float() for part in parts]) * x[:1].float()).sum(dim=1)
    expected = gate_torch(projected) if gating else projected
    return bool((out[:count] - expected).norm() <= 0.05 * expected.norm())


def has_gpu_library(weight: Matrix, dtype: torch.dtype) -> bool:
    """Whether a library multiplies by such a weight, and is worth trying. Its fast kernels need aligned rows."""
    is_aligned = not any(size % (16 if isinstance(weight, Quantized) else 8) for size in weight.shape)
    if not isinstance(weight, Quantized):
        return is_aligned and dtype.itemsize == 2 and len(weight) >= _LEAST_LIBRARY_COLUMNS
    by_row = weight.activations is not None and not weight.activations.by_group and weight.group_scales is None
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    by_block = weight.block_scales is not None and cuda >= _LEAST_CUDA_FOR_BLOCKS
    return is_aligned and (by_row or by_block) and is_hopper(weight.device) and dtype is torch.bfloat16


def rows_worth_trying(weight: Matrix, dtype: torch.dtype, row_counts: range) -> list[int]:
    """The row counts at which a library should have the kernel's bits on a GPU."""
    has_blocks = isinstance(weight, Quantized) and weight.block_scales is not None
    counts = row_counts if has_gpu_library(weight, dtype) else ()
    return [rows for rows in counts if rows * weight.shape[0] >= has_blocks * _LEAST_OUTPUTS_FOR_BLOCKS]


def library_rows(
    run: Callable[[torch.Tensor, bool], torch.Tensor], weight: Matrix, dtype: torch.dtype, row_counts: Iterable[int]
) -> frozenset[int]:
    """Find the row counts at which the library, which is faster on many rows, gives exactly the Triton kernel's bits.

    `run(x, library)` multiplies by `weight`. This also sets torch's process-wide choice of cuBLASLt, without
    reduced-precision reductions.
    """
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    # With the most rows first, the other outputs fit into its memory. The allocator would keep each growing one.
    counts = sorted(row_counts, reverse=True)
    if not counts:
        return frozenset()
    generator = torch.Generator(weight.device).manual_seed(0)
    noise = torch.randn(counts[0], weight.shape[1], dtype=dtype, device=weight.device, generator=generator)
    expected = run(noise, False)
    return frozenset(rows for rows in counts if torch.equal(run(noise[:rows], True), expected[:rows]))


def library_is_stable(weight: torch.Tensor) -> bool:
    """Whether oneDNN is batch-invariant over the counts in `CPU_ROWS`, which depends on CPU and version."""
    x = torch.randn(CPU_ROWS[-1], weight.shape[1], generator=torch.Generator().manual_seed(0))
    expected, shifted = _one_dnn(x, weight).roll(1, 0), x.roll(1, 0)
    return all(torch.equal(_one_dnn(shifted[:rows], weight), expected[:rows]) for rows in CPU_ROWS)


def matmul_torch(x: Rows, weight: torch.Tensor, library: bool = False) -> torch.Tensor:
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
