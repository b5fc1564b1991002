"""Nemotron-H. A layer is one of Mamba-2, attention without RoPE, an MLP, or an MoE."""

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import square_relu
from ekiden.kernels.fp8 import Rows
from ekiden.kernels.moe.routing import Shared
from ekiden.models.attention import Attention
from ekiden.models.experts import Experts
from ekiden.models.latent_tail import LatentTail
from ekiden.models.layers import Mixer, Mlp, layer_index
from ekiden.models.linear import Linear, RowParallelLinear
from ekiden.models.mamba import Mamba
from ekiden.models.moe import GroupedRouter
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


def nemotron_h(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Mixer | Mlp]:
    kind, name = config.layers_block_type[layer_index(name)], f"{name}.mixer"
    if kind == "linear_attention":
        return (Mamba(config, weights, name),)
    if kind == "full_attention":
        return (Attention(config, weights, name, qkv_bias=False, out_bias=False, head_norm=False),)
    return (_Moe(config, weights, name) if kind == "moe" else _Relu2Mlp(config, weights, name),)


def normalize_nemotron_h_config(config: PreTrainedConfig) -> None:
    """Give the config the fields that the shared layers read. The model ignores the rope_theta of published configs."""
    config.rms_norm_eps, config.rope_parameters = config.layer_norm_epsilon, None


class _Relu2Mlp(Mlp):
    values_per_token = 0

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, inner: int = 0) -> None:
        if config.mlp_hidden_act != "relu2":
            raise StartupError(f"the activation {config.mlp_hidden_act!r} is not supported in Nemotron-H; relu2 is")
        hidden, inner, self._ranks = config.hidden_size, inner or config.intermediate_size, weights.ranks
        rows = weights.ranks.share(inner, "MLP width")
        self._up = Linear.fused(weights, {f"{name}.up_proj": Shard((inner, hidden), rows)}, config.mlp_bias)
        self._down = RowParallelLinear.load(weights, f"{name}.down_proj", hidden, inner, config.mlp_bias)
        self.linears, self.scaling = (self._up, self._down), self._up.scaling

    def __call__(self, x: Rows) -> torch.Tensor:
        return self._ranks.all_reduce(self.partial_output(x))

    def partial_output(self, x: Rows) -> torch.Tensor:
        return self._down(square_relu(self._up(x)))


class _Moe(Mlp):
    """Nemotron-H's MoE. With a moe_latent_size it is a latent MoE: the routed experts work in that narrow space."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        hidden, latent, count = config.hidden_size, config.moe_latent_size, config.n_routed_experts
        if latent and config.mlp_bias:
            raise StartupError("mlp_bias is not supported beside a moe_latent_size")
        self._ranks, self._router = weights.ranks, GroupedRouter(config, weights, f"{name}.gate")
        self._experts = Experts(
            weights, f"{name}.experts", count, latent or hidden, config.moe_intermediate_size, ("up_proj", "down_proj")
        )
        self._shared = _Relu2Mlp(config, weights, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
        self._latent: tuple[Linear, LatentTail] | None = None
        if latent:
            to_latent = Linear.fused(weights, {f"{name}.fc1_latent_proj": Shard((latent, hidden))})
            self._latent = to_latent, LatentTail(weights, f"{name}.fc2_latent_proj", None, hidden, latent)
        self.linears = *self._shared.linears, *self._experts.linears, *(self._latent[:1] if self._latent else ())
        self.scaling = self._shared.scaling
        self.values_per_token = self._router.top_k * self._experts.values_per_assignment + 8 * count + 2 * hidden

    def __call__(self, x: Rows) -> torch.Tensor:
        routing, shared = self._router(x), self._shared.partial_output(x)
        if not self._latent:
            return self._ranks.all_reduce(self._experts(x, *routing, Shared(shared)))
        to_latent, tail = self._latent
        return tail(self._experts(to_latent(x), *routing), shared)

    def check(self, dtype: torch.dtype) -> list[str]:
        tail = self._latent[1].check(dtype) if self._latent else []
        return self._router.check(dtype) + self._experts.check(dtype, self._router.top_k) + tail
