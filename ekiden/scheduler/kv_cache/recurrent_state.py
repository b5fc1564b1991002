"""Slots of recurrent (SSM, Mamba) state. It cannot be rewound, so a prefix can be reused only where it has a snapshot.

A sequence's table has its live slot and, with prefix caching, a snapshot of the last block boundary that it passed.
The snapshots at its resume points are kept, and so is its very last. In a crowded pool a stream gives that one up, so
that twice as many can run.
"""

import math
from collections.abc import Container

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.budget import admission_cap, slots_per_request
from ekiden.scheduler.kv_cache.group import Admission, GroupManager
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.sequence import Sequence, State
from ekiden.scheduler.step import BlockChanges

_LIVE, _SNAPSHOT = 0, 1


class RecurrentStateManager(GroupManager):
    """Allocates SSM slots. A lender's cap on requests leaves each sequence both, as a hand-off has both."""

    rewinds = False

    def __init__(self, group: GroupLimits, limits: SchedulerLimits) -> None:
        super().__init__(group, limits)
        self._snapshot_at: dict[Sequence, int] = {}  # Tokens that it covers, once the steps in flight have run.
        with_snapshots = admission_cap(group.blocks, limits.prefix_cache)
        self._crowd = with_snapshots if limits.max_requests > with_snapshots else math.inf

    def match(self, keys: list[bytes], cached: Container[bytes]) -> int:
        return next((count for count in range(len(keys), 0, -1) if keys[count - 1] in cached), 0)

    def can_fork(self, sibling: Sequence, tokens: int) -> bool:
        return sibling.scheduled <= tokens

    def fits(self, admission: Admission, spares: int) -> bool:
        shared = [] if admission.sibling or admission.receives else self._cached_snapshot(admission)
        return self.pool.available_beside(shared) >= slots_per_request(self._prefix_cache) - len(shared)

    def make_room(self, admission: Admission) -> bool:
        return self.tiers.make_room(2, self._cached_snapshot(admission))

    def allocate(self, admission: Admission, changes: BlockChanges) -> None:
        """Give the sequence its slots. Its state comes from its sibling, a KV hand-off or a snapshot, or is zero."""
        sequence, sibling, snapshot, source = admission.sequence, admission.sibling, [], None
        if admission.cached and sibling:
            source = self.tables[sibling][_LIVE]
        elif admission.receives:  # Prefill may have to pull it.
            self.pool.touch(self._cached_snapshot(admission))
        elif admission.cached:
            (source,) = snapshot = self._cached_snapshot(admission)
            self.pool.hold(snapshot)
        self.tables[sequence], self._snapshot_at[sequence] = [], admission.cached if snapshot else 0
        fresh = self._new_blocks(slots_per_request(self._prefix_cache) - len(snapshot), changes, source)
        self._extend(sequence, fresh + snapshot, changes)

    def can_grow(self, sequences: list[Sequence]) -> bool:
        return True

    def grow(self, sequence: Sequence, changes: BlockChanges) -> None:
        """State has one size at any length."""

    def limit(self, sequence: Sequence, count: int) -> int:
        """Stop at a resume point, as the device takes a snapshot only at a chunk's last block boundary."""
        start, boundary = sequence.scheduled, self._last_boundary(sequence.scheduled + count)
        return min((point - start for point in sequence.resume_points if start < point < boundary), default=count)

    def advance(self, sequence: Sequence, count: int, changes: BlockChanges) -> None:
        boundary, table = self._last_boundary(sequence.scheduled + count), self.tables[sequence]
        if not self._prefix_cache or boundary <= sequence.scheduled:
            return
        is_wanted = boundary <= sequence.prompt_length or len(self.tables) < self._crowd
        if table[_SNAPSHOT:] and (self.pool.is_published(table[_SNAPSHOT]) or not is_wanted):
            self.pool.release([table.pop()])
        if not table[_SNAPSHOT:]:
            if not (is_wanted and self.pool.available):
                changes.table_writes.append((sequence.row, _SNAPSHOT, [SPARE_BLOCK]))
                self._snapshot_at[sequence] = 0
                return
            self._extend(sequence, self._new_blocks(1, changes), changes)
        self._snapshot_at[sequence] = boundary
        if boundary in sequence.resume_points:  # Whoever finds it now copies it in a later step.
            self._publish(sequence)
            self.pool.unwritten[table[_SNAPSHOT]] += 1
            changes.published.append(table[_SNAPSHOT])

    def blocks_filled(self, sequence: Sequence, indexes: range) -> None:
        if self._prefix_cache and sequence.state is State.RECEIVING:
            self._snapshot_at[sequence] = indexes.stop * self._page_tokens
            self._publish(sequence)

    def missing(self, sequence: Sequence) -> range:
        return range(_SNAPSHOT if sequence.source else _LIVE, len(self.tables[sequence]))

    def missing_keys(self, pull: Sequence) -> list[bytes]:
        return [self._key(pull, pull.reusable)]

    def num_final(self, sequence: Sequence) -> int:
        # Even with nothing to compute, a step must first copy the live state from a snapshot.
        return len(self.tables[sequence]) if sequence.zeroed and sequence.computed == sequence.reusable else 0

    def free(self, sequence: Sequence) -> None:
        if 0 < self._snapshot_at[sequence] <= sequence.computed:
            self._publish(sequence)
        super().free(sequence)
        del self._snapshot_at[sequence]

    def _cached_snapshot(self, admission: Admission) -> list[int]:
        return self.pool.match(admission.keys[: admission.cached // self._page_tokens][-1:])

    def _publish(self, sequence: Sequence) -> None:
        self.pool.publish(self.tables[sequence][_SNAPSHOT], self._key(sequence, self._snapshot_at[sequence]))

    def _key(self, sequence: Sequence, boundary: int) -> bytes:
        return sequence.keys(boundary // self._page_tokens, self._page_tokens)[-1]

    def _last_boundary(self, tokens: int) -> int:
        return tokens // self._page_tokens * self._page_tokens
