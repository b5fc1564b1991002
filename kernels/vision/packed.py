"""Images that lie end to end in one batch, with padding after them."""

from typing import NamedTuple

import torch


class Packed(NamedTuple):
    """A tensor of the batch has the same number of rows for each token: one, or one for each of its patches."""

    tokens: int  # With the padding.
    real_tokens: (
        torch.Tensor
    )  # Kernels read it from the device and stop there, so padding costs a graph next to nothing.
    images: tuple[int, ...]  # The tokens of each. A graph does not know them.

    def split(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each image's rows, in a batch without padding."""
        return x.split([tokens * len(x) // self.tokens for tokens in self.images])


def new_rows(like: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """An empty matrix whose rows start at multiples of 16 bytes, as tensor descriptors need."""
    return like.new_empty(rows, -(-columns // 8) * 8)[:, :columns]
