"""Multi-token prediction (MTP), as DeepSeek and GLM ship it: one more layer, which is run again for each draft."""

from copy import deepcopy

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.fp8 import unquantized
from ekiden.models.drafters.head import DraftHead
from ekiden.models.layers import Norm
from ekiden.models.linear import Linear
from ekiden.models.model import Architecture, HiddenState, Model, build_layers
from ekiden.models.weights import Weights

# Lists in the config that stop short of this layer, and its entry in each.
_OWN_KINDS = {"indexer_types": "full", "mlp_layer_types": "sparse", "layer_types": "full_attention"}


class Mtp(DraftHead):
    """It shares the target's embedding and LM head, of which a checkpoint may hold copies."""

    def __init__(self, architecture: Architecture, config: PreTrainedConfig, weights: Weights, target: Model) -> None:
        config, index, hidden = deepcopy(config), config.num_hidden_layers, config.hidden_size
        for field, kind in _OWN_KINDS.items():
            if kinds := getattr(config, field, None):
                setattr(config, field, [*kinds[:index], kind])
        name, layers = f"model.layers.{index}", build_layers(architecture, config, weights, [index])
        super().__init__(config, weights, target.vocabulary, layers, f"{name}.shared_head.norm")
        self.taps = (target.num_sublayers + 1,)
        self._enorm, self._hnorm = (Norm(config, weights, f"{name}.{part}") for part in ("enorm", "hnorm"))
        self._eh_proj = Linear(weights.take({f"{name}.eh_proj.weight": (hidden, 2 * hidden)}))
        self.linears.append(self._eh_proj)

    def enter(self, hidden: torch.Tensor, next_tokens: torch.Tensor, positions: torch.Tensor) -> HiddenState:
        embeddings = self.vocabulary.embed(next_tokens).masked_fill_(positions[:, None] == 0, 0)
        halves = self._enorm(embeddings, None, None), self._hnorm(hidden, None, None)
        return HiddenState(self._eh_proj(torch.cat(list(map(unquantized, halves)), dim=1)))
