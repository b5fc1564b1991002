"""DeepSeek-V3 (MLA and MoE), and the two families that add sparse attention (DSA) to it: DeepSeek-V3.2 and GLM."""

from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.models.layers import GatedMlp, Mlp, layer_index
from ekiden.models.mla import Indexer, MlaAttention, mla
from ekiden.models.moe import SharedExpertsMoe
from ekiden.models.weights import Weights


def deepseek_v3(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[MlaAttention, Mlp]:
    dense = layer_index(name) < config.first_k_dense_replace
    return mla(config, weights, f"{name}.self_attn"), _mlp(config, weights, name, dense)


def deepseek_v32(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[MlaAttention, Mlp]:
    return _dsa_layer(config, weights, name, Indexer(config, weights, f"{name}.self_attn.indexer", interleaved=False))


def glm_moe_dsa(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[MlaAttention, Mlp]:
    kinds = config.indexer_types
    if len(kinds) < config.num_hidden_layers or kinds[0] != "full":
        raise StartupError("indexer_types in config.json must have an entry for each layer, and start with a full one")
    shared = kinds[layer_index(name)] == "shared"
    indexer = None if shared else Indexer(config, weights, f"{name}.self_attn.indexer", interleaved=True)
    return _dsa_layer(config, weights, name, indexer)


def _dsa_layer(
    config: PreTrainedConfig, weights: Weights, name: str, indexer: Indexer | None
) -> tuple[MlaAttention, Mlp]:
    attention = mla(config, weights, f"{name}.self_attn", indexer=indexer, sparse=True)
    return attention, _mlp(config, weights, name, config.mlp_layer_types[layer_index(name)] != "sparse")


def _mlp(config: PreTrainedConfig, weights: Weights, name: str, dense: bool) -> Mlp:
    return (
        GatedMlp(config, weights, f"{name}.mlp", bias=False)
        if dense
        else SharedExpertsMoe(config, weights, f"{name}.mlp")
    )
