"""Mixture-of-experts (MoE) layers. Under tensor parallelism, each rank has a shard of every expert's inner width."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import SWIGLU, Activation, gate, square_relu
from ekiden.kernels.fp8 import Rows, quantize, unquantized
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.matmul import matmul_in_float32
from ekiden.kernels.gemm.quantized import Matrix, activations_of
from ekiden.kernels.gemm.tiles import HEIGHTS
from ekiden.kernels.moe.routing import GroupedTopK, Routes, choose_experts, choose_in_groups, combine, dispatch_tokens
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.layers import GatedMlp, read_activation
from ekiden.models.linear import Linear, check_accuracy
from ekiden.models.matrices import take_experts
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks

GATED_NAMES, NUMBERED_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """The routed experts: MLPs of one shape, run as grouped GEMMs on a GPU and one by one on a CPU.

    `names` are those of an expert's gate, up and down projections. Without a gate, the activation is squared ReLU.
    Without an `activation`, a subclass gates.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        count: int,
        width: int,
        inner: int,
        names: Sequence[str] = GATED_NAMES,
        activation: Activation | None = SWIGLU,
    ) -> None:
        rows = weights.ranks.share(inner, "experts' width")
        up = take_experts(weights, name, count, dict.fromkeys(names[:-1], Shard((inner, width), rows)))
        down = take_experts(weights, name, count, {names[-1]: Shard((width, inner), None, rows)})
        self.scaling = activations_of(up)
        self._count, self._stacks, self.linears = count, (up, down), []
        self._activation = activation if len(names) > 2 else None
        self._gating = self._activation == SWIGLU
        self._fuses_gate = self._gating and not self.scaling  # As in `Linear`.
        is_fused = activation == SWIGLU and not (self.scaling or activations_of(down))
        self.values_per_assignment = len(rows) * (1 if is_fused else 3 if activation == SWIGLU else 4) + width
        self._height: int | None = None  # If the grouped GEMM is pinned to one.
        if up.device.type == "cpu":
            self.linears = [*_split_experts(up, count, self._gating), *_split_experts(down, count, gating=False)]
            del self._stacks  # The layers have copies, in oneDNN's layout.

    def __call__(self, x: Rows, ids: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
        """Return this rank's partial sum of each token's weighted expert outputs, before the all-reduce."""
        if x.is_cuda:
            routes, (up, down) = dispatch_tokens(ids, self._count, always=self._height is not None), self._stacks
            inner = self._activate(
                gemm(quantize(x, self.scaling), up, self._fuses_gate, routes, self._height), ids.flatten()
            )
            activated = quantize(inner, activations_of(down), self._gating > self._fuses_gate)
            return combine(
                self._finish(gemm(activated, down, False, routes, self._height), ids.flatten()), routing_weights
            )
        x = unquantized(x)
        outputs = x.new_empty(ids.numel(), x.shape[1])
        for expert in ids.unique().tolist():
            assignments = (ids.flatten() == expert).nonzero()[:, 0]
            inner = self._activate(self.linears[expert](x[assignments // ids.shape[1]]), ids.flatten()[assignments])
            outputs[assignments] = self.linears[self._count + expert](inner)
        return combine(self._finish(outputs, ids.flatten()), routing_weights)

    def check(self, dtype: torch.dtype, top_k: int) -> list[str]:
        """Check that the grouped GEMM's forms are batch-invariant. Returns its name if it needs a slower form."""
        up, down = self._stacks
        pinned = (
            self._pin_height(up, dtype, top_k, self._fuses_gate, 1),
            self._pin_height(down, dtype, top_k, False, top_k),
        )
        self._height = None if pinned == (None, None) else HEIGHTS - 1
        return [] if self._height is None else ["the experts' grouped GEMM"]

    def _pin_height(
        self, stack: Matrix, dtype: torch.dtype, top_k: int, gating: bool, rows_per_token: int
    ) -> int | None:
        """Send some tokens to the first experts in every form: each height, with their assignments listed or not."""
        device = stack.device
        x = sample_rows(
            torch.Size([stack.shape[0] // self._count * top_k, rows_per_token * stack.shape[1]]), dtype, device
        )
        ids = torch.arange(top_k, dtype=torch.int32, device=device).repeat(len(x), 1)
        forms = [(Routes(ids, self._count), 0)]
        forms += [(dispatch_tokens(ids, self._count, always=True), height) for height in range(HEIGHTS)]

        def run(x: torch.Tensor, form: int) -> torch.Tensor:
            rows = quantize(x.view(-1, stack.shape[1]), activations_of(stack))
            return gemm(rows, stack, gating, *forms[form]).view(len(x), top_k, -1)

        kernel = f"the grouped GEMM with a {stack.shape[0]}x{stack.shape[1]} weight"
        pinned = pin_form(kernel, run, len(forms), x)
        check_accuracy(kernel, stack, x.view(-1, stack.shape[1]), run(x, len(forms) - 1)[0, 0], gating, self._count)
        return pinned

    def _activate(self, inner: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`ids` has the expert of each row, here and in `_finish`."""
        if not self._activation:
            return square_relu(inner)
        return inner if self._gating else gate(inner, self._activation)

    def _finish(self, outputs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return outputs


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
        return self._ranks.all_reduce(self.partial_output(x))

    def partial_output(self, x: Rows) -> torch.Tensor:
        return self._experts(x, *choose_experts(self._router(x), self._top_k, self._normalize))

    def check(self, dtype: torch.dtype) -> list[str]:
        return self._experts.check(dtype, self._top_k)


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
        router = Linear(weights.take({f"{name}.gate.weight": (config.num_experts, config.hidden_size)}))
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
        self._weight = weights.take({f"{name}.weight": (count, config.hidden_size)})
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
        return self._ranks.all_reduce(self._experts(x, *self._router(x)).add_(self._shared.partial_output(x)))

    def check(self, dtype: torch.dtype) -> list[str]:
        return self._router.check(dtype) + self._experts.check(dtype, self._router.top_k)


def _split_experts(stack: Matrix, count: int, gating: bool) -> list[Linear]:
    rows = stack.shape[0] // count
    return [Linear(stack[index * rows : (index + 1) * rows], gating=gating) for index in range(count)]
