"""Plans the copies to and from the host cache, which run beside the steps."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ekiden.cache.tiers import Offload, Tiers
from ekiden.scheduler.kv_cache.loan import CacheLoan
from ekiden.scheduler.scheduler import Scheduler
from ekiden.scheduler.sequence import Sequence, Source


class Move(NamedTuple):
    """Blocks of one cache group to copy."""

    group: int
    from_host: bool
    sources: list[int]
    targets: list[int]


class HostCopy(NamedTuple):
    to_host: bool
    moves: list[Move]
    finish: Callable[[], None]  # To be called once they have been copied.


class HostCopies:
    """Offloads blocks that are about to be evicted, and restores those that a waiting sequence needs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._kv_cache = scheduler, scheduler.kv_cache
        self._offloading: set[Tiers] = set()
        self._groups = {group.tiers: index for shard in self._kv_cache.shards for index, group in enumerate(shard)}
        self._restoring: set[Sequence] = set()
        self.counts = {"blocks_offloaded": 0, "blocks_restored": 0}

    def take(self) -> Iterator[HostCopy]:
        """The copies that can begin now."""
        for pull in list(self._scheduler.receiving):
            if pull.source is Source.HOST and pull.zeroed and pull not in self._restoring:
                yield self._begin_restore(pull)
        for tiers, index in self._groups.items():
            if tiers not in self._offloading and (offloads := tiers.begin_offload()) is not None:
                self._offloading.add(tiers)
                move = Move(index, False, [one.source.block for one in offloads], [one.target for one in offloads])
                yield HostCopy(True, [move], partial(self._end_offload, tiers, offloads))

    def _end_offload(self, tiers: Tiers, offloads: list[Offload]) -> None:
        self._offloading.remove(tiers)
        tiers.end_offload(offloads)
        self.counts["blocks_offloaded"] += len(offloads)

    def _begin_restore(self, pull: Sequence) -> HostCopy:
        self._restoring.add(pull)
        try:
            loan = self._kv_cache.lend(self._kv_cache.missing_keys(pull), pull.shard)
        except KeyError:  # It was evicted while the targets were being zeroed.
            return HostCopy(False, [], partial(self._end_restore, pull, None))
        (_, unfilled), moves = self._kv_cache.missing_blocks(pull), []
        for group, on_host, sources in loan.runs():
            moves.append(Move(group, on_host, sources, unfilled[group][: len(sources)]))
            del unfilled[group][: len(sources)]
        return HostCopy(False, moves, partial(self._end_restore, pull, loan))

    def _end_restore(self, pull: Sequence, loan: CacheLoan | None) -> None:
        self._restoring.remove(pull)
        if loan and loan.is_intact:
            self._scheduler.received(pull)
            loan.demote()
            self.counts["blocks_restored"] += sum(len(run.blocks) for run in loan.runs() if run.on_host)
        self._scheduler.remove(pull)
