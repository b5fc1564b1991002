"""The interface of drafters."""

from collections.abc import Mapping

import torch

from ekiden.engine.graphs import Passes
from ekiden.engine.shapes import BatchShape
from ekiden.kernels.attention.metadata import Chunks, Ints


class Drafter:
    """Writes drafts after a sequence's last token on the device, where the step embeds them. This one has none.

    The target then draws its own token for each position, and the scheduler keeps a draft only if it is equal.
    """

    def __init__(self) -> None:
        self.taps: Mapping[int, torch.Tensor] = {}  # The hidden states that it wants, as in `HiddenState`.
        self.passes = Passes()

    def join(self, row: int) -> None:
        """Forget the sequence that had this row."""

    def propose(self, chunks: Chunks, samples: Ints, follows_drafts: bool) -> None:
        """Before the forward pass, write the last tokens of each chunk: one less than its samples."""

    def follow(self, shape: BatchShape) -> None:
        """After the step has sampled, take in its batch."""
