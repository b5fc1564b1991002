"""The KV cache of sliding-window attention, which gives up a block once no later token can see it."""

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.layout import window_span
from ekiden.scheduler.kv_cache.group import Admission
from ekiden.scheduler.kv_cache.paged import PagedManager
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import BlockChanges

_STEPS_AHEAD = 2
# No prompt claims more than this share of the pool beyond its window, so that others can run beside it.
_AHEAD_SHARE = 1 / 4


class SlidingWindowManager(PagedManager):
    """Allocates blocks step by step, within each sequence's *claim*: the most that it may hold at once.

    Claims add up to no more than the pool, so no prompt gets stuck halfway. They count shared blocks for each holder,
    as a sequence that slides past one frees nothing.
    """

    def __init__(self, group: GroupLimits, limits: SchedulerLimits) -> None:
        super().__init__(group, limits)
        self._span, self._total = window_span(group.window, limits.page_tokens), group.blocks
        steps_ahead = self._blocks_for(_STEPS_AHEAD * limits.max_step_tokens)
        self._most_ahead = max(
            self._blocks_for(limits.whole_tokens or 1), min(steps_ahead, int(group.blocks * _AHEAD_SHARE))
        )
        self._claims: dict[Sequence, int] = {}
        self._unclaimed = group.blocks

    def fits(self, admission: Admission, spares: int) -> bool:
        return self._peak(admission.sequence, self._start_tokens(admission)) + spares <= self._unclaimed

    def make_room(self, admission: Admission) -> bool:
        return self._make_room(admission, self._peak(admission.sequence, self._start_tokens(admission)))

    def allocate(self, admission: Admission, changes: BlockChanges) -> None:
        tokens = self._start_tokens(admission)
        self._claim(admission.sequence, self._peak(admission.sequence, tokens))
        self._make_table(admission, tokens, changes)

    def can_grow(self, sequences: list[Sequence]) -> bool:
        return sum(self._outgrows_claim(one, one.capacity + self._page_tokens) for one in sequences) <= self._unclaimed

    def grow(self, sequence: Sequence, changes: BlockChanges) -> None:
        self._claim(sequence, self._claims[sequence] + self._outgrows_claim(sequence, sequence.capacity))

    def limit(self, sequence: Sequence, count: int) -> int:
        end = (self._first_needed(sequence.computed) + self._claims[sequence]) * self._page_tokens
        return min(count, end - sequence.scheduled)

    def advance(self, sequence: Sequence, count: int, changes: BlockChanges) -> None:
        if (lacking := self._blocks_for(sequence.scheduled + count) - len(self.tables[sequence])) > 0:
            self._extend(sequence, self._new_blocks(lacking, changes), changes)

    def blocks_filled(self, sequence: Sequence, indexes: range) -> None:
        super().blocks_filled(sequence, indexes)
        table, first = self.tables[sequence], self._first_needed(sequence.computed)
        worth_keeping = [
            range(self._first_needed(point), point // self._page_tokens) for point in sequence.resume_points
        ]
        for index in range(self._first_needed(indexes.start * self._page_tokens), first):
            if table[index] != SPARE_BLOCK:
                # Or one long prompt would push every conversation's last window out of the prefix cache.
                self.pool.release([table[index]], evict_first=not any(index in kept for kept in worth_keeping))
                table[index] = SPARE_BLOCK
        still_needed = max(len(table) - first, self._peak(sequence, sequence.computed, sequence.capacity))
        self._claim(sequence, min(self._claims[sequence], still_needed))

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        self._unclaimed += self._claims.pop(sequence)

    def _first_needed(self, tokens: int) -> int:
        # It keeps what the first token of its last block saw, so that another sequence can resume at that boundary.
        return max(0, tokens // self._page_tokens + 1 - self._span)

    def _peak(self, sequence: Sequence, computed: int, capacity: int = 0) -> int:
        """The most blocks that the sequence will hold until it outgrows its last: a window, and the steps in flight."""
        ahead = min(self._blocks_for(sequence.length - computed), self._most_ahead)
        return min(self._blocks_for(max(sequence.length, capacity)), self._span + ahead, self._total)

    def _outgrows_claim(self, sequence: Sequence, capacity: int) -> bool:
        return self._claims[sequence] < self._peak(sequence, sequence.computed, capacity)

    def _claim(self, sequence: Sequence, blocks: int) -> None:
        self._unclaimed -= blocks - self._claims.get(sequence, 0)
        self._claims[sequence] = blocks
