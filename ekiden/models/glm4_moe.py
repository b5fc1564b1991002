"""GLM-4.5 to 4.7: GQA with RoPE on half of each head, and DeepSeek's MoE."""

from transformers import PreTrainedConfig

from ekiden.models.attention import Attention
from ekiden.models.layers import GatedMlp, Mlp, layer_index
from ekiden.models.moe import SharedExpertsMoe
from ekiden.models.weights import Weights


def glm4_moe(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, Mlp]:
    bias, norm = config.attention_bias, config.use_qk_norm
    attention = Attention(config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=False, head_norm=norm)
    if layer_index(name) < config.first_k_dense_replace:
        return attention, GatedMlp(config, weights, f"{name}.mlp", bias=False)
    return attention, SharedExpertsMoe(config, weights, f"{name}.mlp")
