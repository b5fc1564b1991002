"""Views of the paged KV cache, and the slot mapping of a step's tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch


class KVPages(NamedTuple):
    """One layer's KV cache: views into the pool, [blocks, KV heads, tokens of a block, head dim]."""

    keys: torch.Tensor
    values: torch.Tensor


class LatentPages(NamedTuple):
    """One MLA layer's KV cache: views into the pool, [blocks, tokens of a block, width]."""

    latents: torch.Tensor
    rotary: torch.Tensor
    index_keys: torch.Tensor | None = None


@dataclass(frozen=True)
class TokenPlaces:
    """Where each of a step's tokens lies in one group of the KV cache.

    A sequence keeps one row of `block_table` while it lives. Padding has a row that points at the spare block.
    """

    block_table: torch.Tensor  # [rows, blocks of a sequence]
    rows: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    page_size: int
    window: int = 0  # With a sliding window, the keys that a token sees. Earlier entries of the table are stale.

    @cached_property
    def slots(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The slot mapping: each token's block, and its offset in that block."""
        blocks = self.block_table[self.rows, self.positions // self.page_size]
        return blocks.long(), self.positions.long() % self.page_size
