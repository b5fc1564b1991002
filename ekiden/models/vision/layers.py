"""The layers that vision towers are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast, get_args

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.vision.attention import attend_patches
from ekiden.kernels.vision.linear import FORMS, Activation, Merge, dense
from ekiden.kernels.vision.norm import normalize
from ekiden.kernels.vision.packed import Packed, new_rows
from ekiden.kernels.vision.rope import rotate_patches
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.shards import Shape
from ekiden.models.vision.patches import PatchBatch
from ekiden.models.weights import Weights


class Dense:
    """A linear layer with a fused activation. Several names are loaded side by side as one GEMM."""

    def __init__(
        self, weights: Weights, names: str | Sequence[str], shape: Shape, activation: str = "none", bias: bool = True
    ) -> None:
        if activation not in get_args(Activation):
            raise StartupError(f"the vision tower's activation {activation!r} is not supported")
        modules = [names] if isinstance(names, str) else names
        self.weight = weights.take({f"{name}.weight": shape for name in modules}, aligned_rows=True).flatten(1)
        self._bias = weights.take({f"{name}.bias": shape[:1] for name in modules}) if bias else None
        self._activation = cast(Activation, activation)
        self._form: int | None = None

    def __call__(
        self, x: torch.Tensor, packed: Packed, out: torch.Tensor | None = None, merge: Merge = "replace"
    ) -> torch.Tensor:
        return dense(x, self.weight, self._bias, packed, self._activation, out, merge, self._form)

    def check(self, merge: Merge = "replace") -> list[str]:
        """On a GPU, check the tiles of its GEMM. Returns the kernel if it needs a slower form."""
        x = sample_rows(self.weight.shape, self.weight.dtype, self.weight.device)
        packed = Packed(len(x), x.new_full((1,), len(x), dtype=torch.int32), ())

        def run(x: torch.Tensor, form: int) -> torch.Tensor:
            rows, out = new_rows(x, *x.shape).copy_(x), new_rows(x, len(x), len(self.weight)).fill_(0.3)
            return dense(rows, self.weight, self._bias, packed, self._activation, out, merge, form)

        kernel = f"the vision tower's GEMM with a {len(self.weight)}x{x.shape[1]} weight"
        self._form = pin_form(kernel, run, FORMS, x)
        return [] if self._form is None else [kernel]


class PatchNorm:
    """LayerNorm if `centred`, or else RMSNorm. One that is wider than a patch spans a token's patches."""

    def __init__(self, weights: Weights, name: str, width: int, eps: float = 1e-6, centred: bool = True) -> None:
        self._gamma = weights.take({f"{name}.weight": (width,)})
        self._bias = weights.take({f"{name}.bias": (width,)}) if centred else None
        self._eps = eps

    def __call__(self, x: torch.Tensor, packed: Packed) -> torch.Tensor:
        return normalize(x.view(-1, len(self._gamma)), self._gamma, self._bias, self._eps, packed)


@dataclass(frozen=True)
class Block:
    """One transformer block of a ViT."""

    heads: int
    attention_norm: PatchNorm
    qkv: Dense
    out: Dense
    mlp_norm: PatchNorm
    up: Dense
    down: Dense
    gate: Dense | None = None
    windowed: bool = False

    def __call__(self, x: torch.Tensor, batch: PatchBatch, cos_sin: torch.Tensor | None) -> None:
        """Add the outputs of attention and of the MLP to `x`, in place."""
        packed = batch.packed
        qkv = self.qkv(self.attention_norm(x, packed), packed)
        if cos_sin is not None:
            rotate_patches(qkv, cos_sin, packed)
        self.out(attend_patches(qkv, self.heads, batch.segments[self.windowed]), packed, x, "add")
        del qkv
        normed = self.mlp_norm(x, packed)
        inner = self.up(normed, packed, self.gate(normed, packed), "multiply") if self.gate else self.up(normed, packed)
        self.down(inner, packed, x, "add")

    def check(self) -> list[str]:
        mlp = [*self.gate.check(), *self.up.check("multiply")] if self.gate else self.up.check()
        return [*self.qkv.check(), *self.out.check("add"), *mlp, *self.down.check("add")]


@dataclass(frozen=True)
class Merger:
    """The patch merger (projector), from each token's patches to one level of its embedding."""

    norm: PatchNorm
    layers: Sequence[Dense]

    def __call__(self, x: torch.Tensor, packed: Packed, out: torch.Tensor) -> None:
        x = self.norm(x, packed).view(packed.tokens, -1)
        for layer in self.layers:
            x = layer(x, packed, out if layer is self.layers[-1] else None)
