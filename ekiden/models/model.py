"""A decoder-only transformer, put together from an architecture's layers."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheLayout, CacheSpec, Segment
from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8, Rows, Scaling, unquantized
from ekiden.models.attention import Attention
from ekiden.models.layers import Batch, Heads, Mixer, Mlp, Norm, StepSize
from ekiden.models.rotary import Rotary
from ekiden.models.vocabulary import Vocabulary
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


class Sublayer(NamedTuple):
    """Half of a transformer layer, or all of a hybrid model's. It adds body(norm(residual)) to the residual."""

    norm: Callable[[torch.Tensor, torch.Tensor | None, Scaling | None], Rows]
    body: Mixer | Mlp
    starts_layer: bool = False


def build_layers(
    architecture: Architecture, config: PreTrainedConfig, weights: Weights, names: Iterable[str]
) -> list[Sublayer]:
    sublayers = []
    for name in names:
        bodies = architecture(config, weights, name)
        for norm, body in zip(_NORMS[len(bodies)], bodies, strict=True):
            sublayers.append(Sublayer(Norm(config, weights, f"{name}.{norm}"), body, body is bodies[0]))
    return sublayers


@dataclass
class HiddenState:
    """A forward pass between two sublayers."""

    residual: torch.Tensor
    update: torch.Tensor | None = None  # The last sublayer's output, which the next norm adds to the residual.
    mlps_run: int = 0
    # Where to copy the residual before a sublayer, for a drafter. After them come the final norm's input and output.
    taps: Mapping[int, torch.Tensor] = field(default_factory=dict)

    def tap(self, index: int, hidden: torch.Tensor) -> None:
        if index in self.taps:
            self.taps[index][: len(hidden)] = hidden


class Model:
    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Weights,
        vocabulary: Vocabulary,
        sublayers: Sequence[Sublayer],
        final_norm: str = "model.norm",
        images: ImageFormat | None = None,
    ) -> None:
        self.weights = weights
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.rotary = Rotary(config.rope_parameters, Heads.of(config).width, config.max_position_embeddings)
        if images and images.axes and 2 * len(images.axes) != self.rotary.width:
            raise StartupError(f"mrope_section in config.json must add up to {self.rotary.width // 2}")
        self.images = images
        self.embedding_layout = embedding_layout(images.levels * self.hidden_size, weights.dtype) if images else None

        self.vocabulary, self._sublayers, self._final_norm = vocabulary, sublayers, Norm(config, weights, final_norm)
        bodies = [sublayer.body for sublayer in sublayers]
        self._mixers = {index: body for index, body in enumerate(bodies) if isinstance(body, Mixer)}
        self.num_sublayers, self.last_mixer = len(sublayers), max(self._mixers, default=0)
        self.layer_starts = [*(index for index, one in enumerate(sublayers) if one.starts_layer), len(sublayers)]
        self.values_per_token = max((mlp.values_per_token for mlp in bodies if not isinstance(mlp, Mixer)), default=0)
        self.linears = [linear for body in bodies for linear in body.linears]
        self._lay_out_cache()

    def lodge_in(self, target: "Model", name: str) -> bool:
        """Keep this model's KV cache under a name in the target's first group, with that group's window.

        Returns whether it can.
        """
        window = target.layout.groups[0].window
        for mixer in self._mixers.values():
            if not mixer.heads or (window and not isinstance(mixer, Attention)):
                return False
            mixer.window = window
            mixer.cache = [replace(spec, name=f"{spec.name} of {name}", window=window) for spec in mixer.cache]
        self._lay_out_cache()
        return True

    def mixing_bytes(self, size: StepSize) -> int:
        """The most working memory that any attention or SSM layer needs for such a step."""
        return max(mixer.working_bytes(size) for mixer in self._mixers.values())

    def check_sublayers(self) -> list[str]:
        """On a GPU, check the kernels other than `linears` and attention. Returns the fallbacks."""
        return list(dict.fromkeys(kernel for one in self._sublayers for kernel in one.body.check(self.weights.dtype)))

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
            norm, body, _ = self._sublayers[index]
            x = norm(state.residual, state.update, body.scaling)
            state.tap(index, state.residual)
            if isinstance(body, Mixer):
                state.update = body(x, batch, cache[index])
                continue
            state.update = body(x)
            state.mlps_run += 1
            if (images := batch.images) and state.mlps_run < images.pool.shape[1]:
                state.update = images.merge(state.update, state.mlps_run)

    def final_norm(self, state: HiddenState) -> torch.Tensor:
        """End a pass that has run all sublayers. Returns the hidden states that the LM head turns into logits."""
        normed = unquantized(self._final_norm(state.residual, state.update, None))
        state.tap(self.num_sublayers, state.residual)
        state.tap(self.num_sublayers + 1, normed)
        return normed

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.vocabulary.head(hidden)

    def write_last_cache(self, state: HiddenState, batch: Batch, cache: Mapping[int, Any]) -> None:
        """End a pass that needs no logits, and has run the sublayers before `last_mixer`: write that one's cache."""
        norm, mixer = self._sublayers[self.last_mixer].norm, self._mixers[self.last_mixer]
        mixer.write_cache(norm(state.residual, state.update, mixer.scaling), batch, cache[self.last_mixer])

    def _lay_out_cache(self) -> None:
        attending = [(index, mixer, mixer.heads) for index, mixer in self._mixers.items() if mixer.heads]
        if not attending:
            raise StartupError("a model with no attention layer is not supported")
        _, first, self.heads = attending[0]
        self.most_keys, self.part_tokens = first.most_keys, first.part_tokens
        self.first_attention = {mixer.window: index for index, mixer, _ in reversed(attending)}  # By window.
        self._layers_by_spec = Counter(spec for mixer in self._mixers.values() for spec in mixer.cache)
        self.layout = CacheLayout(tuple(map(self._with_all_layers, self._layers_by_spec)), alignment=8)

    def _with_all_layers(self, spec: CacheSpec) -> CacheSpec:
        return replace(spec, layers=self._layers_by_spec[spec])
