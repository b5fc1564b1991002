"""Qwen3: Llama with a norm on each head's queries and keys."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp
from ekiden.models.weights import Weights


def qwen3(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, GatedMlp]:
    bias = config.attention_bias
    return (
        Attention(config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=True),
        GatedMlp(config, weights, f"{name}.mlp", bias=False),
    )
