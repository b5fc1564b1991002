"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest. The MLP is dense, or an MoE."""

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.activation import sigmoid_gate
from ekiden.kernels.fp8 import Rows
from ekiden.models.attention import Attention
from ekiden.models.delta_net import GatedDeltaNet
from ekiden.models.layers import GatedMlp, Mixer, Mlp, layer_index
from ekiden.models.linear import Linear
from ekiden.models.matrices import take_plain
from ekiden.models.moe import MoeMlp
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights

_LEAST_GEMM_ROWS = 16


def qwen3_5(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Mixer, Mlp]:
    return _mixer(config, weights, name), GatedMlp(config, weights, f"{name}.mlp", bias=False)


def qwen3_5_moe(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Mixer, Mlp]:
    return _mixer(config, weights, name), _Moe(config, weights, f"{name}.mlp")


def normalize_qwen3_5_config(config: PreTrainedConfig) -> None:
    config.zero_centered_norms = True


def _mixer(config: PreTrainedConfig, weights: Weights, name: str) -> Mixer:
    if config.layer_types[layer_index(name)] == "linear_attention":
        return GatedDeltaNet(config, weights, f"{name}.linear_attn")
    bias = config.attention_bias
    return Attention(config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=True, gated=True)


class _Moe(MoeMlp):
    """Routed experts, beside a shared one that each token weighs by a gate of its own."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        super().__init__(config, weights, name, inner=config.moe_intermediate_size, normalize=True)
        inner, padded = config.shared_expert_intermediate_size, Shard((1, config.hidden_size), range(_LEAST_GEMM_ROWS))
        self._shared = GatedMlp(config, weights, f"{name}.shared_expert", bias=False, inner=inner)
        self._shared_gate = Linear(take_plain(weights, f"{name}.shared_expert_gate", padded))
        self.linears = *self.linears, *self._shared.linears, self._shared_gate
        self.values_per_token += 2 * config.hidden_size

    def partial_output(self, x: Rows) -> torch.Tensor:
        shared, gates = self._shared.partial_output(x), self._shared_gate(x)[:, :1]
        gated = sigmoid_gate(shared.flatten(0, 1), gates.expand(len(shared), -1, -1).flatten(0, 1))
        return super().partial_output(x).add_(gated.view_as(shared))
