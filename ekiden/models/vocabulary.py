"""The token embedding and the LM head, which tensor parallelism shards by vocabulary."""

from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.core.checkpoint import Checkpoint
from ekiden.kernels.activation import soft_cap
from ekiden.models.linear import Linear
from ekiden.models.shards import Shard
from ekiden.models.tensor_files import EMBEDDING, HEAD, list_tensors
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks


class Tying(NamedTuple):
    tied: bool  # Whether the head is the embedding table.
    table: str = EMBEDDING  # The tensor that holds that table.


def read_tying(checkpoint: Checkpoint, config: PreTrainedConfig) -> Tying:
    """Find whether the LM head is tied to the embedding.

    As in transformers, a tied model may store either tensor, and is not tied if it stores two that differ.
    """
    if not config.tie_word_embeddings:
        return Tying(False)
    stored = list_tensors(checkpoint.weight_files(required=False))
    if HEAD not in stored:
        return Tying(True)
    if EMBEDDING not in stored:
        return Tying(True, HEAD)
    head, table = stored[HEAD].read(), stored[EMBEDDING].read()
    return Tying(head.dtype == table.dtype and torch.equal(head, table))


class Embedding:
    def __init__(self, weights: Weights, name: str, size: int, width: int, scale: float = 1.0) -> None:
        self._ranks, self._local_ids = weights.ranks, weights.ranks.padded_share(size)
        self._scale = torch.tensor(scale, device="cpu").to(weights.dtype).item()  # Rounded, as in training.
        self.table = weights.take({name: Shard((size, width), self._local_ids)})

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._look_up(tokens) if self._scale == 1 else self._look_up(tokens).mul_(self._scale)

    def _look_up(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._ranks.size == 1:
            return torch.nn.functional.embedding(tokens, self.table)
        rows = (tokens - self._local_ids.start).clamp_(0, len(self._local_ids) - 1)
        embeddings = torch.nn.functional.embedding(rows, self.table)
        return self._ranks.all_reduce(
            embeddings.masked_fill_((rows + self._local_ids.start != tokens)[:, None], 0)[None]
        )


class LmHead(NamedTuple):
    linear: Linear
    size: int
    ranks: Ranks
    cap: float = 0.0  # The logits' soft cap.

    @classmethod
    def load(cls, weights: Weights, size: int, width: int) -> "LmHead":
        shard = Shard((size, width), weights.ranks.padded_share(size))
        return cls(Linear.fused(weights, {"lm_head": shard}), size, weights.ranks)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        local_logits = soft_cap(self.linear(hidden), self.cap)
        if self.ranks.size == 1:
            return local_logits
        return self.ranks.all_gather(local_logits).transpose(0, 1).flatten(1)[:, : self.size].contiguous()


class Vocabulary(NamedTuple):
    embed: Embedding
    head: LmHead
    tied: bool = False

    @classmethod
    def load(cls, config: PreTrainedConfig, weights: Weights, tying: Tying) -> "Vocabulary":
        size, width = config.vocab_size, config.hidden_size
        embed = Embedding(weights, tying.table, size, width, getattr(config, "embedding_scale", 1.0))
        head = LmHead(Linear(embed.table), size, weights.ranks) if tying.tied else LmHead.load(weights, size, width)
        return cls(embed, head._replace(cap=getattr(config, "logits_cap", 0.0)), tying.tied)
