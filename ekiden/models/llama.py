"""Llama, and the models that reuse its architecture, such as SmolLM2."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp
from ekiden.models.weights import Weights


def llama(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, GatedMlp]:
    bias = config.attention_bias
    return (
        Attention(config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=False),
        GatedMlp(config, weights, f"{name}.mlp", bias=config.mlp_bias),
    )
