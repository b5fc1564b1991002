"""The end of a layer whose routed experts work in a narrow space: RMSNorm(Σ routed) · W_upᵀ + Σ shared."""

import torch

from ekiden.kernels.latent_tail import add_projection
from ekiden.kernels.matmul import pack
from ekiden.models.parts import Part
from ekiden.models.weights import Weights


class LatentTail:
    """A rank has only its own rows of W_up, and adds their product into its part of the shared experts' output."""

    def __init__(self, weights: Weights, up: str, norm: str | None, hidden: int, latent: int, eps: float = 0.0) -> None:
        self._ranks, self._eps = weights.ranks, eps
        self._columns = weights.ranks.share(hidden, "hidden size")
        self._weight = pack(weights.take({f"{up}.weight": Part((hidden, latent), self._columns)}))
        self._gain = weights.take({f"{norm}.weight": (latent,)}) if norm else None

    def __call__(self, routed: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        """Both are this rank's parts. `shared` is overwritten."""
        own = shared[:, self._columns.start : self._columns.stop]
        add_projection(own, self._ranks.sum(routed), self._weight, self._gain, self._eps)
        return self._ranks.sum(shared)
