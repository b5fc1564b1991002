"""What a router knows of one role's workers: their loads, and the blocks in their prefix caches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

Member = TypeVar("Member")
# A worker's report covers a placement that is this old. Until then the placement counts beside the report.
REPORT_LAG_SECONDS = 0.05
# Past work fades over this time. Against a mean below this many blocks, it says little about a worker's share.
_PAST_SECONDS, _PAST_FLOOR = 60, 256


class PrefixIndex(Generic[Member]):
    """Each worker has a seat: a place in the arrays, and a bit in each cached block's set of holders."""

    def __init__(self, seed: int | None = None) -> None:
        self.members: dict[str, Member] = {}
        self._seats: dict[str, int] = {}
        self._ids: list[str | None] = []
        self._loads, self._past, self._faded_at = np.zeros(0), np.zeros(0), 0.0
        self._unreported: dict[str, deque[tuple[float, int]]] = {}
        self._holders: dict[int, int] = {}
        self._keys: dict[str, set[int]] = {}
        self._random = np.random.default_rng(seed)

    def add(self, id_: str, member: Member) -> None:
        if None not in self._ids:
            self._ids.append(None)
            self._loads, self._past = np.append(self._loads, 0), np.append(self._past, 0)
        seat = self._seats[id_] = self._ids.index(None)
        self._ids[seat], self._loads[seat], self._past[seat] = id_, 0, self._mean_past()
        self.members[id_], self._unreported[id_], self._keys[id_] = member, deque(), set()

    def remove(self, id_: str) -> None:
        self.note_blocks(id_, stored=(), evicted=list(self._keys[id_]))
        seat = self._seats.pop(id_)
        self._ids[seat], self._past[seat] = None, 0
        del self.members[id_], self._unreported[id_], self._keys[id_]

    def note_blocks(self, id_: str, stored: Iterable[int], evicted: Iterable[int]) -> None:
        bit, own, holders = 1 << self._seats[id_], self._keys[id_], self._holders
        for key in evicted:
            own.discard(key)
            if others := holders.pop(key, 0) & ~bit:
                holders[key] = others
        for key in stored:
            own.add(key)
            holders[key] = holders[key] | bit if key in holders else bit

    def note_load(self, id_: str, load: int, now: float) -> None:
        unreported = self._unreported[id_]
        while unreported and unreported[0][0] < now - REPORT_LAG_SECONDS:
            unreported.popleft()
        self._loads[self._seats[id_]] = load + sum(blocks for _, blocks in unreported)

    def note_placement(self, id_: str, blocks: int, now: float) -> None:
        """This router's or another's. So a burst does not pile on one worker."""
        if id_ in self._seats:
            self._unreported[id_].append((now, blocks))
            self._loads[self._seats[id_]] += blocks
            self._past *= math.exp((self._faded_at - now) / _PAST_SECONDS)
            self._past[self._seats[id_]], self._faded_at = self._past[self._seats[id_]] + blocks, now

    def rank(self, keys: Sequence[int], miss_cost: float, past_cost: float = 0) -> Iterator[tuple[str, Member, int]]:
        """The workers with their counts of cached blocks, cheapest first. Chance breaks ties, so routers differ.

        `past_cost` is what it costs to have had the mean share of the last minute's work.
        """
        cached, past = self._match(keys), self._past * (past_cost / (self._mean_past() + _PAST_FLOOR))
        for seat in np.argsort(self._loads + past - miss_cost * cached + self._random.random(len(cached))):
            if id_ := self._ids[seat]:
                yield id_, self.members[id_], int(cached[seat])

    def _mean_past(self) -> float:
        return float(self._past.sum()) / max(1, len(self.members))

    def _match(self, keys: Sequence[int]) -> np.ndarray:
        seats = len(self._ids)
        cached, holding = np.zeros(seats), (1 << seats) - 1
        for count, key in enumerate([*keys, None]):
            left = holding & self._holders.get(key, 0)  # type: ignore[arg-type]
            if left != holding and count:
                ending = np.frombuffer((holding ^ left).to_bytes(-(-seats // 8), "little"), np.uint8)
                cached[np.unpackbits(ending, count=seats, bitorder="little").view(bool)] = count
            if not (holding := left):
                break
        return cached
