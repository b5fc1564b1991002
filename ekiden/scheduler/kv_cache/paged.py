"""What full and sliding-window attention share: a block for each page of tokens, which a key of those tokens finds."""

from abc import abstractmethod
from collections.abc import Container

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.scheduler.kv_cache.group import Admission, GroupManager
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import BlockChanges


class PagedManager(GroupManager):
    def __init__(self, group: GroupLimits, limits: SchedulerLimits, shard: int = 0) -> None:
        super().__init__(group, limits, shard)
        self._first_unshared: dict[Sequence, int] = {}  # As an index into its table, when it was admitted.

    @abstractmethod
    def _first_needed(self, tokens: int) -> int:
        """The index of the first block that a sequence needs once it has computed this many tokens."""

    def match(self, keys: list[bytes], cached: Container[bytes]) -> int:
        end = len(keys)
        while True:
            first = self._first_needed(end * self._page_tokens)
            found = next((index for index in range(first, end) if keys[index] not in cached), end)
            if found == end or not first:
                return found
            end = found

    def can_fork(self, sibling: Sequence, tokens: int) -> bool:
        return self._first_needed(sibling.computed) <= self._first_needed(tokens)

    def blocks_filled(self, sequence: Sequence, indexes: range) -> None:
        if self._prefix_cache:
            table, keys = self.tables[sequence], sequence.keys(indexes.stop, self._page_tokens)
            for index in indexes:
                if table[index] != SPARE_BLOCK:
                    self.pool.publish(table[index], keys[index])

    def missing(self, sequence: Sequence) -> range:
        return range(self._first_unshared[sequence], self._blocks_for(sequence.reusable))

    def missing_keys(self, pull: Sequence) -> list[bytes]:
        return pull.keys(self._blocks_for(pull.reusable), self._page_tokens)[self._first_unshared[pull] :]

    def num_final(self, sequence: Sequence) -> int:
        is_whole = sequence.computed == sequence.reusable
        return self._blocks_for(sequence.computed) if is_whole else sequence.computed // self._page_tokens

    def free(self, sequence: Sequence) -> None:
        self.pool.release([block for block in self.tables.pop(sequence) if block != SPARE_BLOCK])
        del self._first_unshared[sequence]

    def _make_room(self, admission: Admission, blocks: int) -> bool:
        shared = self._shared(admission)
        return self.tiers.make_room(blocks - len(shared), shared)

    def _start_tokens(self, admission: Admission) -> int:
        """The tokens that the sequence will have in the cache before its first step."""
        return admission.sequence.reusable if admission.receives else admission.cached

    def _shared(self, admission: Admission) -> list[int]:
        """The full blocks that it can share. Ahead of a hand-off, they are of use even where another group has none."""
        tokens = self._start_tokens(admission)
        indexes = slice(self._first_needed(tokens), tokens // self._page_tokens)
        return (
            self.tables[admission.sibling][indexes] if admission.sibling else self.pool.match(admission.keys[indexes])
        )

    def _make_table(self, admission: Admission, tokens: int, changes: BlockChanges) -> None:
        """Give the sequence blocks for its first `tokens`: shared ones, a copy of a sibling's last, and new ones."""
        sequence, sibling, shared = admission.sequence, admission.sibling, self._shared(admission)
        if admission.receives:  # Prefill may have to pull an earlier window.
            resumed = slice(self._first_needed(admission.cached), admission.cached // self._page_tokens)
            self.pool.touch(self.pool.match(admission.keys[resumed]))
        self.pool.hold(shared)
        self.tables[sequence] = [SPARE_BLOCK] * self._first_needed(self._start_tokens(admission))
        self._extend(sequence, shared, changes)
        index = self._first_unshared[sequence] = len(self.tables[sequence])
        partial = self.tables[sibling][index] if sibling and admission.cached % self._page_tokens else None
        self._extend(sequence, self._new_blocks(self._blocks_for(tokens) - index, changes, partial), changes)
