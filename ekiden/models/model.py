"""A decoder-only transformer, put together from an architecture's layers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheGroup, CacheLayout, Segment
from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.kernels.paging import KVPages
from ekiden.models.layers import Attention, Batch, Heads, Mlp, Norm
from ekiden.models.rotary import Rotary
from ekiden.models.vocabulary import Vocabulary
from ekiden.models.weights import Weights

# Makes the layer whose tensors' names start with the given prefix.
Architecture = Callable[[PreTrainedConfig, Weights, str], tuple[Attention, Mlp]]


class ImageFormat(NamedTuple):
    """How a language model takes in images."""

    levels: int = 1  # The first replaces a token's embedding, and the others are added after the first layers.
    axes: tuple[int, ...] = ()  # With M-RoPE, whether each pair of a head turns with the time, the row or the column.


def embedding_layout(values: int, dtype: torch.dtype) -> CacheLayout:
    """For pools of images' embeddings, with this many values for a token."""
    return CacheLayout((CacheGroup("embeddings", 1, (Segment("levels", values),), dtype.itemsize),))


class _Layer(NamedTuple):
    attention: Attention
    mlp: Mlp
    attention_norm: Norm
    mlp_norm: Norm


class Model:
    def __init__(
        self, architecture: Architecture, config: PreTrainedConfig, weights: Weights, images: ImageFormat | None
    ) -> None:
        if unsupported := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
            raise StartupError(f"layers of the type {unsupported.pop()} are not supported")
        window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
        if window and window < config.max_position_embeddings:
            raise StartupError(f"a sliding window of {window} tokens is not supported")
        self.weights = weights
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        whole = Heads.of(config)
        queries, kv = whole.share(weights.ranks)
        self.heads = Heads(len(queries), len(kv), whole.width)  # Of this rank.
        self.rotary = Rotary(config.rope_parameters, self.heads.width, config.max_position_embeddings)
        if images and images.axes and 2 * len(images.axes) != self.heads.width:
            raise StartupError(f"mrope_section in config.json must add up to {self.heads.width // 2}")
        self.images = images
        self.embedding_layout = embedding_layout(images.levels * self.hidden_size, weights.dtype) if images else None

        self.vocabulary = Vocabulary(config, weights)
        self._layers = [
            _Layer(
                *architecture(config, weights, name),
                Norm(config, weights, f"{name}.input_layernorm"),
                Norm(config, weights, f"{name}.post_attention_layernorm"),
            )
            for name in (f"model.layers.{index}" for index in range(config.num_hidden_layers))
        ]
        self._final_norm = Norm(config, weights, "model.norm")
        self.values_per_token = max(layer.mlp.values_per_token for layer in self._layers)
        self.linears = [linear for layer in self._layers for linear in (*layer.attention.linears, *layer.mlp.linears)]

        segments = tuple(Segment(name, self.heads.kv * self.heads.width) for name in KVPages._fields)
        self._kv = CacheGroup("kv", len(self._layers), segments, weights.dtype.itemsize)
        self.layout = CacheLayout((self._kv,), alignment=8)

    def check_kernels(self) -> None:
        """On a GPU. It also compiles them for every size of step."""
        for linear in *self.linears, self.vocabulary.head:
            linear.check(self.weights.dtype)
        for layer in self._layers:
            layer.mlp.check(self.weights.dtype)

    def view_cache(self, storage: CacheStorage) -> list[KVPages]:
        shape = (self.heads.kv, self.layout.page_tokens, self.heads.width)
        return [
            KVPages(
                *(
                    storage.pages(self._kv, layer, part, self.weights.dtype).unflatten(1, shape)
                    for part in self._kv.segments
                )
            )
            for layer in range(len(self._layers))
        ]

    def forward(self, tokens: torch.Tensor, batch: Batch, cache: Sequence[KVPages]) -> torch.Tensor:
        """Write the tokens' cache, and return what the vocabulary turns into logits."""
        return self._final_norm(*self._run(self._layers, tokens, batch, cache))

    def write_cache(self, tokens: torch.Tensor, batch: Batch, cache: Sequence[KVPages]) -> None:
        """`forward` for a step that samples nothing, and so needs only the last layer's keys and values."""
        *before, last = self._layers
        last.attention.write_cache(last.attention_norm(*self._run(before, tokens, batch, cache)), batch, cache[-1])

    def _run(
        self, layers: Sequence[_Layer], tokens: torch.Tensor, batch: Batch, cache: Sequence[KVPages]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        residual, update = self.vocabulary.embed(tokens), None
        if images := batch.images:
            residual[images.indexes] = images.embeddings[0]
        for level, (layer, pages) in enumerate(zip(layers, cache, strict=False), 1):
            if batch.near_end and layer is layers[-1]:
                batch.near_end.record()
            update = layer.attention(layer.attention_norm(residual, update), batch, pages)
            update = layer.mlp(layer.mlp_norm(residual, update))
            if images and level < len(images.embeddings):
                update[images.indexes] += images.embeddings[level]
        return residual, update
