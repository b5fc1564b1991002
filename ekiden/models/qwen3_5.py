"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest. The MLP is dense, or an MoE."""

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.fp8 import Rows
from ekiden.kernels.moe.routing import Shared
from ekiden.models.attention import Attention
from ekiden.models.delta_net import GatedDeltaNet
from ekiden.models.experts import Experts
from ekiden.models.layers import GatedMlp, Mixer, Mlp, layer_index, read_activation
from ekiden.models.linear import Linear
from ekiden.models.matrices import take_plain
from ekiden.models.moe import SoftmaxMoe
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights

_GATE_ROWS = 8  # All but one are padding, as cuBLASLt's fast kernels need aligned rows.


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


class _Moe(SoftmaxMoe):
    """Routed experts, beside a shared one that each token weighs by a gate. The router's GEMM computes that too."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        count, hidden = config.num_experts, config.hidden_size
        logits, gate = Shard((count, hidden)), Shard((1, hidden), range(_GATE_ROWS))
        router = Linear(take_plain(weights, {f"{name}.gate": logits, f"{name}.shared_expert_gate": gate}))
        experts = Experts(
            weights, f"{name}.experts", count, hidden, config.moe_intermediate_size, activation=read_activation(config)
        )
        super().__init__(config, weights.ranks, router, experts, normalize=True)
        inner = config.shared_expert_intermediate_size
        self._shared = GatedMlp(config, weights, f"{name}.shared_expert", bias=False, inner=inner)
        self.linears = *self.linears, *self._shared.linears
        self.values_per_token += hidden

    def __call__(self, x: Rows) -> torch.Tensor:
        logits, gates = self._router(x).tensor_split([-_GATE_ROWS], dim=1)
        return self._mix(x, logits, Shared(self._shared.partial_output(x), gates[:, 0]))
