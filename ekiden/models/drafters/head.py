"""What MTP layers and EAGLE-3 heads have in common."""

from abc import ABC, abstractmethod

import torch

from ekiden.models.model import Model
from ekiden.models.sublayers import HiddenState

NO_LOGIT = -1e4  # The sampler takes only finite ones.


class DraftHead(Model, ABC):
    """A model that goes on from the target's hidden states.

    At position i it takes the hidden state of token i and the embedding of token i + 1, and predicts token i + 2. For
    further drafts, its own output stands in for the target's. One with no KV cache of its own makes them all from the
    place of the target's last key.
    """

    taps: tuple[int, ...]  # What it reads of the target, as in `HiddenState.taps`.
    state_size: int = 0  # The width of the hidden states that it goes on from, if that is not its own.

    def combine(self, tapped: torch.Tensor) -> torch.Tensor:
        """Make its hidden states from the target's, which lie side by side."""
        return tapped

    @abstractmethod
    def enter(self, hidden: torch.Tensor, next_tokens: torch.Tensor, positions: torch.Tensor) -> HiddenState:
        """Begin a forward pass, in place of `embed`. It may overwrite `hidden`."""

    def leave(self, state: HiddenState) -> tuple[torch.Tensor, torch.Tensor]:
        """End a forward pass. Returns the hidden states for the LM head, and those for the next draft."""
        normed = self.final_norm(state)
        return normed, normed
