"""MiniMax-M2: GQA whose QK norm spans all heads, and experts that are chosen by sigmoid scores."""

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.fp8 import Rows
from ekiden.kernels.norm import add_norm
from ekiden.models.attention import Attention
from ekiden.models.experts import NUMBERED_NAMES, Experts
from ekiden.models.layers import Heads, Mlp, read_activation
from ekiden.models.moe import GroupedRouter
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


def minimax_m2(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Attention, Mlp]:
    return _Attention(config, weights, f"{name}.self_attn"), _Moe(config, weights, f"{name}.block_sparse_moe")


def normalize_minimax_m2_config(config: PreTrainedConfig) -> None:
    """Describe its router as DeepSeek's with one group."""
    config.n_routed_experts, config.n_group, config.topk_group = config.num_local_experts, 1, 1
    config.norm_topk_prob, config.routed_scaling_factor = True, 1


class _Attention(Attention):
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        super().__init__(config, weights, name, qkv_bias=False, out_bias=False, head_norm=False)
        heads, self._eps = Heads.of(config), config.rms_norm_eps
        # A rank norms all ranks' heads and keeps its own, so its weights may stand in for theirs.
        self._gammas = [
            weights.take(
                {f"{name}.{part}_norm.weight": Shard((count * heads.width,), [*heads.rows(own)] * (count // len(own)))}
            )
            for part, count, own in zip("qk", heads[:2], heads.share(weights.ranks), strict=True)
        ]

    def _project(self, x: Rows) -> torch.Tensor:
        qkv, widths, ranks = super()._project(x), [count * self.heads.width for count in self.heads[:2]], self._ranks
        for own, gamma in zip(qkv[:, : sum(widths)].split(widths, dim=1), self._gammas, strict=True):
            copies = ranks.size * own.shape[1] // len(gamma)  # Of a KV head, on neighbouring ranks.
            whole = ranks.all_gather(own.contiguous())[::copies].transpose(0, 1) if ranks.size > 1 else own
            normed = add_norm(whole.flatten(1).contiguous(), None, gamma, self._eps)
            own.copy_(normed.split(own.shape[1], dim=1)[ranks.rank // copies])
        return qkv


class _Moe(Mlp):
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        count, self._ranks = config.num_local_experts, weights.ranks
        self._router = GroupedRouter(config, weights, f"{name}.gate", bias_owner=name)
        sizes = count, config.hidden_size, config.intermediate_size
        self._experts = Experts(weights, f"{name}.experts", *sizes, NUMBERED_NAMES, read_activation(config))
        self.linears, self.scaling = self._experts.linears, self._experts.scaling
        self.values_per_token = self._router.top_k * self._experts.values_per_assignment + 8 * count

    def __call__(self, x: Rows) -> torch.Tensor:
        return self._ranks.all_reduce(self._experts(x, *self._router(x)))

    def check(self, dtype: torch.dtype) -> list[str]:
        return self._router.check(dtype) + self._experts.check(dtype, self._router.top_k)
