"""Linear layers on plain or quantised weights, which tensor parallelism may shard by rows or by columns."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import add_bias
from ekiden.kernels.fp8 import Rows, Scaling, quantize, quantize_slices, unquantized
from ekiden.kernels.gemm.matmul import (
    has_gpu_library,
    is_accurate,
    library_is_stable,
    library_rows,
    matmul,
    matmul_by_head,
    matmul_slices,
    pack,
    rows_worth_trying,
)
from ekiden.kernels.gemm.quantized import Matrix, Quantized, activations_of, split_columns
from ekiden.kernels.gemm.tiles import HEIGHTS
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.matrices import take_matrix
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights

_ANY_ROWS = range(2**31)


class Forms(NamedTuple):
    """The forms of its GEMM that a layer may use."""

    pinned: int | None = None  # The Triton kernel's only allowed form, if it is pinned.
    library_rows: Collection[int] = ()  # The row counts that go to cuBLASLt or oneDNN.


class Linear:
    """A linear layer. With `gating` it applies SwiGLU: the first half of the outputs gates the second."""

    def __init__(self, weight: Matrix, bias: torch.Tensor | None = None, gating: bool = False) -> None:
        self.weight = weight if isinstance(weight, Quantized) else pack(weight)
        self.width, self.scaling, self.forms = weight.shape[0], activations_of(weight), Forms()
        self._bias, self._gating = bias, gating
        # After an FP8 GEMM, the gate is fused with the quantisation for the next.
        self._fuses_gate = gating and bias is None and not self.scaling

    @classmethod
    def fused(
        cls, weights: Weights, modules: Mapping[str, Shard], bias: bool = False, gating: bool = False
    ) -> "Linear":
        """Load several of the checkpoint's projections as one GEMM."""
        weight = take_matrix(weights, modules)
        biases = {f"{name}.bias": Shard(shard.shape[:1], shard.rows) for name, shard in modules.items()}
        return cls(weight, weights.take(biases) if bias else None, gating)

    def __call__(self, x: Rows) -> torch.Tensor:
        return unquantized(self.feed(x, None))

    def feed(self, x: Rows, scaling: Scaling | None) -> Rows:
        """Compute the output in the form in which the next layer takes it."""
        x, library = quantize(x, self.scaling), len(x) in self.forms.library_rows
        out = matmul(x, self.weight, bias=self._bias, gating=self._fuses_gate, library=library, form=self.forms.pinned)
        return quantize(out, scaling, self._gating > self._fuses_gate)

    @property
    def kernel(self) -> str:
        """The name of this layer's GEMM. Layers with the same name run the same compiled code."""
        weight = self.weight
        kind = f"{weight.format} " if isinstance(weight, Quantized) else ""
        return f"the {'gated ' * self._fuses_gate}GEMM with a {kind}{weight.shape[0]}x{weight.shape[1]} weight"

    def find_forms(self, dtype: torch.dtype, row_counts: range) -> tuple[Forms, bool]:
        """Check every form that these row counts could use. Returns those to use, and whether all have passed."""
        weight, gating = self.weight, self._fuses_gate
        if weight.device.type == "cpu":  # Only in float32 is the library any faster.
            if dtype.itemsize < 4:
                return Forms(), True
            stable = library_is_stable(pack(weight.float()) if isinstance(weight, Quantized) else weight)
            return Forms(None, _ANY_ROWS if stable else ()), stable

        def run(x: torch.Tensor, form: int | None, library: bool = False) -> torch.Tensor:
            return matmul(quantize(x, self.scaling), weight, gating=gating, library=library, form=form)

        form = pin_form(self.kernel, run, HEIGHTS, x := sample_rows(weight.shape, dtype, weight.device))
        check_accuracy(self.kernel, weight, x, run(x, form)[0], gating)
        candidates = rows_worth_trying(weight, dtype, row_counts)
        agreed = library_rows(lambda x, library: run(x, form, library), weight, dtype, candidates)
        return Forms(form, agreed), form is None and len(agreed) == len(candidates)


class RowParallelLinear(Linear):
    """A layer whose input TP divides. It returns a partial sum for each of this rank's slices: [slices, tokens, width].

    Each has the bits that a rank with only that slice would compute.
    """

    def __init__(self, weight: Matrix, bias: torch.Tensor | None = None, slices: int = 1) -> None:
        first, *others = split_columns(weight, slices) if slices > 1 and weight.device.type == "cpu" else [weight]
        super().__init__(first, bias)
        self._pieces = [self.weight, *(one if isinstance(one, Quantized) else pack(one) for one in others)]
        self._slices, self._slice_scaling = slices, self.scaling
        if slices > 1:  # The layer before would scale whole rows.
            self.scaling = None

    @classmethod
    def load(cls, weights: Weights, name: str, width: int, depth: int, bias: bool = False) -> "RowParallelLinear":
        weight = take_matrix(weights, {name: Shard((width, depth), None, weights.ranks.padded_share(depth))})
        biases = weights.take({f"{name}.bias": (width,)}) if bias else None
        return cls(weight, None if weights.ranks.rank else biases, weights.ranks.own_slices)  # Only one slice adds it.

    def __call__(self, x: Rows) -> torch.Tensor:
        if self._slices == 1:
            return super().__call__(x)[None]
        x, (form, library_rows) = unquantized(x), self.forms
        if x.is_cuda:
            out = self._multiply(x, form, len(x) in library_rows)
        else:
            parts = (quantize(part.contiguous(), self._slice_scaling) for part in x.chunk(self._slices, dim=1))
            out = torch.stack(list(map(partial(matmul, library=len(x) in library_rows), parts, self._pieces)))
        if self._bias is not None:
            add_bias(out[0], self._bias)
        return out

    @property
    def kernel(self) -> str:
        return super().kernel + f" in {self._slices} slices" * (self._slices > 1)

    def find_forms(self, dtype: torch.dtype, row_counts: range) -> tuple[Forms, bool]:
        if self._slices == 1 or self.weight.device.type == "cpu":
            return super().find_forms(dtype, row_counts)
        weight = self.weight

        def run(x: torch.Tensor, form: int | None, library: bool = False) -> torch.Tensor:
            return self._multiply(x, form, library).transpose(0, 1)

        form = pin_form(self.kernel, run, HEIGHTS, x := sample_rows(weight.shape, dtype, weight.device))
        check_accuracy(self.kernel, weight, x, run(x, form)[0].float().sum(dim=0), gating=False, slices=self._slices)
        has_library = isinstance(weight, torch.Tensor) and has_gpu_library(weight.chunk(self._slices, dim=1)[0], dtype)
        candidates = row_counts if has_library else ()
        agreed = library_rows(lambda x, library: run(x, form, library), weight, dtype, candidates)
        return Forms(form, agreed), form is None and len(agreed) == len(candidates)

    def _multiply(self, x: torch.Tensor, form: int | None, library: bool) -> torch.Tensor:
        rows = quantize_slices(x, self._slice_scaling, self._slices)
        return matmul_slices(rows, self.weight, self._slices, library=library, form=form)


class HeadLinear(Linear):
    """A matrix for each attention head, as MLA has. They lie end to end, and are not quantised."""

    weight: torch.Tensor

    def __init__(self, weight: torch.Tensor, heads: int) -> None:
        self.weight, self._heads = weight, heads
        self.width, self.scaling, self.forms = len(weight) // heads, None, Forms()

    def __call__(self, x: Rows) -> torch.Tensor:
        return matmul_by_head(unquantized(x), self.weight, self.forms.pinned)

    @property
    def kernel(self) -> str:
        return f"the GEMM with a {self.width}x{self.weight.shape[1]} weight for each of {self._heads} heads"

    def find_forms(self, dtype: torch.dtype, row_counts: range) -> tuple[Forms, bool]:
        if self.weight.is_cpu:
            return Forms(), True
        rows, depth = self.weight.shape
        x = sample_rows(torch.Size([rows, self._heads * depth]), dtype, self.weight.device).view(-1, self._heads, depth)
        form = pin_form(self.kernel, lambda x, form: matmul_by_head(x, self.weight, form), HEIGHTS, x)
        return Forms(form), form is None


def choose_forms(linears: Iterable[Linear], dtype: torch.dtype, row_counts: range) -> list[str]:
    """Let each layer use the forms that are batch-invariant here. Returns the GEMMs that need a slower form."""
    found: dict[str, tuple[Forms, bool]] = {}
    for linear in linears:
        if linear.kernel not in found:
            found[linear.kernel] = linear.find_forms(dtype, row_counts)
        linear.forms = found[linear.kernel][0]
    return [kernel for kernel, (_, passed) in found.items() if not passed]


def check_accuracy(
    kernel: str, weight: Matrix, x: torch.Tensor, out: torch.Tensor, gating: bool, experts: int = 1, slices: int = 1
) -> None:
    """Refuse to start if the kernel's output for the first row of `x` is far from the torch form's."""
    rounded = quantize(x[:1].view(slices, -1), activations_of(weight)).float().view(1, -1)
    if not is_accurate(weight, rounded, out, gating, experts):
        raise StartupError(f"on this GPU, Triton miscompiles {kernel}: install another version")
