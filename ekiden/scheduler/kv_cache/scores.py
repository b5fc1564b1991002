"""Prompt logprobs by block key, so that a prefix that many scored prompts share is scored once."""

from collections import OrderedDict
from collections.abc import Sequence

from ekiden.core.sampling import TokenLogprobs

_MOST_BYTES = 32 * 2**20
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 320, 100


class ScoreCache:
    """A token's logprob depends on the same tokens as its KV cache, so a block's key covers its scores too."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[bytes, int], list[TokenLogprobs]] = OrderedDict()  # Least recently used first.
        self._bytes = 0

    def match(self, keys: Sequence[bytes], top: int) -> int:
        """How many leading blocks have scores with `top` alternatives."""
        return next((index for index, key in enumerate(keys) if (key, top) not in self._blocks), len(keys))

    def get(self, keys: Sequence[bytes], top: int) -> list[TokenLogprobs]:
        for key in reversed(keys):
            self._blocks.move_to_end((key, top))
        return [score for key in keys for score in self._blocks[key, top]]

    def put(self, key: bytes, top: int, scores: list[TokenLogprobs]) -> None:
        if (key, top) not in self._blocks:
            self._blocks[key, top] = scores
            self._bytes += _size(scores, top)
        while self._bytes > _MOST_BYTES:
            (_, evicted_top), evicted = self._blocks.popitem(last=False)
            self._bytes -= _size(evicted, evicted_top)


def _size(scores: list[TokenLogprobs], top: int) -> int:
    return len(scores) * (_TOKEN_BYTES + top * _ALTERNATIVE_BYTES)
