"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp
from ekiden.models.weights import Weights


def qwen2(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, GatedMlp]:
    return (
        Attention(config, weights, f"{name}.self_attn", qkv_bias=True, out_bias=False, head_norm=False),
        GatedMlp(config, weights, f"{name}.mlp", bias=False),
    )
