"""Gemma 3: a norm before and after each sublayer, and sliding windows whose layers have a RoPE of their own."""

from copy import copy

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp, Mixer, Mlp, Norm, layer_index
from ekiden.models.sublayers import HiddenState, Sublayer
from ekiden.models.weights import Weights


def gemma3(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Sublayer, Sublayer]:
    config, bias, scale = layer_config(config, name), config.attention_bias, config.query_pre_attn_scalar**-0.5
    attention = Attention(
        config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=True, scale=scale
    )
    mlp = GatedMlp(config, weights, f"{name}.mlp", bias=False)
    return (
        Sandwich(config, weights, name, "input_layernorm", attention, "post_attention_layernorm"),
        Sandwich(config, weights, name, "pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"),
    )


def normalize_gemma3_config(config: PreTrainedConfig) -> None:
    if config.attn_logit_softcapping:
        raise StartupError("attn_logit_softcapping is not supported. No published Gemma 3 has it")
    normalize_gemma_config(config)
    config.zero_centered_norms, config.is_causal = True, not config.use_bidirectional_attention


def normalize_gemma_config(config: PreTrainedConfig) -> None:
    config.hidden_act, config.embedding_scale = config.hidden_activation, config.hidden_size**0.5
    config.logits_cap = float(config.final_logit_softcapping or 0)


def layer_config(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    """The config as one layer sees it, with that layer's heads and RoPE."""
    own, kind = copy(config.per_layer_config[layer_index(name)]), config.layer_types[layer_index(name)]
    assert isinstance(own, PreTrainedConfig)
    if not isinstance(rope := config.rope_parameters.get(kind), dict):
        raise StartupError(f"rope_parameters in config.json has no entry for {kind}")
    own.rope_parameters = rope
    return own


class Sandwich(Sublayer):
    """It adds after(body(before(residual))) to the residual. Those are the names of two norms."""

    def __init__(
        self, config: PreTrainedConfig, weights: Weights, name: str, before: str | None, body: Mixer | Mlp, after: str
    ) -> None:
        super().__init__(Norm(config, weights, f"{name}.{before}") if before else None, body)
        self._after = Norm(config, weights, f"{name}.{after}")

    def leave(self, state: HiddenState, output: torch.Tensor) -> None:
        state.update = self._after.of(output)
