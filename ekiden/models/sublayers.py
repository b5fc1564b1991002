"""The residual stream, and how each attention, SSM or MLP is joined to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.fp8 import Rows, Scaling
from ekiden.models.layers import Mixer, Mlp, Norm
from ekiden.models.linear import Linear
from ekiden.models.weights import Weights

_NORMS = {1: ["norm"], 2: ["input_layernorm", "post_attention_layernorm"]}


@dataclass
class HiddenState:
    """A forward pass between two sublayers."""

    residual: torch.Tensor
    update: torch.Tensor | None = None  # The last sublayer's output, which the next norm adds to the residual.
    mlps_run: int = 0
    # Where to copy the residual before a sublayer, for a drafter. After them come the final norm's input and output.
    taps: Mapping[int, torch.Tensor] = field(default_factory=dict)
    kept: torch.Tensor | None = None  # What a family's layers read beside the residual.

    def settle(self) -> torch.Tensor:
        """Add any update now, and return the residual."""
        update, self.update = self.update, None
        return self.residual if update is None else self.residual.add_(update)

    def tap(self, index: int, hidden: torch.Tensor) -> None:
        if index in self.taps:
            self.taps[index][: len(hidden)] = hidden


class Sublayer:
    """Half of a transformer layer, or all of a hybrid model's. It adds body(norm(residual)) to the residual."""

    def __init__(
        self, norm: Callable[[torch.Tensor, torch.Tensor | None, Scaling | None], Rows] | None, body: Mixer | Mlp
    ) -> None:
        self._norm, self.body, self.starts_layer = norm, body, False
        self.linears: Sequence[Linear] = body.linears

    def enter(self, state: HiddenState) -> Rows:
        """Return the body's input."""
        return self._norm(state.residual, state.update, self.body.scaling) if self._norm else state.settle()

    def leave(self, state: HiddenState, output: torch.Tensor) -> None:
        state.update = output


# Builds the sublayers of the layer whose tensors' names start with the given prefix: attention and an MLP, or just one.
# Those that are joined in the usual way need only their bodies.
Architecture = Callable[[PreTrainedConfig, Weights, str], Sequence[Sublayer | Mixer | Mlp]]


def build_layers(
    architecture: Architecture, config: PreTrainedConfig, weights: Weights, names: Iterable[str]
) -> list[Sublayer]:
    sublayers = []
    for name in names:
        parts = architecture(config, weights, name)
        for norm, part in zip(_NORMS[len(parts)], parts, strict=True):
            own = part if isinstance(part, Sublayer) else Sublayer(Norm(config, weights, f"{name}.{norm}"), part)
            own.starts_layer = part is parts[0]
            sublayers.append(own)
    return sublayers
