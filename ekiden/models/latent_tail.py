"""The tail of a latent MoE, whose routed experts work in a narrow space: RMSNorm(Σ routed) · W_upᵀ + Σ shared."""

import torch

from ekiden.kernels.gemm.matmul import pack
from ekiden.kernels.moe.latent_tail import FORMS, add_projection
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


class LatentTail:
    """The up-projection, sharded by output columns.

    A rank has only its rows of W_up, and adds their GEMM into its partial sum of the shared experts' output.
    """

    def __init__(self, weights: Weights, up: str, norm: str | None, hidden: int, latent: int, eps: float = 0.0) -> None:
        self._ranks, self._eps = weights.ranks, eps
        self._columns = weights.ranks.share(hidden, "hidden size")
        self._weight = pack(weights.take({f"{up}.weight": Shard((hidden, latent), self._columns)}))
        self._gamma = weights.take({f"{norm}.weight": (latent,)}) if norm else None
        self._form: int | None = None

    def __call__(self, routed: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        """Return the layer's all-reduced output, from this rank's partial sums. `shared` is overwritten."""
        local_columns = shared[:, self._columns.start : self._columns.stop]
        add_projection(local_columns, self._ranks.all_reduce(routed), self._weight, self._gamma, self._eps, self._form)
        return self._ranks.all_reduce(shared)

    def check(self, dtype: torch.dtype) -> list[str]:
        """Check that the kernel's forms are batch-invariant. Returns its name if it needs a slower form."""

        def run(latent: torch.Tensor, form: int) -> torch.Tensor:
            out = latent.new_zeros(len(latent), len(self._columns) * self._ranks.size)[:, : len(self._columns)]
            add_projection(out, latent, self._weight, self._gamma, self._eps, form)
            return out

        kernel = "the latent MoE's tail"
        self._form = pin_form(kernel, run, FORMS, sample_rows(self._weight.shape, dtype, self._weight.device))
        return [] if self._form is None else [kernel]
