"""Multi-token prediction (MTP): one more layer in the model's own checkpoint, which is run again for each draft."""

from copy import deepcopy
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.fp8 import unquantized
from ekiden.models.drafters.head import DraftHead
from ekiden.models.layers import Norm, layer_index
from ekiden.models.linear import Linear
from ekiden.models.model import Model
from ekiden.models.shards import Shard
from ekiden.models.sublayers import Architecture, HiddenState, build_layers
from ekiden.models.weights import Weights

# Lists in the config that say nothing of this layer, and its entry in each.
_OWN_KINDS = {"indexer_types": "full", "mlp_layer_types": "sparse", "layer_types": "full_attention"}


class MtpLayout(NamedTuple):
    """The names of its modules, with {} for the number of the model's layers."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    declared_by: str  # A field of the config.
    masks_first_token: bool


AFTER_THE_LAYERS = MtpLayout(
    "model.layers.{}", "model.layers.{}.enorm", "model.layers.{}.hnorm", "model.layers.{}.eh_proj",
    "model.layers.{}.shared_head.norm", "num_nextn_predict_layers", masks_first_token=True,
)  # fmt: skip
UNDER_MTP = MtpLayout(
    "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm",
    "mtp_num_hidden_layers", masks_first_token=False,
)  # fmt: skip


class Mtp(DraftHead):
    """It shares the target's embedding and LM head, of which a checkpoint may hold copies."""

    def __init__(
        self, architecture: Architecture, layout: MtpLayout, config: PreTrainedConfig, weights: Weights, target: Model
    ) -> None:
        config, hidden = deepcopy(config), config.hidden_size
        layer, *norms, projection, final_norm = (name.format(config.num_hidden_layers) for name in layout[:5])
        for field, kind in _OWN_KINDS.items():
            if kinds := getattr(config, field, None):
                setattr(config, field, [*kinds[: layer_index(layer)], kind])
        sublayers = build_layers(architecture, config, weights, [layer])
        super().__init__(config, weights, target.vocabulary, sublayers, final_norm)
        self.taps, self._masks_first_token = (target.num_sublayers + 1,), layout.masks_first_token
        self._embedding_norm, self._hidden_norm = (Norm(config, weights, name) for name in norms)
        self._projection = Linear.fused(weights, {projection: Shard((hidden, 2 * hidden))})
        self.linears.append(self._projection)

    def enter(self, hidden: torch.Tensor, next_tokens: torch.Tensor, positions: torch.Tensor) -> HiddenState:
        embeddings = self.vocabulary.embed(next_tokens)
        if self._masks_first_token:
            embeddings.masked_fill_(positions[:, None] == 0, 0)
        halves = self._embedding_norm(embeddings, None, None), self._hidden_norm(hidden, None, None)
        return HiddenState(self._projection(torch.cat(list(map(unquantized, halves)), dim=1)))
