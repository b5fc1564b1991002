"""Qwen3 with an MoE in place of the MLP, in all or some of its layers."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp, Mlp, layer_index
from ekiden.models.moe import MoeMlp
from ekiden.models.weights import Weights


def qwen3_moe(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, Mlp]:
    bias, index = config.attention_bias, layer_index(name)
    attention = Attention(config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=True)
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return attention, GatedMlp(config, weights, f"{name}.mlp", bias=False)
    inner, normalize = config.moe_intermediate_size, getattr(config, "norm_topk_prob", True)  # Qwen3-VL's has none.
    return attention, MoeMlp(config, weights, f"{name}.mlp", inner=inner, normalize=normalize)
