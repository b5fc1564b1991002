"""An MoE layer's routed experts. A TP slice has a shard of each one's inner width, or some whole ones."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch

from ekiden.kernels.activation import SWIGLU, Activation, gate, square_relu
from ekiden.kernels.fp8 import Rows, quantize, quantize_slices, unquantized
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.quantized import Matrix, activations_of
from ekiden.kernels.gemm.tiles import HEIGHTS, ROW_CLASSES
from ekiden.kernels.moe.routing import Owners, Routes, combine, dispatch_tokens
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.linear import Linear, RowParallelLinear, check_accuracy
from ekiden.models.matrices import take_experts
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights

GATED_NAMES, NUMBERED_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """MLPs of one shape, run as grouped GEMMs on a GPU and one by one on a CPU.

    `names` are those of an expert's gate, up and down projections. Without a gate, the activation is squared ReLU.
    Without an `activation`, a subclass gates. `down_bias` has a row for each of all the experts.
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
        down_bias: torch.Tensor | None = None,
    ) -> None:
        self._count, self._ranks = count, (ranks := weights.ranks)
        if ranks.expert_parallel:
            self._own, self._rows, self._slices = ranks.share(count, "count of experts"), range(inner), 1
        else:
            self._own, self._rows, self._slices = range(count), ranks.share(inner, "experts' width"), ranks.own_slices
        columns = None if ranks.expert_parallel else self._rows
        up = take_experts(weights, name, self._own, count, dict.fromkeys(names[:-1], Shard((inner, width), self._rows)))
        down = take_experts(weights, name, self._own, count, {names[-1]: Shard((width, inner), None, columns)})
        self.scaling, self._stacks = activations_of(up), (up, down)
        # Only an expert's first slice adds it.
        self._down_bias = None if down_bias is None or self._rows.start else down_bias[self._own.start : self._own.stop]
        self._activation = activation if len(names) > 2 else None
        self._gating = self._activation == SWIGLU
        self._fuses_gate = self._gating and not self.scaling  # As in `Linear`.
        is_fused = activation == SWIGLU and not (self.scaling or activations_of(down))
        self.values_per_assignment = len(self._rows) * (1 if is_fused else 4) + self._slices * width
        self._height: int | None = None  # If the grouped GEMM is pinned to one.
        self.linears: list[Linear] = []
        if up.device.type == "cpu":
            self.linears += [Linear(own, gating=self._gating) for own in _split(up, len(self._own))]
            biases = [None] * len(self._own) if self._down_bias is None else self._down_bias
            self.linears += map(partial(RowParallelLinear, slices=self._slices), _split(down, len(self._own)), biases)
            del self._stacks  # The layers have copies, in oneDNN's layout.

    def __call__(self, x: Rows, ids: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
        """Return each of this rank's slices' partial sum of the tokens' weighted expert outputs."""
        own_ids, owners = ids - self._own.start if self._own.start else ids, None
        if self._ranks.expert_parallel and self._ranks.slices > 1:
            owners = Owners(own_ids, self._count // self._ranks.slices, self._ranks.own_slices)
        outputs = (self._run_one_by_one if self.linears else self._run_grouped)(x, own_ids, ids.flatten())
        return combine(outputs, routing_weights, owners)

    def check(self, dtype: torch.dtype, top_k: int) -> list[str]:
        """Check that the grouped GEMM's forms are batch-invariant. Returns its name if it needs a slower form."""
        (up, down), top_k = self._stacks, min(top_k, len(self._own))
        pinned = (
            self._pin_height(up, dtype, top_k, self._fuses_gate, 1, 1),
            self._pin_height(down, dtype, top_k, False, top_k, self._slices),
        )
        self._height = None if pinned == (None, None) else HEIGHTS - 1
        return [] if self._height is None else ["the experts' grouped GEMM"]

    def _run_grouped(self, x: Rows, own_ids: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Return [slices, assignments, width]. The rows of other ranks' experts hold anything."""
        (up, down), height, slices = self._stacks, self._height, self._slices
        if len(self._own) < self._count and height is None:  # Only some of the assignments are this rank's.
            height = bisect_left(ROW_CLASSES, len(ids) / self._count)
        routes = dispatch_tokens(own_ids, len(self._own), always=height is not None)
        inner = self._activate(gemm(quantize(x, self.scaling), up, self._fuses_gate, routes, height), ids)
        activated = quantize(inner, activations_of(down) if slices == 1 else None, self._gating > self._fuses_gate)
        if slices > 1:
            activated = quantize_slices(unquantized(activated), activations_of(down), slices)
        return gemm(activated, down, False, routes, height, slices=slices, bias=self._down_bias).view(
            slices, len(ids), -1
        )

    def _run_one_by_one(self, x: Rows, own_ids: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        x, count = unquantized(x), len(self._own)
        outputs = x.new_empty(self._slices, len(ids), x.shape[1])
        for expert in filter(range(count).__contains__, own_ids.unique().tolist()):
            assignments = (own_ids.flatten() == expert).nonzero()[:, 0]
            inner = self._activate(self.linears[expert](x[assignments // own_ids.shape[1]]), ids[assignments])
            outputs[:, assignments] = self.linears[count + expert](inner)
        return outputs

    def _pin_height(
        self, stack: Matrix, dtype: torch.dtype, top_k: int, gating: bool, rows_per_token: int, slices: int
    ) -> int | None:
        """Send some tokens to the first experts in every form: each height, with their assignments listed or not."""
        device, count, depth = stack.device, len(self._own), stack.shape[1]
        x = sample_rows(torch.Size([stack.shape[0] // count * top_k, rows_per_token * depth]), dtype, device)
        ids = torch.arange(top_k, dtype=torch.int32, device=device).repeat(len(x), 1)
        forms = [(Routes(ids, count), 0)]
        forms += [(dispatch_tokens(ids, count, always=True), height) for height in range(HEIGHTS)]

        def run(x: torch.Tensor, form: int) -> torch.Tensor:
            rows = quantize_slices(x.view(-1, depth), activations_of(stack), slices)
            return gemm(rows, stack, gating, *forms[form], slices=slices).view(slices, len(x), top_k, -1).movedim(0, 2)

        kernel = f"the grouped GEMM with a {stack.shape[0]}x{depth} weight"
        pinned, first = pin_form(kernel, run, len(forms), x), run(x, len(forms) - 1)[0, 0].float().sum(dim=0)
        check_accuracy(kernel, stack, x.view(-1, depth), first, gating, count, slices)
        return pinned

    def _activate(self, inner: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`ids` has the expert of each row."""
        if not self._activation:
            return square_relu(inner)
        return inner if self._gating else gate(inner, self._activation)


def _split(stack: Matrix, count: int) -> list[Matrix]:
    rows = stack.shape[0] // count
    return [stack[index * rows : (index + 1) * rows] for index in range(count)]
