"""The KV cache of full attention, which keeps every token."""

from ekiden.scheduler.kv_cache.group import Admission
from ekiden.scheduler.kv_cache.paged import PagedManager
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import BlockChanges


class FullAttentionManager(PagedManager):
    """Gives a sequence its whole prompt's blocks at once, so that no prompt gets stuck halfway."""

    def fits(self, admission: Admission, spares: int) -> bool:
        shared = self._shared(admission)
        new_blocks = self._blocks_for(len(admission.sequence.tokens)) - len(shared)
        return new_blocks + spares <= self.pool.available_beside(shared)

    def make_room(self, admission: Admission) -> bool:
        return self._make_room(admission, self._blocks_for(len(admission.sequence.tokens)))

    def allocate(self, admission: Admission, changes: BlockChanges) -> None:
        self._make_table(admission, len(admission.sequence.tokens), changes)

    def can_grow(self, sequences: list[Sequence]) -> bool:
        return len(sequences) <= self.pool.available

    def grow(self, sequence: Sequence, changes: BlockChanges) -> None:
        self._extend(sequence, self._new_blocks(1, changes), changes)

    def advance(self, sequence: Sequence, count: int, changes: BlockChanges) -> None:
        """It has its blocks already."""

    def _first_needed(self, tokens: int) -> int:
        return 0
