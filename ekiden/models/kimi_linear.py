"""Kimi Linear: KDA in most layers, MLA without RoPE in the rest, and DeepSeek's experts.

Kimi K3 adds attention residuals, a gate on MLA's output, and a latent space for the routed experts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import Rows
from ekiden.models.attention_residuals import MixingModel, MixingSublayer
from ekiden.models.delta_net import KimiDeltaAttention
from ekiden.models.experts import NUMBERED_NAMES
from ekiden.models.latent_tail import LatentTail
from ekiden.models.layers import GatedMlp, Mixer, Mlp, layer_index
from ekiden.models.linear import Linear
from ekiden.models.matrices import take_plain
from ekiden.models.mla import mla
from ekiden.models.model import Model
from ekiden.models.moe import SharedExpertsMoe
from ekiden.models.shards import Shard
from ekiden.models.sublayers import Sublayer
from ekiden.models.weights import Weights

# Fields that the makers' code heeds, with the only values that any published model has.
_FIXED = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid", "moe_layer_freq": 1}


def kimi_linear(config: PreTrainedConfig, weights: Weights, name: str) -> Sequence[Sublayer | Mixer | Mlp]:
    bodies = _bodies(config, weights, name)
    return [MixingSublayer(config, weights, name, body) for body in bodies] if config.attn_res_block_size else bodies


def kimi_model(config: PreTrainedConfig, *parts: Any, **options: Any) -> Model:
    return (MixingModel if config.attn_res_block_size else Model)(config, *parts, **options)


def _bodies(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Mixer, Mlp]:
    index, moe = layer_index(name), f"{name}.block_sparse_moe"
    mixer: Mixer
    if config.layer_types[index] == "linear_attention":
        mixer = KimiDeltaAttention(config, weights, f"{name}.self_attn")
    else:
        mixer = mla(config, weights, f"{name}.self_attn", gated=getattr(config, "mla_use_output_gate", False))
    if config.mlp_layer_types[index] != "sparse":
        return mixer, GatedMlp(config, weights, f"{name}.mlp", bias=False)
    if latent := getattr(config, "routed_expert_hidden_size", None):
        return mixer, _LatentMoe(config, weights, moe, latent)
    return mixer, SharedExpertsMoe(config, weights, moe, NUMBERED_NAMES)


def normalize_kimi_linear_config(config: PreTrainedConfig) -> None:
    for field, value in _FIXED.items():
        if getattr(config, field, value) != value:
            raise StartupError(f"{field} in config.json is {getattr(config, field)}, and only {value} is supported")
    config.rope_parameters, config.n_routed_experts = None, config.num_local_experts
    config.attn_res_block_size = getattr(config, "attn_res_block_size", None)


class _LatentMoe(SharedExpertsMoe):
    """K3 stores its two projections unquantised, though its config does not exempt them."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, latent: int) -> None:
        super().__init__(config, weights, name, NUMBERED_NAMES, latent)
        hidden, name = config.hidden_size, f"{name}.routed_expert"
        norm = f"{name}_norm" if getattr(config, "latent_moe_use_norm", False) else None
        self._to_latent = Linear(take_plain(weights, {f"{name}_down_proj": Shard((latent, hidden))}))
        self._tail = LatentTail(weights, f"{name}_up_proj", norm, hidden, latent, config.rms_norm_eps)
        self.linears, self.scaling = (*self.linears, self._to_latent), self._shared.scaling
        self.values_per_token += hidden

    def __call__(self, x: Rows) -> torch.Tensor:
        return self._tail(self._experts(self._to_latent(x), *self._router(x)), self._shared.partial_output(x))

    def check(self, dtype: torch.dtype) -> list[str]:
        return super().check(dtype) + self._tail.check(dtype)
