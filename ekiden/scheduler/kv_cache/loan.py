"""Cached blocks that are being copied, by a peer or out of the host cache."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ekiden.cache.tiers import Tiers


class Run(NamedTuple):
    """Blocks of one cache group in one tier."""

    group: int
    on_host: bool
    blocks: list[int]


class CacheLoan:
    """Lends blocks without holding them, so that no borrower can make a worker wait or preempt.

    They become the last to be evicted. If one is evicted all the same, what was copied must not be used.
    """

    def __init__(self, tiers: Sequence[Tiers], keys: Sequence[Sequence[bytes]]) -> None:
        """`keys` has a list for each cache group. Raises a KeyError unless all are there."""
        if not all(key in group for group, own in zip(tiers, keys, strict=True) for key in own):
            raise KeyError("a block is no longer cached")
        # From the last block, which is then the first to be evicted.
        self._places = [[group.find(key) for key in own[::-1]][::-1] for group, own in zip(tiers, keys, strict=True)]
        self._tiers = tiers

    @property
    def is_intact(self) -> bool:
        return all(all(map(tiers.is_unchanged, own)) for tiers, own in zip(self._tiers, self._places, strict=True))

    def runs(self) -> Iterator[Run]:
        """The blocks, in the order of their keys."""
        for group, places in enumerate(self._places):
            for on_host, run in groupby(places, attrgetter("on_host")):
                yield Run(group, on_host, [place.block for place in run])

    def demote(self) -> None:
        """Make the host's blocks the first to be evicted, as the device now has them too."""
        for group, on_host, blocks in self.runs():
            if on_host:
                self._tiers[group].host.touch(blocks, evict_first=True)
