"""Gemma 4's MTP drafter, which is published apart as an *assistant*: a few layers that read the target's KV cache."""

from typing import Any

import torch

from ekiden.cache.storage import CacheStorage
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.models.drafters.head import NO_LOGIT, DraftHead
from ekiden.models.gemma4 import gemma4, normalize_gemma4_config
from ekiden.models.linear import Linear
from ekiden.models.model import Model
from ekiden.models.registry import parse_config
from ekiden.models.shards import Expected, Part, Shard
from ekiden.models.sublayers import HiddenState, build_layers
from ekiden.models.vocabulary import Vocabulary, read_tying
from ekiden.models.weights import Weights


class Gemma4Assistant(DraftHead):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, target: Model) -> None:
        whole = parse_config(checkpoint.name, checkpoint.config)
        config, width = whole.text_config, target.hidden_size
        if (whole.backbone_hidden_size, config.vocab_size) != (width, target.vocab_size):
            raise StartupError(
                f"{checkpoint.name} drafts for a model of width {whole.backbone_hidden_size} with {config.vocab_size} "
                f"tokens, and this one has {width} and {target.vocab_size}"
            )
        config.max_position_embeddings, config.final_logit_softcapping = target.max_positions, None
        normalize_gemma4_config(config)
        own = Vocabulary.load(config, weights, read_tying(checkpoint, whole))
        layers = build_layers(gemma4, config, weights, map("model.layers.{}".format, range(config.num_hidden_layers)))
        super().__init__(config, weights, own._replace(embed=target.vocabulary.embed), layers)
        self.taps, self.state_size, self._target = (target.num_sublayers + 1,), width, target
        self._lenders = {index: target.lender(mixer) for index, mixer in self.mixers.items()}
        self._in = Linear.fused(weights, {"pre_projection": Shard((self.hidden_size, 2 * width))})
        self._out = Linear.fused(weights, {"post_projection": Shard((width, self.hidden_size))})
        self.linears += self._in, self._out
        self._top_clusters = whole.centroid_intermediate_top_k if whole.use_ordered_embeddings else 0
        if self._top_clusters:
            count, size = whole.num_centroids, self.vocab_size
            if not 0 < self._top_clusters <= count or size % count:
                raise StartupError(f"{checkpoint.name} takes {self._top_clusters} of {count} clusters of {size} tokens")
            self._centroids = Linear(weights.take({"masked_embedding.centroids.weight": (count, self.hidden_size)}))
            ordering = {"masked_embedding.token_ordering": Expected((size,), ("I64", "I32"))}
            clusters = Part((size,), ordering, lambda tokens: tokens.argsort() // (size // count))
            self._clusters = weights.take_parts([clusters], torch.int64)

    def lodge_in(self, target: Model, name: str) -> bool:
        return True

    def view_cache(self, storage: CacheStorage) -> dict[int, Any]:
        theirs = self._target.view_cache(storage)
        return {index: theirs[lender] for index, lender in self._lenders.items()}

    def enter(self, hidden: torch.Tensor, next_tokens: torch.Tensor, positions: torch.Tensor) -> HiddenState:
        return HiddenState(self._in(torch.cat([self.vocabulary.embed(next_tokens), hidden], dim=1)))

    def leave(self, state: HiddenState) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self.final_norm(state)
        return normed, self._out(normed)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The small ones draft only from the clusters of tokens whose centroids score best."""
        logits = super().logits(hidden)
        if not self._top_clusters:
            return logits
        scores = self._centroids(hidden)
        is_left_out = scores < scores.topk(self._top_clusters).values[:, -1:]
        return logits.masked_fill_(is_left_out.index_select(1, self._clusters), NO_LOGIT)
