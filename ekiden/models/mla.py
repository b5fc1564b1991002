"""Latent attention (MLA), and the indexer that makes it sparse (DSA). Every rank has the whole cache."""

import math
from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheGroup, Segment
from ekiden.core.errors import StartupError
from ekiden.kernels.attention.dsa_indexer import SCORED_TOKENS, select
from ekiden.kernels.attention.kv_cache import LatentPages
from ekiden.kernels.attention.metadata import GpuAttentionMetadata
from ekiden.kernels.attention.mla import LatentQueries, mla_attention
from ekiden.kernels.attention.mla_rope import RowForm, rotate_and_cache_latents, rotate_queries
from ekiden.kernels.gemm.batched import batched_gemm
from ekiden.kernels.gemm.quantized import Quantized
from ekiden.kernels.norm import add_norm
from ekiden.models.layers import Batch, Heads, Mixer, StepSize
from ekiden.models.linear import Linear, take_matrix
from ekiden.models.rotary import yarn_gain
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


class Indexer:
    """Scores every earlier token with small keys of its own. Every rank has all of it."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, interleaved: bool) -> None:
        self.width, self._heads, self._top_k = config.index_head_dim, config.index_n_heads, config.index_topk
        if self.width % 8 or self.width < config.qk_rope_head_dim or not config.q_lora_rank:
            raise StartupError("an indexer needs a q_lora_rank, and a width that is a multiple of 8 and holds RoPE's")
        self._queries = Linear.fused(weights, {f"{name}.wq_b": Shard((self._heads * self.width, config.q_lora_rank))})
        self._keys = Linear.fused(weights, {f"{name}.wk": Shard((self.width, config.hidden_size))})
        self._weights = Linear(weights.take({f"{name}.weights_proj.weight": (self._heads, config.hidden_size)}))
        gain, bias = (weights.take({f"{name}.k_norm.{part}": (self.width,)}) for part in ("weight", "bias"))
        self._query_form, self._key_form = RowForm(0, interleaved), RowForm(0, interleaved, gain, bias)
        self.linears = self._queries, self._keys, self._weights

    def write_cache(self, x: torch.Tensor, batch: Batch, keys: torch.Tensor) -> None:
        rotate_and_cache_latents(self._keys(x), batch.cos_sin, self._key_form, [keys], batch.places)

    def __call__(self, x: torch.Tensor, compressed: torch.Tensor, batch: Batch, keys: torch.Tensor) -> torch.Tensor:
        """The model's constant factors are left out, as they change no order."""
        queries = rotate_queries(
            self._queries(compressed).unflatten(1, (self._heads, -1)), batch.cos_sin, self._query_form
        )
        return select(queries, self._weights(x), keys, batch.places, self._top_k)

    def working_bytes(self, size: StepSize) -> int:
        scores = min(size.tokens, SCORED_TOKENS) if size.on_gpu else 2 * self.width + self._heads + 8
        return 4 * (scores * (size.length + 64) + 2 * size.tokens * self._top_k)


class MlaAttention(Mixer):
    """Keys and values are never made: their projections are applied to the queries and to the result instead.

    A sparse layer without an indexer attends to what the last one chose.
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
    ) -> None:
        hidden, count, latent, bias = (
            config.hidden_size,
            config.num_attention_heads,
            config.kv_lora_rank,
            config.attention_bias,
        )
        self._plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if latent % 8 or latent > 512:
            raise StartupError(f"a kv_lora_rank of {latent} is not supported: it must be a multiple of 8, up to 512")
        own, self._ranks = weights.ranks.share(count, "count of heads"), weights.ranks

        def rows(width: int) -> range:
            return range(own.start * width, own.stop * width)

        self.heads, self.most_keys = Heads(len(own), 1, latent), config.index_topk if sparse else None
        self._eps = config.rms_norm_eps  # As in vLLM and SGLang. transformers has 1e-6 in these two norms.
        self._indexer, self._compress, rank = indexer, None, config.q_lora_rank
        if rank:
            self._compress = Linear.fused(weights, {f"{name}.q_a_proj": Shard((rank, hidden))}, bias)
            self._query_gain = weights.take({f"{name}.q_a_layernorm.weight": (rank,)})
        queries = Shard((count * (self._plain + rotary), rank or hidden), rows(self._plain + rotary))
        self._queries = Linear.fused(weights, {f"{name}.q_b_proj" if rank else f"{name}.q_proj": queries})
        self._latents = Linear.fused(weights, {f"{name}.kv_a_proj_with_mqa": Shard((latent + rotary, hidden))}, bias)
        interleaved, gain = (
            getattr(config, "rope_interleave", True),
            weights.take({f"{name}.kv_a_layernorm.weight": (latent,)}),
        )
        self._query_form, self._latent_form = (
            RowForm(self._plain, interleaved),
            RowForm(latent, interleaved, gain, eps=self._eps),
        )
        expanding = Shard((count * (self._plain + value), latent), rows(self._plain + value))
        self._expanding = take_matrix(weights, {f"{name}.kv_b_proj": expanding}, for_kernel=False)
        self._out = Linear.fused(weights, {f"{name}.o_proj": Shard((hidden, count * value), None, rows(value))}, bias)
        self._query_width = self._plain + rotary
        self._scale = _yarn_gain(config.rope_parameters) ** 2 / math.sqrt(self._plain + rotary)

        others = filter(None, (self._compress, *(indexer.linears if indexer else ())))
        self.linears = self._queries, self._latents, self._out, *others
        kept = {
            "latent": (Segment("latents", latent), Segment("rotary", rotary)),
            **({"indexer": (Segment("keys", indexer.width),)} if indexer else {}),
        }
        self.cache = [CacheGroup(group, 1, segments, weights.dtype.itemsize) for group, segments in kept.items()]

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> LatentPages:
        return LatentPages(*(one.unflatten(1, (page_tokens, -1)) for one in pages))

    def write_cache(self, x: torch.Tensor, batch: Batch, pages: LatentPages) -> None:
        rotate_and_cache_latents(
            self._latents(x), batch.cos_sin, self._latent_form, [pages.latents, pages.rotary], batch.places
        )
        if self._indexer and pages.index_keys is not None:
            self._indexer.write_cache(x, batch, pages.index_keys)

    def __call__(self, x: torch.Tensor, batch: Batch, pages: LatentPages) -> torch.Tensor:
        self.write_cache(x, batch, pages)
        compressed = add_norm(self._compress(x), None, self._query_gain, self._eps) if self._compress else x
        if self._indexer and pages.index_keys is not None:
            batch.topk_indices[:] = [self._indexer(x, compressed, batch, pages.index_keys)]
        by_head = self._queries(compressed).unflatten(1, (self.heads.queries, -1))
        plain, rotary = rotate_queries(by_head, batch.cos_sin, self._query_form).tensor_split([self._plain], dim=2)
        expanding = self._expanding.unpack().to(x.dtype) if isinstance(self._expanding, Quantized) else self._expanding
        to_keys, to_values = expanding.unflatten(0, (self.heads.queries, -1)).tensor_split([self._plain], dim=1)
        queries = LatentQueries(batched_gemm(plain, to_keys.transpose(1, 2)), rotary, self._scale)
        attended = self._attend(queries, batch, pages, batch.topk_indices[0] if self.most_keys else None)
        return self._ranks.all_reduce(self._out(batched_gemm(attended, to_values).flatten(1)))

    def attend(self, queries: torch.Tensor, batch: Batch, pages: LatentPages) -> torch.Tensor:
        by_head = queries.repeat(1, 1, -(-self._query_width // self.heads.width))[..., : self._query_width].contiguous()
        earliest = torch.arange(self.most_keys or 0, dtype=torch.int32, device=queries.device).repeat(len(queries), 1)
        latent_queries = LatentQueries(queries, by_head[..., self._plain :], self._scale)
        return self._attend(latent_queries, batch, pages, earliest if self.most_keys else None)

    @staticmethod
    def _attend(
        queries: LatentQueries, batch: Batch, pages: LatentPages, selection: torch.Tensor | None
    ) -> torch.Tensor:
        plan = batch.attention if isinstance(batch.attention, GpuAttentionMetadata) else None
        return mla_attention(queries, pages, batch.places, plan, selection)

    def working_bytes(self, size: StepSize) -> int:
        gathered = 0 if size.on_gpu else 4 * size.length * 4 * self.heads.width
        unpacked = 16 * self._expanding.shape.numel() * isinstance(self._expanding, Quantized)
        return gathered + 2 * unpacked + (self._indexer.working_bytes(size) if self._indexer else 0)


def _yarn_gain(rope: Mapping[str, float | str]) -> float:
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return yarn_gain(float(rope["factor"]), float(rope["mscale_all_dim"]))
