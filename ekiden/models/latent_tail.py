"""The tail of a latent MoE, whose routed experts work in a narrow space: RMSNorm(Σ routed) · W_upᵀ + Σ shared."""

import torch

from ekiden.kernels.gemm.matmul import pack
from ekiden.kernels.moe.latent_tail import FORMS, add_projection
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.matrices import take_plain
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


class LatentTail:
    """The up-projection, sharded by output columns.

    A slice has only its rows of W_up, and adds their GEMM into its partial sum of the shared experts' output.
    """

    def __init__(self, weights: Weights, up: str, norm: str | None, hidden: int, latent: int, eps: float = 0.0) -> None:
        self._ranks, self._eps = weights.ranks, eps
        own, self._hidden = weights.ranks.share(hidden, "hidden size"), hidden
        self._width = hidden // weights.ranks.slices
        self._starts = own[:: self._width]
        stored = take_plain(weights, {up: Shard((hidden, latent), own)})
        self._weights = list(map(pack, stored.split(self._width)))
        self._gamma = weights.take({f"{norm}.weight": (latent,)}) if norm else None
        self._form: int | None = None

    def __call__(self, routed: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        """Return the layer's all-reduced output, from this rank's partial sums. `shared` is overwritten."""
        latent = self._ranks.all_reduce(routed)
        for partial, start, weight in zip(shared, self._starts, self._weights, strict=True):
            add_projection(partial[:, start : start + self._width], latent, weight, self._gamma, self._eps, self._form)
        return self._ranks.all_reduce(shared)

    def check(self, dtype: torch.dtype) -> list[str]:
        """Check that the kernel's forms are batch-invariant. Returns its name if it needs a slower form."""

        def run(latent: torch.Tensor, form: int) -> torch.Tensor:
            out = latent.new_zeros(len(latent), self._hidden)[:, : self._width]
            add_projection(out, latent, weight, self._gamma, self._eps, form)
            return out

        kernel, weight = "the latent MoE's tail", self._weights[0]
        self._form = pin_form(kernel, run, FORMS, sample_rows(weight.shape, dtype, weight.device))
        return [] if self._form is None else [kernel]
