"""Mixtures of experts. Each rank has a share of every expert's inner width."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.general_matmul import general_matmul
from ekiden.kernels.matmul import matmul_in_float32
from ekiden.kernels.quantized import Matrix, Quantized
from ekiden.kernels.routing import Groups, choose_experts, choose_in_groups, combine, list_visits
from ekiden.models.layers import GatedMlp, check_activation
from ekiden.models.linear import Linear, check_kernel, take_matrix
from ekiden.models.parts import Part
from ekiden.models.weights import Weights

GATED_NAMES = "gate_proj", "up_proj", "down_proj"


class Experts:
    """Gated MLPs of one shape. `names` are those of each one's gate, value and output."""

    def __init__(
        self, weights: Weights, name: str, count: int, width: int, inner: int, names: Sequence[str] = GATED_NAMES
    ) -> None:
        own, each = weights.ranks.share(inner, "experts' width"), [f"{name}.{index}" for index in range(count)]
        up = take_matrix(weights, {f"{one}.{part}": Part((inner, width), own) for one in each for part in names[:2]})
        down = take_matrix(weights, {f"{one}.{names[2]}": Part((width, inner), None, own) for one in each})
        self.values_per_visit = len(own) + width
        self._count, self._stacks, self.linears = count, (up, down), []
        if (up.codes if isinstance(up, Quantized) else up).is_cpu:
            self.linears = [*_split(up, count, gating=True), *_split(down, count, gating=False)]
            del self._stacks  # The layers have copies, in the matrix library's layout.

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """This rank's part of each token's weighted sum over its experts."""
        if x.is_cuda:
            routes, (up, down) = list_visits(ids, self._count), self._stacks
            return combine(general_matmul(general_matmul(x, up, True, routes), down, False, routes), shares)
        answers = x.new_empty(ids.numel(), x.shape[1])
        for expert in ids.unique().tolist():
            visits = (ids.flatten() == expert).nonzero()[:, 0]
            answers[visits] = self.linears[self._count + expert](self.linears[expert](x[visits // ids.shape[1]]))
        return combine(answers, shares)

    def check(self, dtype: torch.dtype, top_k: int) -> None:
        ids = torch.arange(top_k, dtype=torch.int32, device="cuda").repeat(16, 1)
        for stack, gating in zip(self._stacks, (True, False), strict=True):
            check_kernel(stack, dtype, gating, list_visits(ids, self._count))


class SparseMlp:
    """A router chooses each token's experts."""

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
        check_activation(config)
        count, self._top_k, self._normalize = config.num_experts, config.num_experts_per_tok, normalize
        if self._top_k > count:
            raise StartupError(f"config.json sends a token to {self._top_k} experts, and has only {count}")
        self._ranks = weights.ranks
        self._router = Linear(weights.take({f"{name}.gate.weight": (count, config.hidden_size)}))
        self._experts = Experts(weights, f"{name}.experts", count, config.hidden_size, inner, names)
        self.linears: Sequence[Linear] = self._router, *self._experts.linears
        self.values_per_token = self._top_k * self._experts.values_per_visit + 2 * count

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._ranks.sum(self._experts(x, *choose_experts(self._router(x), self._top_k, self._normalize)))

    def check(self, dtype: torch.dtype) -> None:
        self._experts.check(dtype, self._top_k)


class GroupedMlp:
    """DeepSeek's router, which chooses among groups of experts, beside shared experts that take every token."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        count, hidden, inner = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        own = self._groups = Groups(
            config.n_group, config.topk_group, config.num_experts_per_tok, bool(config.norm_topk_prob),
            float(config.routed_scaling_factor),
        )  # fmt: skip
        members = count // own.total
        if count % own.total or members < 2 or own.chosen > own.total or own.top_k > own.chosen * members:
            raise StartupError(
                f"config.json sends a token to {own.top_k} experts in {own.chosen} of {own.total} groups, which "
                f"{count} experts do not allow"
            )
        self._ranks = weights.ranks
        self._router = weights.take({f"{name}.gate.weight": (count, hidden)})
        self._bias = weights.take({f"{name}.gate.e_score_correction_bias": (count,)}, dtype=torch.float32)
        self._experts = Experts(weights, f"{name}.experts", count, hidden, inner)
        shared = inner * config.n_shared_experts
        self._shared = GatedMlp(config, weights, f"{name}.shared_experts", bias=False, inner=shared)
        self.linears: Sequence[Linear] = *self._shared.linears, *self._experts.linears
        self.values_per_token = own.top_k * self._experts.values_per_visit + 8 * count + hidden

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        choice = choose_in_groups(matmul_in_float32(x, self._router), self._bias, self._groups)
        return self._ranks.sum(self._experts(x, *choice).add_(self._shared.own_part(x)))

    def check(self, dtype: torch.dtype) -> None:
        self._experts.check(dtype, self._groups.top_k)


def _split(stack: Matrix, count: int, gating: bool) -> list[Linear]:
    rows = stack.shape[0] // count
    return [Linear(stack[index * rows : (index + 1) * rows], gating=gating) for index in range(count)]
