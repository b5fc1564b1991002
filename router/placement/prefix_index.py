"""What a router knows of one role's workers: their loads, and the blocks in their prefix caches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

Member = TypeVar("Member")
# A worker's report covers a placement that is this old. Until then the placement counts beside the report.
REPORT_LAG_SECONDS = 0.05
# Recent work decays over this time. Against a mean below this many blocks, it says little about a worker's share.
_DECAY_SECONDS, _RECENT_WORK_FLOOR = 60, 256


class PrefixIndex(Generic[Member]):
    """Ranks workers by load and prefix cache hits.

    Each worker has a column: an index into the arrays, and a bit in each cached block's bitmask of holders.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.members: dict[str, Member] = {}
        self._columns: dict[str, int] = {}
        self._ids: list[str | None] = []
        self._loads, self._recent_work, self._decayed_at = np.zeros(0), np.zeros(0), 0.0
        self._unreported: dict[str, deque[tuple[float, int]]] = {}
        self._holders: dict[int, int] = {}
        self._keys: dict[str, set[int]] = {}
        self._random = np.random.default_rng(seed)

    def add(self, id_: str, member: Member) -> None:
        if None not in self._ids:
            self._ids.append(None)
            self._loads, self._recent_work = np.append(self._loads, 0), np.append(self._recent_work, 0)
        column = self._columns[id_] = self._ids.index(None)
        self._ids[column], self._loads[column], self._recent_work[column] = id_, 0, self._mean_recent_work()
        self.members[id_], self._unreported[id_], self._keys[id_] = member, deque(), set()

    def remove(self, id_: str) -> None:
        self.note_blocks(id_, stored=(), evicted=list(self._keys[id_]))
        column = self._columns.pop(id_)
        self._ids[column], self._recent_work[column] = None, 0
        del self.members[id_], self._unreported[id_], self._keys[id_]

    def note_blocks(self, id_: str, stored: Iterable[int], evicted: Iterable[int]) -> None:
        bit, worker_keys, holders = 1 << self._columns[id_], self._keys[id_], self._holders
        for key in evicted:
            worker_keys.discard(key)
            if others := holders.pop(key, 0) & ~bit:
                holders[key] = others
        for key in stored:
            worker_keys.add(key)
            holders[key] = holders[key] | bit if key in holders else bit

    def note_load(self, id_: str, load: int, now: float) -> None:
        """Set a worker's load to what it has reported, plus the placements too recent to be in that report."""
        unreported = self._unreported[id_]
        while unreported and unreported[0][0] < now - REPORT_LAG_SECONDS:
            unreported.popleft()
        self._loads[self._columns[id_]] = load + sum(blocks for _, blocks in unreported)

    def note_placement(self, id_: str, blocks: int, now: float) -> None:
        """Add a placement, by any router, to the worker's load at once, so that a burst does not pile on one worker."""
        if id_ in self._columns:
            self._unreported[id_].append((now, blocks))
            self._loads[self._columns[id_]] += blocks
            self._recent_work *= math.exp((self._decayed_at - now) / _DECAY_SECONDS)
            self._recent_work[self._columns[id_]] += blocks
            self._decayed_at = now

    def rank(
        self, keys: Sequence[int], miss_cost: float, recent_work_cost: float = 0
    ) -> Iterator[tuple[str, Member, int]]:
        """Yield the workers with their counts of cached blocks, cheapest first.

        Ties break at random, so that routers differ. `recent_work_cost` is what it costs to have had the mean share of
        the last minute's work.
        """
        cached = self._match(keys)
        recent_work = self._recent_work * (recent_work_cost / (self._mean_recent_work() + _RECENT_WORK_FLOOR))
        for column in np.argsort(self._loads + recent_work - miss_cost * cached + self._random.random(len(cached))):
            if id_ := self._ids[column]:
                yield id_, self.members[id_], int(cached[column])

    def load(self, id_: str) -> int:
        return int(self._loads[self._columns[id_]])

    def holders(self, keys: Sequence[int], more_than: int) -> Iterator[tuple[Member, int]]:
        """Yield the workers that have more than so many blocks cached, the most first, and equals in random order."""
        cached = self._match(keys[more_than:])
        (columns,) = cached.nonzero()
        for column in columns[np.argsort(self._random.random(len(columns)) - cached[columns])]:
            if id_ := self._ids[column]:
                yield self.members[id_], more_than + int(cached[column])

    def _mean_recent_work(self) -> float:
        return float(self._recent_work.sum()) / max(1, len(self.members))

    def _match(self, keys: Sequence[int]) -> np.ndarray:
        """Return, for each column, the count of `keys` up to the last that its worker has cached.

        The first may be missing: under a sliding window, a worker keeps only a prefix's last blocks.
        """
        num_columns = len(self._ids)
        cached, unmatched = np.zeros(num_columns), (1 << num_columns) - 1
        for count, holders in zip(range(len(keys), 0, -1), map(self._holders.get, reversed(keys)), strict=True):
            if holders and (matching := holders & unmatched):
                bits = np.frombuffer(matching.to_bytes(-(-num_columns // 8), "little"), np.uint8)
                cached[np.unpackbits(bits, count=num_columns, bitorder="little").view(bool)] = count
                unmatched ^= matching
        return cached
