"""The layers that vision towers are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast, get_args

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.vision.attention import attend_patches
from ekiden.kernels.vision.linear import FORMS, Activation, Merge, dense
from ekiden.kernels.vision.norm import normalize
from ekiden.kernels.vision.packed import Packed, new_rows
from ekiden.kernels.vision.pool import Pooling, pool_patches
from ekiden.kernels.vision.rope import rotate_patches
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.shards import Shape
from ekiden.models.vision.patches import PatchBatch
from ekiden.models.weights import Weights


class Gemm:
    """A linear layer with a fused activation. The weight's rows must be aligned."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, activation: str = "none") -> None:
        if activation not in get_args(Activation):
            raise StartupError(f"the vision tower's activation {activation!r} is not supported")
        self.weight, self._bias, self._activation = weight, bias, cast(Activation, activation)
        self._form: int | None = None

    def __call__(
        self, x: torch.Tensor, packed: Packed, out: torch.Tensor | None = None, merge: Merge = "replace"
    ) -> torch.Tensor:
        out = new_rows(x, len(x), len(self.weight)) if out is None else out
        return self._multiply(x, packed, out, merge, self._form)

    def check(self, merge: Merge = "replace") -> list[str]:
        """On a GPU, check the tiles of its GEMM. Returns the kernel if it needs a slower form."""
        x = sample_rows(self.weight.shape, self.weight.dtype, self.weight.device)
        packed = Packed(len(x), x.new_full((1,), len(x), dtype=torch.int32), ())

        def run(x: torch.Tensor, form: int) -> torch.Tensor:
            rows, out = new_rows(x, *x.shape).copy_(x), new_rows(x, len(x), len(self.weight)).fill_(0.3)
            return self._multiply(rows, packed, out, merge, form)

        kernel = f"the vision tower's GEMM with a {len(self.weight)}x{x.shape[1]} weight"
        self._form = pin_form(kernel, run, FORMS, x)
        return [] if self._form is None else [kernel]

    def _multiply(
        self, x: torch.Tensor, packed: Packed, out: torch.Tensor, merge: Merge, form: int | None
    ) -> torch.Tensor:
        return dense(x, self.weight, self._bias, packed, self._activation, out, merge, form)


class Dense(Gemm):
    """A linear layer as a checkpoint stores it. Several names are loaded side by side as one GEMM."""

    def __init__(
        self, weights: Weights, names: str | Sequence[str], shape: Shape, activation: str = "none", bias: bool = True
    ) -> None:
        modules = [names] if isinstance(names, str) else names
        super().__init__(
            weights.take({f"{name}.weight": shape for name in modules}, aligned_rows=True).flatten(1),
            weights.take({f"{name}.bias": shape[:1] for name in modules}) if bias else None,
            activation,
        )


class ClippedGemm(Gemm):
    """Linear layers side by side, each with a row of `bounds`: its least and greatest input, and then output."""

    def __init__(self, weight: torch.Tensor, bounds: torch.Tensor, activation: str = "none") -> None:
        super().__init__(weight, None, activation)
        self._bounds = bounds

    def _multiply(
        self, x: torch.Tensor, packed: Packed, out: torch.Tensor, merge: Merge, form: int | None
    ) -> torch.Tensor:
        count, clamped = len(self._bounds), new_rows(x, *x.shape)
        for weight, bounds, target in zip(self.weight.chunk(count), self._bounds, out.chunk(count, dim=1), strict=True):
            torch.clamp(x, bounds[0], bounds[1], out=clamped)
            dense(clamped, weight, None, packed, self._activation, target, merge, form, bounds[2:])
        return out


class PatchNorm:
    """LayerNorm if `centred`, or else RMSNorm. One that is wider than a patch spans a token's patches."""

    def __init__(self, weights: Weights, name: str, width: int, eps: float = 1e-6, centred: bool = True) -> None:
        self._gamma = weights.take({f"{name}.weight": (width,)})
        self._bias = weights.take({f"{name}.bias": (width,)}) if centred else None
        self._eps = eps

    def __call__(self, x: torch.Tensor, packed: Packed, residual: torch.Tensor | None = None) -> torch.Tensor:
        return normalize(x.view(-1, len(self._gamma)), self._gamma, self._bias, self._eps, packed, residual)


@dataclass(frozen=True)
class Block:
    """One transformer block of a ViT."""

    heads: int
    attention_norm: PatchNorm
    qkv: Gemm
    out: Gemm
    mlp_norm: PatchNorm
    up: Gemm
    down: Gemm
    gate: Gemm | None = None
    windowed: bool = False
    _MERGE: ClassVar[Merge] = "add"  # What `out` and `down` do with their results.

    def __call__(self, x: torch.Tensor, batch: PatchBatch, cos_sin: torch.Tensor | None) -> None:
        """Add the outputs of attention and of the MLP to `x`, in place."""
        packed = batch.packed
        qkv = self.qkv(self.attention_norm(x, packed), packed)
        if cos_sin is not None:
            rotate_patches(qkv, cos_sin, packed)
        self.out(attend_patches(qkv, self.heads, batch.segments[self.windowed]), packed, x, "add")
        del qkv
        self.down(self._widen(x, packed), packed, x, "add")

    def check(self) -> list[str]:
        mlp = [*self.gate.check(), *self.up.check("multiply")] if self.gate else self.up.check()
        return [*self.qkv.check(), *self.out.check(self._MERGE), *mlp, *self.down.check(self._MERGE)]

    def _widen(self, x: torch.Tensor, packed: Packed) -> torch.Tensor:
        """Compute the MLP's inner values."""
        normed = self.mlp_norm(x, packed)
        return self.up(normed, packed, self.gate(normed, packed), "multiply") if self.gate else self.up(normed, packed)


@dataclass(frozen=True)
class Merger:
    """The patch merger (projector), from each token's patches to one level of its embedding."""

    norm: PatchNorm | None
    layers: Sequence[Gemm]
    pooling: Pooling | None = None  # Without it, a token's patches are laid side by side.

    def __call__(self, x: torch.Tensor, packed: Packed, out: torch.Tensor) -> None:
        x = self.norm(x, packed) if self.norm else x
        x = pool_patches(x, self.pooling, packed) if self.pooling else x.view(packed.tokens, -1)
        for layer in self.layers:
            x = layer(x, packed, out if layer is self.layers[-1] else None)
