"""Mistral: Llama without biases, and with a sliding window in all, some or none of its layers."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp
from ekiden.models.weights import Weights


def mistral(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, GatedMlp]:
    return (
        Attention(config, weights, f"{name}.self_attn", qkv_bias=False, out_bias=False, head_norm=False),
        GatedMlp(config, weights, f"{name}.mlp", bias=False),
    )
