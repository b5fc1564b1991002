"""Linear layers, on weights in any format, of which a rank may keep some rows or some columns."""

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

    pinned: int | None = None  # The only one of the Triton kernel's.
    library_rows: Collection[int] = ()  # The row counts that go to cuBLASLt or oneDNN.


class Linear:
    """With `gating`, the first half of the outputs gates the second."""

    def __init__(self, weight: Matrix, bias: torch.Tensor | None = None, gating: bool = False) -> None:
        self.weight = weight if isinstance(weight, Quantized) else pack(weight)
        self._bias, self._gating = bias, gating
        self.forms = Forms()

    @classmethod
    def fused(
        cls, weights: Weights, modules: Mapping[str, Shard], bias: bool = False, gating: bool = False
    ) -> "Linear":
        """Several of the checkpoint's projections as one."""
        weight, biases = take_matrix(weights, modules), None
        if bias:
            biases = weights.take({f"{name}.bias": Shard(part.shape[:1], part.rows) for name, part in modules.items()})
        # Where the ranks' products are added up, only the first adds the bias.
        later = any(part.columns and part.columns.start for part in modules.values())
        return cls(weight, None if later else biases, gating)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._bias is None:
            return self._multiply(x, self._gating)
        out = self._multiply(x, False).add_(self._bias)
        return gate(out) if self._gating else out

    def _multiply(self, x: torch.Tensor, gating: bool) -> torch.Tensor:
        weight, (form, library_rows) = self.weight, self.forms
        if isinstance(weight, Quantized):
            if x.is_cuda:
                return grouped_gemm(x, weight, gating, height=form)
            weight = pack(weight.unpack())
        return matmul(x, weight, gating=gating, library=x.shape[0] in library_rows, form=form)

    @property
    def kernel(self) -> str:
        """Names its GEMM. Layers with the same name run the same compiled code."""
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
        wanted = row_counts if dtype.itemsize == 2 else ()
        agreed = library_rows(weight, wanted, gating)
        return Forms(form, agreed), form is None and len(agreed) == len(wanted)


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
    if not is_accurate(weight, x, out, gating, experts):
        raise StartupError(f"on this GPU, Triton miscompiles {kernel}: install another version")


def take_matrix(weights: Weights, modules: Mapping[str, Shard], for_kernel: bool = True) -> Matrix:
    """The weights of these modules, joined along their rows. They stay packed, `for_kernel` or for `unpack`."""
    weights.matrices.append(modules)
    first, *others = modules
    own = weights.formats(first)
    if other := next((name for name in others if weights.formats(name) != own), None):
        raise StartupError(f"{first} and {other} run as one matrix, so they must be quantised alike")
    if not own:
        return weights.take({f"{name}.weight": part for name, part in modules.items()})

    def by_columns(tensor: str, unit: int, dtype: torch.dtype, stretch: int = 0) -> torch.Tensor:
        parts = {f"{name}.{tensor}": _narrow(part, unit, stretch) for name, part in modules.items()}
        return weights.take(parts, dtype is _FP8, dtype, swizzled=for_kernel and dtype is torch.uint8)

    def by_rows(tensor: str, whole: bool) -> torch.Tensor:
        parts = {
            f"{name}.{tensor}": Shard((1 if whole else part.shape[0], 1), part.kept_rows, None, part.shape[0] ** whole)
            for name, part in modules.items()
        }
        return weights.take(parts, dtype=torch.float32)

    unit = {"nvfp4": NVFP4_GROUP, "fp8 by block": FP8_BLOCK}.get(own.kind, 1)
    if (width := modules[first].kept_shape[1]) % unit and (own.kind == "nvfp4" or width != modules[first].shape[1]):
        raise StartupError(
            f"{first} has a scale for each {unit} columns, and with --tp {weights.ranks.size} a rank has {width}"
        )
    if own.kind == "nvfp4":
        codes, groups = by_columns(own.codes, 2, torch.uint8), by_columns(own.scale, unit, _FP8)
        return Quantized(codes, groups, by_rows(own.tensor_scale, True), own.divides)
    codes = by_columns(own.codes, 1, _FP8)
    if own.kind == "fp8 by block":  # Each row gets its block's scales, so matrices can be joined and cut at any row.
        return Quantized(codes, by_columns(own.scale, unit, torch.float32, FP8_BLOCK), None)
    return Quantized(codes, None, by_rows(own.scale, own.kind == "fp8 by tensor"))


def _narrow(part: Shard, unit: int, stretch: int) -> Shard:
    """The same part of a tensor that has one value for each `unit` columns and `stretch` rows."""
    rows, columns = part.shape
    kept = part.columns and range(part.columns.start // unit, -(-part.columns.stop // unit))
    shape = -(-rows // (stretch or 1)), -(-columns // unit)
    return replace(part, shape=shape, rows=part.kept_rows, columns=kept, stretch=stretch)
