"""Prompt logprobs by block key, so that a prefix that many scored prompts share is scored once."""

import sys
from collections import OrderedDict
from collections.abc import Sequence

_MOST_BYTES = 32 * 2**20


class ScoreCache:
    """A token's logprob depends on the same tokens as its KV cache, so a block's key covers its scores too.

    Scores are packed `TokenLogprobs` with `top` alternatives, from a prompt's second token on.
    """

    def __init__(self, page_tokens: int) -> None:
        self._blocks: OrderedDict[tuple[bytes, int], Sequence[bytes]] = OrderedDict()  # Least recently used first.
        self._page_tokens, self._bytes = page_tokens, 0

    def usable(self, keys: list[bytes], top: int | None) -> list[bytes]:
        """The leading blocks that a prompt need not compute for its scores: all, if it is not scored."""
        if top is None:
            return keys
        scored = next((index for index, key in enumerate(keys) if (key, top) not in self._blocks), len(keys))
        # A block's first score takes the logits of the token before it, so the last scored block is computed again.
        return keys[: max(0, scored - 1)]

    def get(self, keys: Sequence[bytes], top: int) -> list[bytes]:
        """The scores of these blocks. Raises a KeyError unless all are there."""
        for key in reversed(keys):
            self._blocks.move_to_end((key, top))
        return [score for key in keys for score in self._blocks[key, top]]

    def put(self, keys: Sequence[bytes], top: int, scores: Sequence[bytes], first: int = 0) -> None:
        """Keep the scores of a prompt's blocks from the index `first` on, as far as they cover whole ones."""
        page_tokens = self._page_tokens
        for index in range(first, min(len(keys), (len(scores) + 1) // page_tokens)):
            if (keys[index], top) not in self._blocks:
                own = scores[max(0, index * page_tokens - 1) : (index + 1) * page_tokens - 1]
                self._blocks[keys[index], top] = own
                self._bytes += _size(own)
        while self._bytes > _MOST_BYTES:
            self._bytes -= _size(self._blocks.popitem(last=False)[1])


def _size(scores: Sequence[bytes]) -> int:
    return sys.getsizeof(scores) + sum(map(sys.getsizeof, scores))
