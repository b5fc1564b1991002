"""Linear layers on plain or quantised weights, which tensor parallelism may shard by rows or by columns."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import gate
from ekiden.kernels.gemm.grouped import HEIGHTS, grouped_gemm, is_accurate
from ekiden.kernels.gemm.matmul import FORMS, library_is_stable, library_rows, matmul, pack
from ekiden.kernels.gemm.quantized import FP8_BLOCK, NVFP4_GROUP, Matrix, Quantized
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights

_FP8 = torch.float8_e4m3fn
_ANY_ROWS = range(2**31)


class Forms(NamedTuple):
    """The forms of its GEMM that a layer may use."""

    pinned: int | None = None  # The Triton kernel's only allowed form, if it is pinned.
    library_rows: Collection[int] = ()  # The row counts that go to cuBLASLt or oneDNN.


class Linear:
    """A linear layer. With `gating` it applies SwiGLU: the first half of the outputs gates the second."""

    def __init__(self, weight: Matrix, bias: torch.Tensor | None = None, gating: bool = False) -> None:
        self.weight = weight if isinstance(weight, Quantized) else pack(weight)
        self._bias, self._gating = bias, gating
        self.forms = Forms()

    @classmethod
    def fused(
        cls, weights: Weights, modules: Mapping[str, Shard], bias: bool = False, gating: bool = False
    ) -> "Linear":
        """Load several of the checkpoint's projections as one GEMM."""
        weight, biases = take_matrix(weights, modules), None
        if bias:
            biases = weights.take(
                {f"{name}.bias": Shard(shard.shape[:1], shard.rows) for name, shard in modules.items()}
            )
        # Where an all-reduce sums the ranks' outputs, only the first rank adds the bias.
        skips_bias = any(shard.columns and shard.columns.start for shard in modules.values())
        return cls(weight, None if skips_bias else biases, gating)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._bias is None:
            return self._gemm(x, self._gating)
        out = self._gemm(x, False).add_(self._bias)
        return gate(out) if self._gating else out

    def _gemm(self, x: torch.Tensor, gating: bool) -> torch.Tensor:
        weight, (form, library_rows) = self.weight, self.forms
        if isinstance(weight, Quantized):
            if x.is_cuda:
                return grouped_gemm(x, weight, gating, height=form)
            weight = pack(weight.unpack())
        return matmul(x, weight, gating=gating, library=x.shape[0] in library_rows, form=form)

    @property
    def kernel(self) -> str:
        """The name of this layer's GEMM. Layers with the same name run the same compiled code."""
        weight = self.weight
        kind = f"{weight.format} " if isinstance(weight, Quantized) else ""
        return f"the {'gated ' * self._fuses_gate}GEMM with a {kind}{weight.shape[0]}x{weight.shape[1]} weight"

    @property
    def _fuses_gate(self) -> bool:
        return self._gating and self._bias is None

    def find_forms(self, dtype: torch.dtype, row_counts: range) -> tuple[Forms, bool]:
        """Check every form that these row counts could use. Returns those to use, and whether all have passed."""
        weight, gating = self.weight, self._fuses_gate
        device = (weight.codes if isinstance(weight, Quantized) else weight).device
        if device.type == "cpu":  # Only in float32 is the library any faster.
            if dtype.itemsize < 4:
                return Forms(), True
            stable = library_is_stable(pack(weight.unpack()) if isinstance(weight, Quantized) else weight)
            return Forms(None, _ANY_ROWS if stable else ()), stable
        x = sample_rows(weight.shape, dtype, device)
        if isinstance(weight, Quantized):
            form = pin_form(self.kernel, lambda x, form: grouped_gemm(x, weight, gating, height=form), HEIGHTS, x)
            check_accuracy(self.kernel, weight, x[0], grouped_gemm(x, weight, gating, height=form)[0], gating)
            return Forms(form), form is None
        form = pin_form(self.kernel, lambda x, form: matmul(x, weight, gating=gating, form=form), FORMS, x)
        candidates = row_counts if dtype.itemsize == 2 else ()
        agreed = library_rows(weight, candidates, gating)
        return Forms(form, agreed), form is None and len(agreed) == len(candidates)


def choose_forms(linears: Iterable[Linear], dtype: torch.dtype, row_counts: range) -> list[str]:
    """Let each layer use the forms that are batch-invariant here. Returns the GEMMs that need a slower form."""
    found: dict[str, tuple[Forms, bool]] = {}
    for linear in linears:
        if linear.kernel not in found:
            found[linear.kernel] = linear.find_forms(dtype, row_counts)
        linear.forms = found[linear.kernel][0]
    return [kernel for kernel, (_, passed) in found.items() if not passed]


def check_accuracy(
    kernel: str, weight: Matrix, x: torch.Tensor, out: torch.Tensor, gating: bool, experts: int = 1
) -> None:
    """Refuse to start if the grouped GEMM's output row is far from the torch form's."""
    if not is_accurate(weight, x, out, gating, experts):
        raise StartupError(f"on this GPU, Triton miscompiles {kernel}: install another version")


def take_matrix(weights: Weights, modules: Mapping[str, Shard], for_kernel: bool = True) -> Matrix:
    """Take these modules' weights, concatenated along their rows.

    Quantised weights stay packed: in the GEMM kernel's layout with `for_kernel`, or else only for `unpack`.
    """
    weights.matrices.append(modules)
    first, *others = modules
    quant = weights.formats(first)
    if other := next((name for name in others if weights.formats(name) != quant), None):
        raise StartupError(f"{first} and {other} run as one matrix, so they must be quantised alike")
    if not quant:
        return weights.take({f"{name}.weight": shard for name, shard in modules.items()})

    def take_packed(tensor: str, unit: int, dtype: torch.dtype, row_repeat: int = 0) -> torch.Tensor:
        shards = {f"{name}.{tensor}": _packed_shard(shard, unit, row_repeat) for name, shard in modules.items()}
        return weights.take(shards, dtype is _FP8, dtype, swizzled=for_kernel and dtype is torch.uint8)

    def take_row_scales(tensor: str, per_tensor: bool) -> torch.Tensor:
        shards = {
            f"{name}.{tensor}": Shard(
                (1 if per_tensor else shard.shape[0], 1), shard.kept_rows, None, shard.shape[0] ** per_tensor
            )
            for name, shard in modules.items()
        }
        return weights.take(shards, dtype=torch.float32)

    unit = {"nvfp4": NVFP4_GROUP, "fp8 by block": FP8_BLOCK}.get(quant.kind, 1)
    if (width := modules[first].kept_shape[1]) % unit and (quant.kind == "nvfp4" or width != modules[first].shape[1]):
        raise StartupError(
            f"{first} has a scale for each {unit} columns, and with --tp {weights.ranks.size} a rank has {width}"
        )
    if quant.kind == "nvfp4":
        codes, groups = take_packed(quant.codes, 2, torch.uint8), take_packed(quant.scale, unit, _FP8)
        return Quantized(codes, groups, take_row_scales(quant.tensor_scale, True), quant.divides)
    codes = take_packed(quant.codes, 1, _FP8)
    if quant.kind == "fp8 by block":  # Each row gets its block's scales, so matrices can be joined and cut at any row.
        return Quantized(codes, take_packed(quant.scale, unit, torch.float32, FP8_BLOCK), None)
    return Quantized(codes, None, take_row_scales(quant.scale, quant.kind == "fp8 by tensor"))


def _packed_shard(shard: Shard, unit: int, row_repeat: int) -> Shard:
    """Map a weight's shard to that of a tensor with one value for each `unit` columns and `row_repeat` rows."""
    rows, columns = shard.shape
    kept = shard.columns and range(shard.columns.start // unit, -(-shard.columns.stop // unit))
    shape = -(-rows // (row_repeat or 1)), -(-columns // unit)
    return replace(shard, shape=shape, rows=shard.kept_rows, columns=kept, row_repeat=row_repeat)
