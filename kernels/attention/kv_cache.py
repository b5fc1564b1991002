"""Views of the paged KV cache, and the slot mapping of a step's tokens.

An FP8 cache has no scales: a value is rounded to the model's dtype and then to FP8, and saturates at 448.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.fp8 import FP8, saturate, to_fp8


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
    ahead: torch.Tensor | None = (
        None  # [tokens]: how many later ones each sees, as an image's may. They are in the step.
    )

    @cached_property
    def slots(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The slot mapping: each token's block, and its offset in that block."""
        blocks = self.block_table[self.rows, self.positions // self.page_size]
        return blocks.long(), self.positions.long() % self.page_size

    def write(self, pages: torch.Tensor, values: torch.Tensor) -> None:
        """The torch form of a write to [blocks, tokens of a block, ...], from a row for each token."""
        if pages.dtype is FP8:
            pages, values = pages.view(torch.uint8), saturate(values.float()).view(torch.uint8)
        pages.index_put_(self.slots, values)


@triton.jit
def store_cached(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Write values of the model's dtype to the cache."""
    if pointers.dtype.element_ty.is_fp8():
        values = to_fp8(values.to(tl.float32))
    tl.store(pointers, values, mask)


@triton.jit
def widen(page: tl.tensor, ON_GPU: tl.constexpr) -> tl.tensor:
    """Make float16 of an FP8 page, unseen: Triton would give a narrow mma on FP8 another order of summation."""
    if page.dtype.is_fp8() and ON_GPU:
        page = tl.inline_asm_elementwise("", "=r,0", [page.to(tl.float16)], tl.float16, False, 2)
    return page


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")
