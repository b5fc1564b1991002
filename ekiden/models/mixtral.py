"""Mixtral: Llama with an MoE in place of the MLP."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.experts import NUMBERED_NAMES
from ekiden.models.moe import MoeMlp
from ekiden.models.weights import Weights


def mixtral(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, MoeMlp]:
    inner, names = config.intermediate_size, NUMBERED_NAMES
    return (
        Attention(config, weights, f"{name}.self_attn", qkv_bias=False, out_bias=False, head_norm=False),
        MoeMlp(config, weights, f"{name}.block_sparse_moe", inner=inner, normalize=True, names=names),
    )
