"""A decoder-only transformer, put together from an architecture's layers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheLayout, CacheSpec, Segment
from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8, unquantized
from ekiden.models.layers import Batch, Heads, Mixer, Mlp, Norm, StepSize
from ekiden.models.rotary import Rotary
from ekiden.models.vocabulary import Tying, Vocabulary
from ekiden.models.weights import Weights

# Builds the sublayers of the layer whose tensors' names start with the given prefix: attention and an MLP, or just one.
Architecture = Callable[[PreTrainedConfig, Weights, str], Sequence[Mixer | Mlp]]
_NORMS = {1: ["norm"], 2: ["input_layernorm", "post_attention_layernorm"]}


class ImageFormat(NamedTuple):
    """How a language model takes in images."""

    levels: int = 1  # The first replaces a token's embedding, and the others are added after the first layers.
    axes: tuple[int, ...] = ()  # With M-RoPE, whether each pair of a head rotates with the time, the row or the column.


def embedding_layout(values: int, dtype: torch.dtype) -> CacheLayout:
    """The layout of a pool of images' embeddings, with this many values for a token."""
    return CacheLayout((CacheSpec("embeddings", 1, (Segment("levels", values),), dtype.itemsize),))


class _Sublayer(NamedTuple):
    """Half of a transformer layer, or all of a hybrid model's. It adds body(norm(residual)) to the residual."""

    norm: Norm
    body: Mixer | Mlp


@dataclass
class HiddenState:
    """A forward pass between two sublayers."""

    residual: torch.Tensor
    update: torch.Tensor | None = None  # The last sublayer's output, which the next norm adds to the residual.
    mlps_run: int = 0


class Model:
    def __init__(
        self,
        architecture: Architecture,
        config: PreTrainedConfig,
        weights: Weights,
        tying: Tying,
        images: ImageFormat | None,
    ) -> None:
        self.weights = weights
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.rotary = Rotary(config.rope_parameters, Heads.of(config).width, config.max_position_embeddings)
        if images and images.axes and 2 * len(images.axes) != self.rotary.width:
            raise StartupError(f"mrope_section in config.json must add up to {self.rotary.width // 2}")
        self.images = images
        self.embedding_layout = embedding_layout(images.levels * self.hidden_size, weights.dtype) if images else None

        self.vocabulary = Vocabulary(config, weights, tying)
        self._sublayers: list[_Sublayer] = []
        for name in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
            bodies = architecture(config, weights, name)
            norms = (Norm(config, weights, f"{name}.{norm}") for norm in _NORMS[len(bodies)])
            self._sublayers += map(_Sublayer, norms, bodies)
        self._final_norm = Norm(config, weights, "model.norm")
        self._mixers = {index: body for index, (_, body) in enumerate(self._sublayers) if isinstance(body, Mixer)}
        self.num_sublayers, self.last_mixer = len(self._sublayers), max(self._mixers, default=0)
        mlps = [body for _, body in self._sublayers if not isinstance(body, Mixer)]
        self.values_per_token = max((mlp.values_per_token for mlp in mlps), default=0)
        self.linears = [linear for _, body in self._sublayers for linear in body.linears]

        attending = [(index, mixer, mixer.heads) for index, mixer in self._mixers.items() if mixer.heads]
        if not attending:
            raise StartupError("a model with no attention layer is not supported")
        _, first, self.heads = attending[0]
        self.most_keys = first.most_keys
        self.first_attention = {mixer.window: index for index, mixer, _ in reversed(attending)}  # By window.
        self._layers_by_spec = Counter(spec for mixer in self._mixers.values() for spec in mixer.cache)
        self.layout = CacheLayout(tuple(map(self._with_all_layers, self._layers_by_spec)), alignment=8)

    def mixing_bytes(self, size: StepSize) -> int:
        """The most working memory that any attention or SSM layer needs for such a step."""
        return max(mixer.working_bytes(size) for mixer in self._mixers.values())

    def check_sublayers(self) -> list[str]:
        """On a GPU, check the kernels other than `linears` and attention. Returns the fallbacks."""
        return list(dict.fromkeys(kernel for _, body in self._sublayers for kernel in body.check(self.weights.dtype)))

    def attend(self, window: int, x: torch.Tensor, batch: Batch, cache: Mapping[int, Any]) -> torch.Tensor:
        """Run only the kernel of the first attention layer with this window, on [tokens, heads, width] queries."""
        index = self.first_attention[window]
        return self._mixers[index].attend(x, batch, cache[index])

    def view_cache(self, storage: CacheStorage) -> dict[int, Any]:
        """Each mixer's view of the KV cache or SSM state, by its sublayer's index.

        A cache spec numbers only the layers that keep it.
        """
        views, layers_seen, dtypes = {}, Counter[CacheSpec](), {1: FP8, 2: self.weights.dtype, 4: torch.float32}
        for index, mixer in self._mixers.items():
            pages = [
                storage.pages(self._with_all_layers(spec), layers_seen[spec], segment, dtypes[spec.item_bytes])
                for spec in mixer.cache
                for segment in spec.segments
            ]
            views[index] = mixer.view(pages, self.layout.page_tokens)
            layers_seen.update(mixer.cache)
        return views

    def embed(self, tokens: torch.Tensor, batch: Batch) -> HiddenState:
        """Begin a forward pass. `run_sublayers` follows, and then `final_norm` or `write_last_cache`."""
        embeddings = self.vocabulary.embed(tokens)
        return HiddenState(batch.images.merge(embeddings, 0) if batch.images else embeddings)

    def run_sublayers(self, indexes: range, state: HiddenState, batch: Batch, cache: Mapping[int, Any]) -> None:
        """Advance `state` through these sublayers, which write the tokens' KV cache."""
        for index in indexes:
            norm, body = self._sublayers[index]
            x = norm(state.residual, state.update, body.scaling)
            if isinstance(body, Mixer):
                state.update = body(x, batch, cache[index])
                continue
            state.update = body(x)
            state.mlps_run += 1
            if (images := batch.images) and state.mlps_run < images.pool.shape[1]:
                state.update = images.merge(state.update, state.mlps_run)

    def final_norm(self, state: HiddenState) -> torch.Tensor:
        """End a pass that has run all sublayers. Returns the hidden states that the LM head turns into logits."""
        return unquantized(self._final_norm(state.residual, state.update, None))

    def write_last_cache(self, state: HiddenState, batch: Batch, cache: Mapping[int, Any]) -> None:
        """End a pass that needs no logits, and has run the sublayers before `last_mixer`: write that one's cache."""
        norm, mixer = self._sublayers[self.last_mixer].norm, self._mixers[self.last_mixer]
        mixer.write_cache(norm(state.residual, state.update, mixer.scaling), batch, cache[self.last_mixer])

    def _with_all_layers(self, spec: CacheSpec) -> CacheSpec:
        return replace(spec, layers=self._layers_by_spec[spec])
