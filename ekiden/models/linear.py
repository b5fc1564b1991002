"""Linear layers, on weights in any format, of which a rank may keep some rows or some columns."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import gate
from ekiden.kernels.general_matmul import general_matmul, kernel_is_sound
from ekiden.kernels.matmul import library_is_stable, library_rows, matmul, pack
from ekiden.kernels.quantized import FP8_BLOCK, NVFP4_GROUP, Matrix, Quantized
from ekiden.kernels.routing import Routes
from ekiden.models.parts import Part
from ekiden.models.weights import Weights

_FP8 = torch.float8_e4m3fn


class Linear:
    """With `gating`, the first half of the outputs gates the second."""

    def __init__(self, weight: Matrix, bias: torch.Tensor | None = None, gating: bool = False) -> None:
        self.weight = weight if isinstance(weight, Quantized) else pack(weight)
        self._bias, self._gating = bias, gating
        self.library_rows: Collection[int] = ()

    @classmethod
    def fused(cls, weights: Weights, modules: Mapping[str, Part], bias: bool = False, gating: bool = False) -> "Linear":
        """Several of the checkpoint's projections as one."""
        weight, biases = take_matrix(weights, modules), None
        if bias:
            biases = weights.take({f"{name}.bias": Part(part.shape[:1], part.rows) for name, part in modules.items()})
        # Where the ranks' products are added up, only the first adds the bias.
        later = any(part.columns and part.columns.start for part in modules.values())
        return cls(weight, None if later else biases, gating)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._bias is None:
            return self._multiply(x, self._gating)
        out = self._multiply(x, False).add_(self._bias)
        return gate(out) if self._gating else out

    def check(self, dtype: torch.dtype) -> None:
        if isinstance(self.weight, Quantized):
            check_kernel(self.weight, dtype, self._gating and self._bias is None)

    def _multiply(self, x: torch.Tensor, gating: bool) -> torch.Tensor:
        weight = self.weight
        if isinstance(weight, Quantized):
            if x.is_cuda:
                return general_matmul(x, weight, gating)
            weight = pack(weight.unpack())
        return matmul(x, weight, gating=gating, library=x.shape[0] in self.library_rows)


def check_kernel(
    weight: Matrix, dtype: torch.dtype, gating: bool, routes: Routes | None = None, by_token: bool = True
) -> None:
    if not kernel_is_sound(weight, dtype, gating, routes, by_token):
        raise StartupError(
            f"on this GPU and Triton, the product with a {tuple(weight.shape)} matrix of quantised weights or experts "
            "is wrong, or its bits depend on the batch"
        )


def prefer_library(linears: Iterable[Linear], row_counts: range) -> int:
    """Use the matrix library at these row counts where it keeps bits stable. Returns how many shapes it fails."""
    agreed: dict[torch.Size, Collection[int]] = {}
    for linear in linears:
        weight, shape = linear.weight, linear.weight.shape
        if isinstance(weight, Quantized) and weight.codes.is_cuda:
            continue
        if shape not in agreed:
            weight = pack(weight.unpack()) if isinstance(weight, Quantized) else weight
            if weight.is_cuda:
                agreed[shape] = library_rows(weight, row_counts)
                if len(agreed[shape]) < len(row_counts):
                    linear(weight.new_zeros(row_counts[0], shape[1]))  # Compiles what runs in its place.
            else:
                agreed[shape] = row_counts if library_is_stable(weight) else ()
        linear.library_rows = agreed[shape]
    return sum(len(rows) < len(row_counts) for rows in agreed.values())


def take_matrix(weights: Weights, modules: Mapping[str, Part], for_kernel: bool = True) -> Matrix:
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
        return weights.take(parts, dtype is _FP8, dtype, spreads=for_kernel and dtype is torch.uint8)

    def by_rows(tensor: str, whole: bool) -> torch.Tensor:
        parts = {
            f"{name}.{tensor}": Part((1 if whole else part.shape[0], 1), part.kept_rows, None, part.shape[0] ** whole)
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


def _narrow(part: Part, unit: int, stretch: int) -> Part:
    """The same part of a tensor that has one value for each `unit` columns and `stretch` rows."""
    rows, columns = part.shape
    kept = part.columns and range(part.columns.start // unit, -(-part.columns.stop // unit))
    shape = -(-rows // (stretch or 1)), -(-columns // unit)
    return replace(part, shape=shape, rows=part.kept_rows, columns=kept, stretch=stretch)
