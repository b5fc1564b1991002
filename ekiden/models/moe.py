"""Mixture-of-experts (MoE) layers: their routers, and any shared experts."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import Rows, unquantized
from ekiden.kernels.gemm.matmul import matmul_in_float32
from ekiden.kernels.gemm.tiles import HEIGHTS
from ekiden.kernels.moe.routing import GroupedTopK, Shared, choose_experts, choose_in_groups
from ekiden.models.experts import GATED_NAMES, Experts
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.layers import GatedMlp, read_activation
from ekiden.models.linear import Linear
from ekiden.models.matrices import take_plain
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks


class SoftmaxMoe:
    """An MoE layer with a softmax top-k router."""

    def __init__(
        self, config: PreTrainedConfig, ranks: Ranks, router: Linear, experts: Experts, normalize: bool
    ) -> None:
        count, self._top_k, self._normalize = config.num_experts, config.num_experts_per_tok, normalize
        if self._top_k > count:
            raise StartupError(f"config.json sends a token to {self._top_k} experts, and has only {count}")
        self._ranks, self._router, self._experts = ranks, router, experts
        self.linears: Sequence[Linear] = router, *experts.linears
        self.scaling = experts.scaling
        self.values_per_token = self._top_k * experts.values_per_assignment + 2 * count

    def __call__(self, x: Rows) -> torch.Tensor:
        return self._mix(x, self._router(x))

    def check(self, dtype: torch.dtype) -> list[str]:
        return self._experts.check(dtype, self._top_k)

    def _mix(self, x: Rows, logits: torch.Tensor, shared: Shared | None = None) -> torch.Tensor:
        return self._ranks.all_reduce(self._experts(x, *choose_experts(logits, self._top_k, self._normalize), shared))


class MoeMlp(SoftmaxMoe):
    """Mixtral's and Qwen3's."""

    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        name: str,
        *,
        inner: int,
        normalize: bool,
        names: Sequence[str] = GATED_NAMES,
    ) -> None:
        router = Linear(take_plain(weights, {f"{name}.gate": Shard((config.num_experts, config.hidden_size))}))
        experts = Experts(
            weights, f"{name}.experts", config.num_experts, config.hidden_size, inner, names, read_activation(config)
        )
        super().__init__(config, weights.ranks, router, experts, normalize)


class GroupedRouter:
    """DeepSeek's grouped top-k router, which first chooses among groups of experts."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, bias_owner: str = "") -> None:
        count, self.top_k = config.n_routed_experts, config.num_experts_per_tok
        groups = self._groups = GroupedTopK(
            config.n_group, config.topk_group, config.num_experts_per_tok, bool(config.norm_topk_prob),
            float(config.routed_scaling_factor),
        )  # fmt: skip
        members = count // groups.num_groups
        if (
            count % groups.num_groups
            or members < 2
            or groups.top_groups > groups.num_groups
            or groups.top_k > groups.top_groups * members
        ):
            raise StartupError(
                f"config.json sends a token to {groups.top_k} experts in {groups.top_groups} of {groups.num_groups} "
                f"groups, which {count} experts do not allow"
            )
        self._weight = take_plain(weights, {name: Shard((count, config.hidden_size))})
        self._bias = weights.take({f"{bias_owner or name}.e_score_correction_bias": (count,)}, dtype=torch.float32)
        self._form: int | None = None

    def __call__(self, x: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        return choose_in_groups(matmul_in_float32(unquantized(x), self._weight, self._form), self._bias, self._groups)

    def check(self, dtype: torch.dtype) -> list[str]:
        kernel, x = "the router's GEMM", sample_rows(self._weight.shape, dtype, self._weight.device)
        self._form = pin_form(kernel, lambda x, form: matmul_in_float32(x, self._weight, form), HEIGHTS, x)
        return [] if self._form is None else [kernel]


class SharedExpertsMoe:
    """An MoE layer with routed experts, beside shared ones that take every token."""

    def __init__(
        self, config: PreTrainedConfig, weights: Weights, name: str, names: Sequence[str] = GATED_NAMES, width: int = 0
    ) -> None:
        """`width` is that of the routed experts' inputs, if it is not the hidden size."""
        count, hidden, inner = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        self._ranks, self._router = weights.ranks, GroupedRouter(config, weights, f"{name}.gate")
        self._experts = Experts(
            weights, f"{name}.experts", count, width or hidden, inner, names, read_activation(config)
        )
        shared = inner * config.n_shared_experts
        self._shared = GatedMlp(config, weights, f"{name}.shared_experts", bias=False, inner=shared)
        self.linears: Sequence[Linear] = *self._shared.linears, *self._experts.linears
        self.scaling = self._experts.scaling
        self.values_per_token = self._router.top_k * self._experts.values_per_assignment + 8 * count + hidden

    def __call__(self, x: Rows) -> torch.Tensor:
        return self._ranks.all_reduce(self._experts(x, *self._router(x), Shared(self._shared.partial_output(x))))

    def check(self, dtype: torch.dtype) -> list[str]:
        return self._router.check(dtype) + self._experts.check(dtype, self._router.top_k)
