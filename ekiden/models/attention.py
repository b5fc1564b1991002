"""Multi-head and grouped-query attention (GQA)."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheSpec, Segment
from ekiden.kernels.activation import sigmoid_gate
from ekiden.kernels.attention.kv_cache import KVPages
from ekiden.kernels.attention.metadata import PART_ROWS
from ekiden.kernels.attention.paged import attend
from ekiden.kernels.attention.rope import HeadNorm, rotate_and_cache
from ekiden.kernels.fp8 import Rows
from ekiden.models.layers import Batch, Heads, Mixer, StepSize, layer_index, take_gamma
from ekiden.models.linear import Linear, RowParallelLinear
from ekiden.models.rotary import Rotary
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.models.windows import sliding_window


class Attention(Mixer):
    """Attention with RoPE, over the paged KV cache or a sliding window of it.

    If it is `gated`, q_proj has a gate after each head's query, whose sigmoid scales that head's output. With
    `sinks`, each head has a learned logit that takes its share of the softmax, and has no value. With
    `keys_as_values` there is no v_proj, and one that `borrows` an earlier layer's KV cache has no k_proj either.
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
        scale: float = 0.0,
        value_norm: bool = False,
        keys_as_values: bool = False,
        borrows: bool = False,
    ) -> None:
        heads, hidden, self._ranks = Heads.of(config), config.hidden_size, weights.ranks
        (queries, kv), width, input_width = heads.share(weights.ranks), heads.width, input_width or hidden
        self.rotary, self._scale = Rotary(config.rope_parameters, width, config.max_position_embeddings), scale
        query_rows: Sequence[int] = heads.rows(queries)
        if gated:  # The gates come first, and then queries, keys and values lie side by side as ever.
            stored_rows = [row + row // width * width for row in query_rows]
            query_rows = [*(row + width for row in stored_rows), *stored_rows]
        parts = {f"{name}.q_proj": Shard(((1 + gated) * heads.queries * width, input_width), query_rows)}
        kv_shard = Shard((heads.kv * width, input_width), heads.rows(kv))
        if borrows:
            weights.unread += [f"{name}.k_", f"{name}.v_"]
        elif keys_as_values:
            parts[f"{name}.k_proj"] = Shard(kv_shard.shape, 2 * [*heads.rows(kv)])
        else:
            parts |= {f"{name}.k_proj": kv_shard, f"{name}.v_proj": kv_shard}
        self._qkv = Linear.fused(weights, parts, qkv_bias)
        self._out = RowParallelLinear.load(weights, f"{name}.o_proj", hidden, heads.queries * width, out_bias)
        self.linears, self.scaling = (self._qkv, self._out), self._qkv.scaling
        self.heads, self._gates = Heads(len(queries), len(kv), width), gated * len(queries) * width
        self.part_tokens = max(1, PART_ROWS // self.heads.group)
        self.window = sliding_window(config, layer_index(name.rpartition(".")[0]))
        segments = tuple(Segment(field_name, width) for field_name in KVPages._fields)
        self.cache = (
            []
            if borrows
            else [CacheSpec("kv", 1, segments, weights.cache_dtype.itemsize, len(kv), self.window, all_heads=heads.kv)]
        )
        own_heads = Shard((heads.queries,), queries)
        self._sinks = weights.take({f"{name}.sinks": own_heads}, dtype=torch.float32) if sinks else None
        self._norm = None
        if head_norm:
            query = take_gamma(config, weights, f"{name}.q_norm", width)
            key = query if borrows else take_gamma(config, weights, f"{name}.k_norm", width)
            self._norm = HeadNorm(query, key, config.rms_norm_eps, value_norm)

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> KVPages:
        return KVPages(*(segment.unflatten(2, (page_tokens, self.heads.width)) for segment in pages))

    def working_bytes(self, size: StepSize) -> int:
        """The memory in which the CPU's kernel gathers a sequence's keys and values, and builds masks."""
        masked_rows = max(size.tokens, 8 * size.requests) * self.heads.group
        kv_heads = max(self.heads.kv, self._ranks.own_slices)
        return 0 if size.on_gpu else size.length * (4 * kv_heads * self.heads.width + masked_rows) * 4

    def write_cache(self, x: Rows, batch: Batch, pages: KVPages) -> tuple[torch.Tensor, torch.Tensor]:
        """Project and apply RoPE, write the keys and values to the KV cache, and return the queries and any gates."""
        gates, qkv = self._project(x).tensor_split([self._gates], dim=1)
        own = pages if self.cache else KVPages(*(pool[:, :0] for pool in pages))
        cos_sin, places = batch.cos_sin[self.rotary], batch.groups[self.kind].places
        return rotate_and_cache(qkv, cos_sin, self._norm, own, places, self.rotary.span), gates

    def __call__(self, x: Rows, batch: Batch, pages: KVPages) -> torch.Tensor:
        queries, gates = self.write_cache(x, batch, pages)
        attended = self.attend(queries, batch, pages)
        return self._ranks.all_reduce(self._out(sigmoid_gate(attended, gates) if self._gates else attended))

    def attend(self, queries: torch.Tensor, batch: Batch, pages: KVPages) -> torch.Tensor:
        places, metadata = batch.groups[self.kind]
        assert metadata
        return attend(queries, pages, places, metadata, self._sinks, self._scale)

    def _project(self, x: Rows) -> torch.Tensor:
        return self._qkv(x)
