"""An MoE layer's routed experts. A TP slice has a shard of each one's inner width, or some whole ones."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch

from ekiden.kernels.activation import SWIGLU, Activation, gate, square_relu
from ekiden.kernels.fp8 import Rows, quantize, quantize_slices, unquantized
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.quantized import Matrix, activations_of
from ekiden.kernels.gemm.tiles import HEIGHTS, ROW_CLASSES
from ekiden.kernels.moe.routing import Owners, Routes, Shared, combine, dispatch_tokens
from ekiden.models.invariance import pin_form, sample_rows
from ekiden.models.linear import Linear, RowParallelLinear, check_accuracy
from ekiden.models.matrices import take_experts
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks

GATED_NAMES, NUMBERED_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# The check's steps, of 16, 32, 64 and more tokens, reach every length of an expert's last tile.
_SAMPLE_CUTS, _LEAST_SAMPLE_TOKENS = (16, 48, 112), 192


class Experts:
    """MLPs of one shape, run as grouped GEMMs on a GPU and one by one on a CPU.

    `names` are those of an expert's gate, up and down projections. Without a gate, the activation is squared ReLU.
    `biases` has the up and the down projection's, with a row for each of all the experts. The first has `own_rows`.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        count: int,
        width: int,
        inner: int,
        names: Sequence[str] = GATED_NAMES,
        activation: Activation = SWIGLU,
        biases: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        self._count, self._ranks = count, (ranks := weights.ranks)
        if ranks.expert_parallel:
            self._own, self._slices = ranks.share(count, "count of experts"), 1
        else:
            self._own, self._slices = range(count), ranks.own_slices
        rows = own_rows(ranks, inner)
        columns = None if ranks.expert_parallel else rows
        up = take_experts(weights, name, self._own, count, dict.fromkeys(names[:-1], Shard((inner, width), rows)))
        down = take_experts(weights, name, self._own, count, {names[-1]: Shard((width, inner), None, columns)})
        self.scaling, self._stacks = activations_of(up), (up, down)
        up_bias, down_bias = (bias[self._own.start : self._own.stop] for bias in biases) if biases else (None, None)
        self._biases = up_bias, None if rows.start else down_bias  # Only an expert's first slice adds that.
        self._activation, self._has_gate = activation, len(names) > 2
        self._fuses_gate = self._has_gate and not self.scaling  # As in `Linear`.
        has_copies = self.scaling or activations_of(down)  # Otherwise the activation is fused, or in place.
        self.values_per_assignment = len(rows) * (4 if has_copies else 1) + self._slices * width
        self._height: int | None = None  # If the grouped GEMM is pinned to one.
        self.linears: list[Linear] = []
        if up.device.type == "cpu":
            layers: Sequence[Callable[..., Linear]] = Linear, partial(RowParallelLinear, slices=self._slices)
            for layer, stack, bias in zip(layers, self._stacks, self._biases, strict=True):
                self.linears += map(layer, _split(stack, len(self._own)), repeat(None) if bias is None else bias)
            del self._stacks  # The layers have copies, in oneDNN's layout.

    def __call__(
        self, x: Rows, ids: torch.Tensor, routing_weights: torch.Tensor, shared: Shared | None = None
    ) -> torch.Tensor:
        """Return each of this rank's slices' partial sum of the tokens' weighted expert outputs."""
        own_ids, owners = ids - self._own.start if self._own.start else ids, None
        if self._ranks.expert_parallel and self._ranks.slices > 1:
            owners = Owners(own_ids, self._count // self._ranks.slices, self._ranks.own_slices)
        outputs = (self._run_one_by_one if self.linears else self._run_grouped)(x, own_ids)
        return combine(outputs, routing_weights, owners, shared)

    def check(self, dtype: torch.dtype, top_k: int) -> list[str]:
        """Check that the grouped GEMM's forms are batch-invariant. Returns its name if it needs a slower form."""
        (up, down), top_k = self._stacks, min(top_k, len(self._own))
        pinned = (
            self._pin_height(up, self._biases[0], dtype, top_k, self._fuses_gate, 1, 1),
            self._pin_height(down, self._biases[1], dtype, top_k, False, top_k, self._slices),
        )
        self._height = None if pinned == (None, None) else HEIGHTS - 1
        return [] if self._height is None else ["the experts' grouped GEMM"]

    def _run_grouped(self, x: Rows, own_ids: torch.Tensor) -> torch.Tensor:
        """Return [slices, assignments, width]. The rows of other ranks' experts hold anything."""
        (up, down), (up_bias, down_bias), height, slices = self._stacks, self._biases, self._height, self._slices
        if len(self._own) < self._count and height is None:  # Only some of the assignments are this rank's.
            height = bisect_left(ROW_CLASSES, own_ids.numel() / self._count)
        routes, x = dispatch_tokens(own_ids, len(self._own), always=height is not None), quantize(x, self.scaling)
        inner = gemm(x, up, self._fuses_gate, routes, height, bias=up_bias, activation=self._activation)
        gates_late = self._has_gate and not self._fuses_gate and self._activation == SWIGLU
        if not (self._fuses_gate or gates_late):
            inner = self._activate(inner)
        activated = quantize(inner, activations_of(down) if slices == 1 else None, gates_late)
        if slices > 1:
            activated = quantize_slices(unquantized(activated), activations_of(down), slices)
        outputs = gemm(activated, down, False, routes, height, slices=slices, bias=down_bias)
        return outputs.view(slices, own_ids.numel(), -1)

    def _run_one_by_one(self, x: Rows, own_ids: torch.Tensor) -> torch.Tensor:
        x, count = unquantized(x), len(self._own)
        outputs = x.new_empty(self._slices, own_ids.numel(), x.shape[1])
        for expert in filter(range(count).__contains__, own_ids.unique().tolist()):
            assignments = (own_ids.flatten() == expert).nonzero()[:, 0]
            inner = self._activate(self.linears[expert](x[assignments // own_ids.shape[1]]))
            outputs[:, assignments] = self.linears[count + expert](inner)
        return outputs

    def _pin_height(
        self,
        stack: Matrix,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        top_k: int,
        gating: bool,
        rows_per_token: int,
        slices: int,
    ) -> int | None:
        """Send some tokens to the first experts in every form: each height, with their assignments listed or not."""
        device, count, depth = stack.device, len(self._own), stack.shape[1]
        size = torch.Size([stack.shape[0] // count * top_k, rows_per_token * depth])
        x, forms = sample_rows(size, dtype, device, least=_LEAST_SAMPLE_TOKENS), 1 + HEIGHTS

        def run_step(x: torch.Tensor, form: int, **epilogue: Any) -> torch.Tensor:
            ids = torch.arange(top_k, dtype=torch.int32, device=device).repeat(len(x), 1)
            routes = dispatch_tokens(ids, count, always=True) if form else Routes(ids, count)
            rows = quantize_slices(x.view(-1, depth), activations_of(stack), slices)
            outputs = gemm(rows, stack, gating, routes, max(0, form - 1), slices=slices, **epilogue)
            return outputs.view(slices, len(x), top_k, -1).movedim(0, 2)

        def run(x: torch.Tensor, form: int) -> torch.Tensor:
            steps = x.tensor_split(_SAMPLE_CUTS)
            return torch.cat([run_step(step, form, bias=bias, activation=self._activation) for step in steps])

        kernel = f"the grouped GEMM with a {stack.shape[0]}x{depth} weight"
        pinned, first = pin_form(kernel, run, forms, x), run_step(x, forms - 1)[0, 0].float().sum(dim=0)
        check_accuracy(kernel, stack, x.view(-1, depth), first, gating, count, slices)
        return pinned

    def _activate(self, inner: torch.Tensor) -> torch.Tensor:
        return gate(inner, self._activation) if self._has_gate else square_relu(inner)


def own_rows(ranks: Ranks, inner: int) -> range:
    """This rank's share of the inner width of each expert that it has."""
    return range(inner) if ranks.expert_parallel else ranks.share(inner, "experts' width")


def _split(stack: Matrix, count: int) -> list[Matrix]:
    rows = stack.shape[0] // count
    return [stack[index * rows : (index + 1) * rows] for index in range(count)]
