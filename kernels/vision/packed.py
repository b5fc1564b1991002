"""Images that lie end to end in one batch, with padding after them."""

from typing import NamedTuple

import torch


class Packed(NamedTuple):
    """The sizes of a packed batch of images.

    A tensor of the batch has the same number of rows for each token: one, or one for each of its patches.
    """

    tokens: int  # With the padding.
    real_tokens: torch.Tensor  # Kernels read it on the device and stop there, so a CUDA graph's padding is cheap.
    images: tuple[int, ...]  # The tokens of each. A CUDA graph does not know them.

    def split(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split a batch without padding into each image's rows."""
        return x.split([tokens * len(x) // self.tokens for tokens in self.images])


def new_rows(like: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Allocate a matrix whose rows start at multiples of 16 bytes, as TMA descriptors need."""
    return like.new_empty(rows, -(-columns // 8) * 8)[:, :columns]
