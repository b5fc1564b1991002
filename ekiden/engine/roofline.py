"""Estimates a step's time on a GPU that is not at hand, from its data sheet. docs/sizing.md has the error."""

from dataclasses import dataclass
from typing import NamedTuple

from ekiden.cache.layout import CacheKind
from ekiden.kernels.gemm.quantized import Matrix, activations_of
from ekiden.models.model import Model


class Card(NamedTuple):
    gibibytes: float  # As the driver reports them.
    bandwidth: float  # Bytes per second, of its memory
    link: float  # and to another card of its node, one way.
    flops: float  # In dense bfloat16.
    has_fp8: bool = True


CARDS = {
    "A100-40GB": Card(40, 1.555e12, 300e9, 312e12, has_fp8=False),
    "A100": Card(80, 2.04e12, 300e9, 312e12, has_fp8=False),
    "L40S": Card(45, 0.864e12, 25e9, 362e12),
    "H100": Card(79.6, 3.35e12, 450e9, 989e12),
    "H100-PCIe": Card(79.6, 2.0e12, 50e9, 756e12),
    "H100-NVL": Card(93.6, 3.9e12, 50e9, 835e12),
    "H200": Card(140.4, 4.8e12, 450e9, 989e12),
    "B200": Card(179, 7.7e12, 900e9, 2250e12),
}
# The shares of the data sheet that the kernels reach on an H100, and what a layer's small kernels take.
_MEMORY_SHARE, _GEMM_SHARE, _ATTENTION_SHARE, _LAYER_SECONDS = 0.85, 0.68, 0.46, 20e-6
# These are assumed, not measured: a node's size, the network's rate for each card, and a collective's latency.
NODE_GPUS, NETWORK_BYTES_PER_SECOND, _NODE_SECONDS, _NETWORK_SECONDS = 8, 40e9, 15e-6, 40e-6


@dataclass(frozen=True)
class Roofline:
    """A step takes its GEMMs' reading or their arithmetic, whichever is longer, and then attention and collectives."""

    card: Card
    model: Model  # One rank's.

    def decode_seconds(self, streams: int, context: float) -> float:
        """A step of this many streams, each after so many tokens."""
        model, read = self.model, 0.0
        for group in model.layout.groups:
            keys = min(context, group.window or model.most_keys or context)
            read += group.block_bytes * (2 if group.kind is CacheKind.STATE else keys / model.layout.page_tokens)
        own = -(-streams // model.weights.ranks.size) if model.layout.by_request else streams
        attention = max(read / (_MEMORY_SHARE * self.card.bandwidth), self._attention_seconds(context))
        return self._layers_seconds(streams, streams) + own * attention

    def prefill_seconds(self, tokens: int, step_tokens: int) -> float:
        """A whole prompt, in steps of up to this size."""
        steps = -(-tokens // step_tokens)
        return steps * self._layers_seconds(tokens / steps, 0) + tokens * self._attention_seconds(tokens / 2)

    def _layers_seconds(self, tokens: float, samples: int) -> float:
        model, weights = self.model, self.model.weights
        read, flops = 0.0, samples * self._flops(model.vocabulary.head.linear.weight)
        for stack, stack_bytes, count in weights.expert_stacks:
            chosen = model.experts_per_token / count
            read -= stack_bytes * (1 - chosen) ** tokens  # What no token has chosen.
            flops += tokens * chosen * self._flops(stack)
        read += weights.nbytes - model.vocabulary.embed.table.nbytes * (not model.vocabulary.tied)
        flops += tokens * sum(self._flops(linear.weight) for linear in model.linears)
        gemms = max(read / (_MEMORY_SHARE * self.card.bandwidth), flops / (_GEMM_SHARE * self.card.flops))
        sums = model.num_sublayers * self._all_reduce_seconds(tokens) + tokens * self._slices_seconds()
        return gemms + sums + model.num_sublayers * _LAYER_SECONDS / 2

    def _slices_seconds(self) -> float:
        """Several slices on a rank each write a token's partial sums, which are read again."""
        model, weights, ranks = self.model, self.model.weights, self.model.weights.ranks
        split_experts = 0 if ranks.expert_parallel else len(weights.expert_stacks) // 2 * model.experts_per_token
        values = 2 * (ranks.own_slices - 1) * (model.num_sublayers + split_experts) * model.hidden_size
        return values * weights.dtype.itemsize / (_MEMORY_SHARE * self.card.bandwidth)

    def _flops(self, weight: Matrix) -> float:
        """Of one token, as bfloat16 would count them for the same time."""
        return weight.shape.numel() * (1 if activations_of(weight) and self.card.has_fp8 else 2)

    def _attention_seconds(self, context: float) -> float:
        """The arithmetic of one token."""
        flops = sum(
            4 * mixer.heads.queries * mixer.heads.width * min(context, mixer.window or mixer.most_keys or context)
            for mixer in self.model.mixers.values()
            if mixer.heads
        )
        return flops / (_ATTENTION_SHARE * self.card.flops)

    def _all_reduce_seconds(self, tokens: float) -> float:
        if (ranks := self.model.weights.ranks.size) == 1:
            return 0
        sent = 2 * (ranks - 1) / ranks * tokens * self.model.hidden_size * self.model.weights.dtype.itemsize
        if ranks > NODE_GPUS:
            return _NETWORK_SECONDS + sent / NETWORK_BYTES_PER_SECOND
        return _NODE_SECONDS + sent / self.card.link
