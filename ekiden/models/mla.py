"""Multi-head latent attention (MLA), and the indexer that makes it sparse (DSA)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheSpec, Segment
from ekiden.core.errors import StartupError
from ekiden.kernels.activation import sigmoid_gate
from ekiden.kernels.attention.dsa_indexer import SCORED_TOKENS, select
from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import GpuAttentionMetadata
from ekiden.kernels.attention.mla import LatentQueries, mla_attention
from ekiden.kernels.attention.mla_rope import RopeLayout, rotate_and_cache_latents, rotate_queries
from ekiden.kernels.fp8 import Rows
from ekiden.kernels.norm import add_norm_for
from ekiden.models.layers import Batch, Heads, Mixer, StepSize
from ekiden.models.linear import HeadLinear, Linear, RowParallelLinear
from ekiden.models.matrices import dequantized, take_plain
from ekiden.models.rotary import Rotary, yarn_mscale
from ekiden.models.shards import Part, Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks


class Indexer:
    """The DSA indexer, which scores every earlier token with small keys of its own. It is replicated on every rank."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, interleaved: bool) -> None:
        self.width, self._heads, self._top_k = config.index_head_dim, config.index_n_heads, config.index_topk
        if self.width % 8 or self.width < config.qk_rope_head_dim or not config.q_lora_rank:
            raise StartupError("an indexer needs a q_lora_rank, and a width that is a multiple of 8 and holds RoPE's")
        self._queries = Linear.fused(weights, {f"{name}.wq_b": Shard((self._heads * self.width, config.q_lora_rank))})
        self._keys = Linear.fused(weights, {f"{name}.wk": Shard((self.width, config.hidden_size))})
        self._weights = Linear(take_plain(weights, {f"{name}.weights_proj": Shard((self._heads, config.hidden_size))}))
        gamma, bias = (weights.take({f"{name}.k_norm.{part}": (self.width,)}) for part in ("weight", "bias"))
        self._query_layout, self._key_layout = RopeLayout(0, interleaved), RopeLayout(0, interleaved, gamma, bias)
        self.linears = self._queries, self._keys, self._weights

    def write_cache(self, x: Rows, cos_sin: torch.Tensor, places: TokenPlaces, keys: torch.Tensor) -> None:
        rotate_and_cache_latents(self._keys(x), cos_sin, self._key_layout, [keys], places)

    def __call__(
        self, x: Rows, q_latent: Rows, cos_sin: torch.Tensor, places: TokenPlaces, keys: torch.Tensor
    ) -> torch.Tensor:
        """Return each token's top-k positions. The model's constant factors are left out, as they change no order."""
        queries = rotate_queries(self._queries(q_latent).unflatten(1, (self._heads, -1)), cos_sin, self._query_layout)
        return select(queries, self._weights(x), keys, places, self._top_k)

    def working_bytes(self, size: StepSize) -> int:
        scores = min(size.tokens, SCORED_TOKENS) if size.on_gpu else 2 * self.width + self._heads + 8
        return 4 * (scores * (size.length + 64) + 2 * size.tokens * self._top_k)


class MlaAttention(Mixer):
    """MLA with absorbed weights: kv_b_proj is applied to the queries and the output, so no key or value is ever made.

    A DSA layer without an indexer attends to what the last indexer selected. If it is `gated`, the sigmoid of
    g_proj scales the heads' outputs.
    """

    heads: Heads

    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        name: str,
        *,
        indexer: Indexer | None = None,
        sparse: bool = False,
        gated: bool = False,
    ) -> None:
        hidden, num_heads, latent, bias = (
            config.hidden_size,
            config.num_attention_heads,
            config.kv_lora_rank,
            config.attention_bias,
        )
        self._nope_dim, rope_dim, v_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if latent % 8 or latent > 512:
            raise StartupError(f"a kv_lora_rank of {latent} is not supported: it must be a multiple of 8, up to 512")
        if rope_dim % 8 or not 16 <= rope_dim <= 256:
            raise StartupError(
                f"a qk_rope_head_dim of {rope_dim} is not supported: it must be a multiple of 8, from 16 to 256"
            )
        local_heads, self._ranks = weights.ranks.share(num_heads, "count of heads"), weights.ranks

        def rows(width: int) -> range:
            return range(local_heads.start * width, local_heads.stop * width)

        self.heads, self.most_keys = Heads(len(local_heads), 1, latent), config.index_topk if sparse else None
        self._eps = config.rms_norm_eps  # As in vLLM and SGLang. transformers has 1e-6 in these two norms.
        self._indexer, self._q_a_proj, q_lora_rank = indexer, None, config.q_lora_rank
        if q_lora_rank:
            self._q_a_proj = Linear.fused(weights, {f"{name}.q_a_proj": Shard((q_lora_rank, hidden))}, bias)
            self._query_gamma = weights.take({f"{name}.q_a_layernorm.weight": (q_lora_rank,)})
        queries = Shard(
            (num_heads * (self._nope_dim + rope_dim), q_lora_rank or hidden), rows(self._nope_dim + rope_dim)
        )
        self._queries = Linear.fused(weights, {f"{name}.q_b_proj" if q_lora_rank else f"{name}.q_proj": queries})
        self._kv_a_proj = Linear.fused(
            weights, {f"{name}.kv_a_proj_with_mqa": Shard((latent + rope_dim, hidden))}, bias
        )
        interleaved, gamma = (
            getattr(config, "rope_interleave", True),
            weights.take({f"{name}.kv_a_layernorm.weight": (latent,)}),
        )
        self._query_layout, self._latent_layout = (
            RopeLayout(self._nope_dim, interleaved),
            RopeLayout(latent, interleaved, gamma, eps=self._eps),
        )
        kv_b = Shard((num_heads * (self._nope_dim + v_dim), latent), rows(self._nope_dim + v_dim))
        self._to_latent, self._to_values = _absorb(
            weights, dequantized(weights, f"{name}.kv_b_proj", kv_b), len(local_heads), self._nope_dim
        )
        self._out = RowParallelLinear.load(weights, f"{name}.o_proj", hidden, num_heads * v_dim, bias)
        gates = {f"{name}.g_proj": Shard((num_heads * v_dim, hidden), rows(v_dim))}
        self._gates = Linear.fused(weights, gates) if gated else None
        self._query_width = self._nope_dim + rope_dim
        self.rotary = Rotary(config.rope_parameters, rope_dim, config.max_position_embeddings)
        self._scale = _softmax_mscale(config.rope_parameters or {}) ** 2 / math.sqrt(self._nope_dim + rope_dim)

        others = filter(None, (self._q_a_proj, self._gates, *(indexer.linears if indexer else ())))
        self.linears = self._queries, self._kv_a_proj, self._to_latent, self._to_values, self._out, *others
        self.scaling = self._kv_a_proj.scaling
        segments = Segment("latents", latent), Segment("rotary", rope_dim)
        self.cache = [CacheSpec("latent", 1, segments, weights.cache_dtype.itemsize)]
        if indexer:  # Its keys are few, and keep the model's dtype.
            self.cache = [
                *self.cache,
                CacheSpec("indexer", 1, (Segment("keys", indexer.width),), weights.dtype.itemsize),
            ]

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> LatentPages:
        return LatentPages(*(page[:, 0].unflatten(1, (page_tokens, -1)) for page in pages))

    def write_cache(self, x: Rows, batch: Batch, pages: LatentPages) -> None:
        cos_sin, places = batch.cos_sin[self.rotary], batch.groups[self.kind].places
        rotate_and_cache_latents(
            self._kv_a_proj(x), cos_sin, self._latent_layout, [pages.latents, pages.rotary], places
        )
        if self._indexer and pages.index_keys is not None:
            self._indexer.write_cache(x, cos_sin, places, pages.index_keys)

    def __call__(self, x: Rows, batch: Batch, pages: LatentPages) -> torch.Tensor:
        self.write_cache(x, batch, pages)
        q_latent, cos_sin, places = x, batch.cos_sin[self.rotary], batch.groups[self.kind].places
        if self._q_a_proj:
            q_latent = add_norm_for(self._queries.scaling, self._q_a_proj(x), None, self._query_gamma, self._eps)
        if self._indexer and pages.index_keys is not None:
            batch.topk_indices[:] = [self._indexer(x, q_latent, cos_sin, places, pages.index_keys)]
        by_head = self._queries(q_latent).unflatten(1, (self.heads.queries, -1))
        q_nope, q_rope = rotate_queries(by_head, cos_sin, self._query_layout).tensor_split([self._nope_dim], dim=2)
        queries = LatentQueries(self._to_latent(q_nope), q_rope, self._scale)
        attended = self._attend(queries, batch, pages, batch.topk_indices[0] if self.most_keys else None)
        values = self._to_values(attended).flatten(1)
        return self._ranks.all_reduce(self._out(sigmoid_gate(values, self._gates(x)) if self._gates else values))

    def attend(self, queries: torch.Tensor, batch: Batch, pages: LatentPages) -> torch.Tensor:
        by_head = queries.repeat(1, 1, -(-self._query_width // self.heads.width))[..., : self._query_width].contiguous()
        earliest = torch.arange(self.most_keys or 0, dtype=torch.int32, device=queries.device).repeat(len(queries), 1)
        latent_queries = LatentQueries(queries, by_head[..., self._nope_dim :], self._scale)
        return self._attend(latent_queries, batch, pages, earliest if self.most_keys else None)

    def _attend(
        self, queries: LatentQueries, batch: Batch, pages: LatentPages, selection: torch.Tensor | None
    ) -> torch.Tensor:
        places, metadata = batch.groups[self.kind]
        assert metadata is None or isinstance(metadata, GpuAttentionMetadata)
        return mla_attention(queries, pages, places, metadata, selection, self._ranks.own_slices)

    def working_bytes(self, size: StepSize) -> int:
        gathered = 0 if size.on_gpu else 4 * size.length * 4 * self.heads.width
        return gathered + (self._indexer.working_bytes(size) if self._indexer else 0)


class _DataParallelMla(MlaAttention):
    """Each rank has all the heads, and the KV cache of its own requests alone. It projects all ranks' tokens."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, **options: Any) -> None:
        self._group, weights.ranks = weights.ranks, Ranks()
        super().__init__(config, weights, name, **options)
        weights.ranks = self._group
        self.cache = [replace(spec, by_request=True) for spec in self.cache]

    def __call__(self, x: Rows, batch: Batch, pages: LatentPages) -> torch.Tensor:
        assert batch.attends is not None
        out = super().__call__(x, batch, pages)
        return self._group.all_reduce(out.masked_fill_(batch.attends[:, None] == 0, 0)[None])


def mla(config: PreTrainedConfig, weights: Weights, name: str, **options: Any) -> MlaAttention:
    """Ranks divide the heads, and each has the whole KV cache. Under expert parallelism they divide the requests."""
    return (_DataParallelMla if weights.ranks.expert_parallel else MlaAttention)(config, weights, name, **options)


def _absorb(weights: Weights, kv_b: Part, heads: int, nope_dim: int) -> tuple[HeadLinear, HeadLinear]:
    """Take kv_b_proj as two layers: from a head's query into the latent space, and from there to its value."""
    rows, latent = kv_b.shape

    def by_head(*stored: torch.Tensor) -> torch.Tensor:
        return kv_b.make(*stored).unflatten(0, (heads, -1))

    parts = (
        Part((heads * latent, nope_dim), kv_b.sources, lambda *all: by_head(*all)[:, :nope_dim].mT.flatten(0, 1)),
        Part((rows - heads * nope_dim, latent), kv_b.sources, lambda *all: by_head(*all)[:, nope_dim:].flatten(0, 1)),
    )
    to_latent, to_values = (HeadLinear(weights.take_parts([part]), heads) for part in parts)
    return to_latent, to_values


def _softmax_mscale(rope: Mapping[str, float | str]) -> float:
    """Return YaRN's factor on queries and keys, whose square scales the softmax."""
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return yarn_mscale(float(rope["factor"]), float(rope["mscale_all_dim"]))
