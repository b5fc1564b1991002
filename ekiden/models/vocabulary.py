"""The token embedding and the LM head, which tensor parallelism shards by vocabulary."""

from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.core.checkpoint import Checkpoint
from ekiden.models.linear import Linear
from ekiden.models.shards import Shard
from ekiden.models.tensor_files import EMBEDDING, HEAD, list_tensors
from ekiden.models.weights import Weights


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


class Vocabulary:
    def __init__(self, config: PreTrainedConfig, weights: Weights, tying: Tying) -> None:
        self._ranks, self._size = weights.ranks, config.vocab_size
        self._local_ids = weights.ranks.padded_share(self._size)
        shard = Shard((self._size, config.hidden_size), self._local_ids)
        self._table = weights.take({tying.table: shard})
        self.tied = tying.tied
        self.head = Linear(self._table) if self.tied else Linear.fused(weights, {"lm_head": shard})

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._ranks.size == 1:
            return torch.nn.functional.embedding(tokens, self._table)
        rows = (tokens - self._local_ids.start).clamp_(0, len(self._local_ids) - 1)
        embeddings = torch.nn.functional.embedding(rows, self._table)
        return self._ranks.all_reduce(embeddings.masked_fill_((rows + self._local_ids.start != tokens)[:, None], 0))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        local_logits = self.head(hidden)
        if self._ranks.size == 1:
            return local_logits
        return self._ranks.all_gather(local_logits).transpose(0, 1).flatten(1)[:, : self._size].contiguous()
