"""Multi-head and grouped-query attention (GQA)."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheSpec, Segment
from ekiden.kernels.activation import sigmoid_gate
from ekiden.kernels.attention.kv_cache import KVPages
from ekiden.kernels.attention.paged import PART_ROWS, attend
from ekiden.kernels.attention.rope import HeadNorm, rotate_and_cache
from ekiden.kernels.fp8 import Rows
from ekiden.models.layers import Batch, Heads, Mixer, StepSize, layer_index, take_gamma
from ekiden.models.linear import Linear
from ekiden.models.rotary import rotary_width
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.models.windows import sliding_window


class Attention(Mixer):
    """Attention with RoPE, over the paged KV cache or a sliding window of it.

    If it is `gated`, q_proj has a gate after each head's query, whose sigmoid scales that head's output. With
    `sinks`, each head has a learned logit that takes its share of the softmax, and has no value.
    """

    heads: Heads

    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        name: str,
        *,
        qkv_bias: bool,
        out_bias: bool,
        head_norm: bool,
        gated: bool = False,
        sinks: bool = False,
        input_width: int = 0,
    ) -> None:
        heads, hidden, self._ranks = Heads.of(config), config.hidden_size, weights.ranks
        (queries, kv), width, input_width = heads.share(weights.ranks), heads.width, input_width or hidden
        query_rows, kv_shape = head_rows(config, queries), (heads.kv * width, input_width)
        if gated:  # The gates come first, and then queries, keys and values lie side by side as ever.
            gates = [(2 * head + 1) * width + lane for head in queries for lane in range(width)]
            query_rows = [*gates, *(row + row // width * width for row in query_rows)]
        parts = {
            f"{name}.q_proj": Shard(((1 + gated) * heads.queries * width, input_width), query_rows),
            f"{name}.k_proj": Shard(kv_shape, head_rows(config, kv)),
            f"{name}.v_proj": Shard(kv_shape, range(kv.start * width, kv.stop * width)),
        }
        out = Shard((hidden, heads.queries * width), None, range(queries.start * width, queries.stop * width))
        self._qkv = Linear.fused(weights, parts, qkv_bias)
        self._out = Linear.fused(weights, {f"{name}.o_proj": out}, out_bias)
        self.linears, self.scaling = (self._qkv, self._out), self._qkv.scaling
        self.heads, self._gates = Heads(len(queries), len(kv), width), gated * len(queries) * width
        self.part_tokens = max(1, PART_ROWS // self.heads.group)
        self.window = sliding_window(config, layer_index(name.rpartition(".")[0]))
        segments = tuple(Segment(field_name, width) for field_name in KVPages._fields)
        self.cache = [CacheSpec("kv", 1, segments, weights.cache_dtype.itemsize, len(kv), self.window)]
        own_heads = Shard((heads.queries,), queries)
        self._sinks = weights.take({f"{name}.sinks": own_heads}, dtype=torch.float32) if sinks else None
        self._norm = None
        if head_norm:
            lanes = Shard((width,), head_rows(config, range(1)))
            query, key = (take_gamma(config, weights, f"{name}.{part}_norm", lanes) for part in "qk")
            self._norm = HeadNorm(query, key, config.rms_norm_eps)

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> KVPages:
        return KVPages(*(segment.unflatten(2, (page_tokens, self.heads.width)) for segment in pages))

    def working_bytes(self, size: StepSize) -> int:
        """The memory in which the CPU's kernel gathers a sequence's keys and values, and builds masks."""
        masked_rows = max(size.tokens, 8 * size.requests) * self.heads.group
        return 0 if size.on_gpu else size.length * (4 * self.heads.kv * self.heads.width + masked_rows) * 4

    def write_cache(self, x: Rows, batch: Batch, pages: KVPages) -> tuple[torch.Tensor, torch.Tensor]:
        """Project and apply RoPE, write the keys and values to the KV cache, and return the queries and any gates."""
        gates, qkv = self._project(x).tensor_split([self._gates], dim=1)
        return rotate_and_cache(qkv, batch.cos_sin, self._norm, pages, batch.groups[self.window].places), gates

    def __call__(self, x: Rows, batch: Batch, pages: KVPages) -> torch.Tensor:
        queries, gates = self.write_cache(x, batch, pages)
        attended = self.attend(queries, batch, pages)
        return self._ranks.all_reduce(self._out(sigmoid_gate(attended, gates) if self._gates else attended))

    def attend(self, queries: torch.Tensor, batch: Batch, pages: KVPages) -> torch.Tensor:
        places, metadata = batch.groups[self.window]
        assert metadata
        return attend(queries, pages, places, metadata, self._sinks)

    def _project(self, x: Rows) -> torch.Tensor:
        return self._qkv(x)


def head_rows(config: PreTrainedConfig, heads: range) -> Sequence[int]:
    """The rows of these heads of queries or keys, in the order in which they are kept.

    RoPE pairs each value of a head's first half with one of its second. If only a head's start rotates, its values are
    moved to meet there, which changes no score.
    """
    width = Heads.of(config).width
    if (half := rotary_width(config.rope_parameters, width) // 2) == width // 2:
        return range(heads.start * width, heads.stop * width)
    middle = width // 2 + half
    lanes = [*range(half), *range(2 * half, middle), *range(half, 2 * half), *range(middle, width)]
    return [head * width + lane for head in heads for lane in lanes]
