"""gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and a clamped SwiGLU."""

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.activation import Activation
from ekiden.models.attention import Attention
from ekiden.models.experts import Experts, own_rows
from ekiden.models.layers import Mlp
from ekiden.models.linear import Linear
from ekiden.models.matrices import take_plain
from ekiden.models.moe import SoftmaxMoe
from ekiden.models.shards import Expected, Part, Shard
from ekiden.models.weights import Weights

_ALPHA = 1.702


def gpt_oss(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, Mlp]:
    bias, count = config.attention_bias, config.num_local_experts
    attention = Attention(
        config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=False, sinks=True
    )
    router = Linear(
        take_plain(weights, {f"{name}.mlp.router": Shard((count, config.hidden_size))}),
        weights.take({f"{name}.mlp.router.bias": (count,)}),
    )
    experts = _experts(config, weights, f"{name}.mlp.experts")
    return attention, SoftmaxMoe(config, weights.ranks, router, experts, normalize=True)


def _experts(config: PreTrainedConfig, weights: Weights, name: str) -> Experts:
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    rows = own_rows(weights.ranks, inner)

    def apart(interleaved: torch.Tensor) -> torch.Tensor:
        return interleaved.unflatten(1, (-1, 2))[:, rows.start : rows.stop].mT.flatten(1)

    up_bias = Part((count, 2 * len(rows)), {f"{name}.gate_up_proj_bias": Expected((count, 2 * inner))}, apart)
    biases = weights.take_parts([up_bias]), weights.take({f"{name}.down_proj_bias": (count, hidden)})
    alpha, limit = float(getattr(config, "swiglu_alpha", _ALPHA)), float(getattr(config, "swiglu_limit", 7))
    return Experts(weights, name, count, hidden, inner, activation=Activation(alpha, limit=limit), biases=biases)
