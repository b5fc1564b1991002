"""Linear layers on plain or quantised weights, which tensor parallelism may shard by rows or by columns."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import Rows, Scaling, quantize, unquantized
from ekiden.kernels.gemm.matmul import (
    has_gpu_library,
    is_accurate,
    library_is_stable,
    library_rows,
    matmul,
    matmul_by_head,
    pack,
)
from ekiden.kernels.gemm.quantized import Matrix, Quantized, activations_of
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
        weight, biases = take_matrix(weights, modules), None
        if bias:
            biases = weights.take(
                {f"{name}.bias": Shard(shard.shape[:1], shard.rows) for name, shard in modules.items()}
            )
        # Where an all-reduce sums the ranks' outputs, only the first rank adds the bias.
        skips_bias = any(shard.columns and shard.columns.start for shard in modules.values())
        return cls(weight, None if skips_bias else biases, gating)

    def __call__(self, x: Rows) -> torch.Tensor:
        return unquantized(self.feed(x, None))

    def feed(self, x: Rows, scaling: Scaling | None) -> Rows:
        """Compute the output in the form in which the next layer takes it."""
        (form, library_rows), x = self.forms, quantize(x, self.scaling)
        out = matmul(x, self.weight, gating=self._fuses_gate, library=len(x) in library_rows, form=form)
        return quantize(out if self._bias is None else out.add_(self._bias), scaling, self._gating > self._fuses_gate)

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

        def run(x: torch.Tensor, form: int | None) -> torch.Tensor:
            return matmul(quantize(x, self.scaling), weight, gating=gating, form=form)

        form = pin_form(self.kernel, run, HEIGHTS, x := sample_rows(weight.shape, dtype, weight.device))
        check_accuracy(self.kernel, weight, x, run(x, form)[0], gating)
        candidates = row_counts if has_gpu_library(weight, dtype) else ()
        agreed = library_rows(weight, dtype, candidates, gating)
        return Forms(form, agreed), form is None and len(agreed) == len(candidates)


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
    kernel: str, weight: Matrix, x: torch.Tensor, out: torch.Tensor, gating: bool, experts: int = 1
) -> None:
    """Refuse to start if the kernel's output for the first row of `x` is far from the torch form's."""
    if not is_accurate(weight, quantize(x, activations_of(weight)), out, gating, experts):
        raise StartupError(f"on this GPU, Triton miscompiles {kernel}: install another version")
