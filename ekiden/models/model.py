"""A decoder-only transformer, put together from an architecture's layers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheLayout, CacheSpec, Segment
from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8, unquantized
from ekiden.models.attention import Attention
from ekiden.models.layers import AttentionKind, Batch, Mixer, Norm, StepSize
from ekiden.models.sublayers import HiddenState, Sublayer
from ekiden.models.vocabulary import Vocabulary
from ekiden.models.weights import Weights


class ImageFormat(NamedTuple):
    """How a language model takes in images."""

    levels: int = 1  # The first replaces a token's embedding, and the others are added after the first layers.
    axes: tuple[int, ...] = ()  # With M-RoPE, whether each pair of a head rotates with the time, the row or the column.
    # If an image's tokens all see each other, the most that one has. A step then computes all of them or none.
    two_way_tokens: int = 0
    two_way_without_window: bool = True  # Whether they do so in the layers without a sliding window too.


def embedding_layout(values: int, dtype: torch.dtype) -> CacheLayout:
    """The layout of a pool of images' embeddings, with this many values for a token."""
    return CacheLayout((CacheSpec("embeddings", 1, (Segment("levels", values),), dtype.itemsize),))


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
        self.weights, self.images = weights, images
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.experts_per_token: int = getattr(config, "num_experts_per_tok", 0)
        self.embedding_layout = embedding_layout(images.levels * self.hidden_size, weights.dtype) if images else None
        self.vocabulary, self._sublayers, self._final_norm = vocabulary, sublayers, Norm(config, weights, final_norm)
        bodies = [sublayer.body for sublayer in sublayers]
        self.mixers = {index: body for index, body in enumerate(bodies) if isinstance(body, Mixer)}
        self.num_sublayers = len(sublayers)
        self.last_mixer = max((index for index, mixer in self.mixers.items() if mixer.cache), default=0)
        self.layer_starts = [*(index for index, one in enumerate(sublayers) if one.starts_layer), len(sublayers)]
        self.values_per_token = max((mlp.values_per_token for mlp in bodies if not isinstance(mlp, Mixer)), default=0)
        self.linears = [linear for sublayer in sublayers for linear in sublayer.linears]
        self._lay_out_cache()
        self.rotaries = list(dict.fromkeys(mixer.rotary for mixer in self.mixers.values() if mixer.heads))
        self.max_positions = max(rotary.max_positions for rotary in self.rotaries)
        if images and images.axes and 2 * len(images.axes) != self.rotaries[0].width:
            raise StartupError(f"mrope_section in config.json must add up to {self.rotaries[0].width // 2}")

    def lodge_in(self, target: "Model", name: str) -> bool:
        """Keep this model's KV cache under a name in the target's first group. No layer sees past its window.

        Returns whether it can.
        """
        window = target.layout.groups[0].window
        for mixer in self.mixers.values():
            if not mixer.heads or (window and not isinstance(mixer, Attention)):
                return False
            mixer.window = min(filter(None, (mixer.window, window)), default=window)
            mixer.cache = [replace(spec, name=f"{spec.name} of {name}", window=window) for spec in mixer.cache]
        self._lay_out_cache()
        return True

    def mixing_bytes(self, size: StepSize) -> int:
        """The most working memory that any attention or SSM layer needs for such a step."""
        return max(mixer.working_bytes(size) for mixer in self.mixers.values())

    def check_sublayers(self) -> list[str]:
        """On a GPU, check the kernels other than `linears` and attention. Returns the fallbacks."""
        return list(dict.fromkeys(kernel for one in self._sublayers for kernel in one.body.check(self.weights.dtype)))

    def attend(self, kind: AttentionKind, x: torch.Tensor, batch: Batch, cache: Mapping[int, Any]) -> torch.Tensor:
        """Run only the kernel of the first attention layer of this kind, on [tokens, heads, width] queries."""
        index = self.first_attention[kind]
        return self.mixers[index].attend(x, batch, cache[index])

    def view_cache(self, storage: CacheStorage) -> dict[int, Any]:
        """Each mixer's view of the KV cache or SSM state, by its sublayer's index.

        A cache spec numbers only the layers that keep it.
        """
        views: dict[int, Any] = {}
        layers_seen, dtypes = Counter[CacheSpec](), {1: FP8, 2: self.weights.dtype, 4: torch.float32}
        for index, mixer in self.mixers.items():
            if not mixer.cache:
                views[index] = views[self.lender(mixer)]
                continue
            pages = [
                storage.pages(self._with_all_layers(spec), layers_seen[spec], segment, dtypes[spec.item_bytes])
                for spec in mixer.cache
                for segment in spec.segments
            ]
            views[index] = mixer.view(pages, self.layout.page_tokens)
            layers_seen.update(mixer.cache)
        return views

    def lender(self, borrower: Mixer) -> int:
        """The sublayer whose KV cache a mixer without one reads."""

        def keys(mixer: Mixer) -> object:
            return mixer.heads and (mixer.window, mixer.heads.kv, mixer.rotary)

        if not (alike := [index for index, one in self.mixers.items() if one.cache and keys(one) == keys(borrower)]):
            raise StartupError("a layer is to read another's KV cache, and none has its window, KV heads and RoPE")
        return alike[-1]

    def embed(self, tokens: torch.Tensor, batch: Batch) -> HiddenState:
        """Begin a forward pass. `run_sublayers` follows, and then `final_norm` or `write_last_cache`."""
        embeddings = self.vocabulary.embed(tokens)
        return HiddenState(batch.images.merge(embeddings, 0) if batch.images else embeddings)

    def run_sublayers(self, indexes: range, state: HiddenState, batch: Batch, cache: Mapping[int, Any]) -> None:
        """Advance `state` through these sublayers, which write the tokens' KV cache."""
        for index in indexes:
            x, body = (sublayer := self._sublayers[index]).enter(state), sublayer.body
            state.tap(index, state.residual)
            if isinstance(body, Mixer):
                sublayer.leave(state, body(x, batch, cache[index]))
                continue
            sublayer.leave(state, body(x))
            state.mlps_run += 1
            if (images := batch.images) and state.mlps_run < images.pool.shape[1]:
                assert state.update is not None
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
        index = self.last_mixer
        self.mixers[index].write_cache(self._sublayers[index].enter(state), batch, cache[index])

    def _lay_out_cache(self) -> None:
        attending = {index: mixer for index, mixer in reversed(self.mixers.items()) if mixer.heads}
        if not attending:
            raise StartupError("a model with no attention layer is not supported")
        self.first_attention = {mixer.kind: index for index, mixer in attending.items()}
        self.widest_heads = max((kind.heads for kind in self.first_attention), key=lambda heads: heads.width)
        self.most_keys = attending[min(attending)].most_keys
        self.part_tokens = {  # By window.
            window: min(mixer.part_tokens for mixer in attending.values() if mixer.window == window)
            for window, _ in self.first_attention
        }
        self._layers_by_spec = Counter(spec for mixer in self.mixers.values() for spec in mixer.cache)
        specs, images = tuple(map(self._with_all_layers, self._layers_by_spec)), self.images or ImageFormat()
        self.layout = CacheLayout(specs, alignment=8, whole_tokens=images.two_way_tokens)

    def _with_all_layers(self, spec: CacheSpec) -> CacheSpec:
        return replace(spec, layers=self._layers_by_spec[spec])
