"""A decoder-only transformer, put together from an architecture's layers."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheGroup, CacheLayout, Segment
from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.models.layers import Batch, Heads, Mixer, Mlp, Norm, StepSize
from ekiden.models.rotary import Rotary
from ekiden.models.vocabulary import Vocabulary
from ekiden.models.weights import Weights

_LAYER_TYPES = {"full_attention", "indexed_attention", "deepseek_sparse_attention"}
# Makes the layer whose tensors' names start with the given prefix.
Architecture = Callable[[PreTrainedConfig, Weights, str], tuple[Mixer, Mlp]]


class ImageFormat(NamedTuple):
    """How a language model takes in images."""

    levels: int = 1  # The first replaces a token's embedding, and the others are added after the first layers.
    axes: tuple[int, ...] = ()  # With M-RoPE, whether each pair of a head turns with the time, the row or the column.


def embedding_layout(values: int, dtype: torch.dtype) -> CacheLayout:
    """For pools of images' embeddings, with this many values for a token."""
    return CacheLayout((CacheGroup("embeddings", 1, (Segment("levels", values),), dtype.itemsize),))


class _Layer(NamedTuple):
    attention: Mixer
    mlp: Mlp
    attention_norm: Norm
    mlp_norm: Norm


class Model:
    def __init__(
        self, architecture: Architecture, config: PreTrainedConfig, weights: Weights, images: ImageFormat | None
    ) -> None:
        if unsupported := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise StartupError(f"layers of the type {unsupported.pop()} are not supported")
        window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
        if window and window < config.max_position_embeddings:
            raise StartupError(f"a sliding window of {window} tokens is not supported")
        self.weights = weights
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.rotary = Rotary(config.rope_parameters, Heads.of(config).width, config.max_position_embeddings)
        if images and images.axes and 2 * len(images.axes) != self.rotary.width:
            raise StartupError(f"mrope_section in config.json must add up to {self.rotary.width // 2}")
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

        first = self._layers[0].attention
        self.heads, self.most_keys = first.heads, first.most_keys
        kept = Counter(group for layer in self._layers for group in layer.attention.segments.items())
        groups = (CacheGroup(name, layers, own, weights.dtype.itemsize) for (name, own), layers in kept.items())
        self.layout = CacheLayout(tuple(groups), alignment=8)

    def mixing_bytes(self, size: StepSize) -> int:
        return max(layer.attention.working_bytes(size) for layer in self._layers)

    def check_kernels(self) -> None:
        """On a GPU. It also compiles them for every size of step."""
        for linear in *self.linears, self.vocabulary.head:
            linear.check(self.weights.dtype)
        for layer in self._layers:
            layer.mlp.check(self.weights.dtype)

    def view_cache(self, storage: CacheStorage) -> list[Any]:
        """Each layer's pages. A group counts only the layers that keep it."""
        views, earlier = [], Counter[str]()
        for layer in self._layers:
            own = [group for group in self.layout.groups if group.name in layer.attention.segments]
            pages = [
                storage.pages(group, earlier[group.name], segment, self.weights.dtype)
                for group in own
                for segment in group.segments
            ]
            views.append(layer.attention.view(pages, self.layout.page_tokens))
            earlier.update(group.name for group in own)
        return views

    def forward(self, tokens: torch.Tensor, batch: Batch, cache: Sequence[Any]) -> torch.Tensor:
        """Write the tokens' cache, and return what the vocabulary turns into logits."""
        return self._final_norm(*self._run(self._layers, tokens, batch, cache))

    def write_cache(self, tokens: torch.Tensor, batch: Batch, cache: Sequence[Any]) -> None:
        """`forward` for a step that samples nothing, and so needs only the last layer's keys and values."""
        *before, last = self._layers
        last.attention.write_cache(last.attention_norm(*self._run(before, tokens, batch, cache)), batch, cache[-1])

    def _run(
        self, layers: Sequence[_Layer], tokens: torch.Tensor, batch: Batch, cache: Sequence[Any]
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
