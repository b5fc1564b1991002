"""Slots of SSM (Mamba) state. State cannot be rewound, so a prefix can be reused only where it has a snapshot.

A sequence has a live slot and, with prefix caching, a snapshot of the last block boundary that it passed. Three of its
snapshots are kept: where it leaves a known prefix, at its prompt's last boundary, and its very last.
"""

from ekiden.cache.blocks import SPARE_SLOT, BlockPool
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step

_LIVE, _SNAPSHOT = 0, 1


class SsmSlots:
    """The scheduler's allocator of SSM slots. The admission cap leaves each sequence its slots, so none runs out."""

    def __init__(self, slots: int, page_tokens: int, snapshots: bool) -> None:
        self.pool = BlockPool(slots, first=SPARE_SLOT - slots)
        self._page_tokens, self._keeps_snapshots = page_tokens, snapshots

    def reusable_blocks(self, sequence: Sequence, cached_blocks: int) -> int:
        """The length in blocks of the longest cached prefix that ends in a snapshot."""
        keys = sequence.keys(cached_blocks, self._page_tokens)
        sequence.branches_at = cached_blocks * self._page_tokens
        return next((count for count in range(cached_blocks, 0, -1) if self.pool.match(keys[count - 1 : count])), 0)

    def admit(self, sequence: Sequence, sibling: Sequence | None, receives: bool, step: Step) -> None:
        """Give the sequence its slots. Its state comes from its sibling, a KV hand-off or a snapshot, or is zero."""
        found = []
        if sequence.cached and not (sibling or receives):
            found, sequence.snapshot_at = self.pool.match([self._key(sequence, sequence.cached)]), sequence.cached
            self.pool.hold(found)
        fresh = self.pool.allocate(1 + self._keeps_snapshots - len(found))
        sequence.slots = fresh + found
        step.slot_writes += [(sequence.row, index, slot) for index, slot in enumerate(sequence.slots)]
        sources = sibling.slots[:1] if sibling and sequence.cached else found
        step.copies += [(source, fresh[_LIVE]) for source in sources]
        step.zero += fresh[len(sources) :]

    def advance(self, sequence: Sequence, count: int, step: Step) -> int:
        """How many of the next `count` tokens to compute. The device takes a snapshot at their last block boundary."""
        if sequence.scheduled < sequence.branches_at:
            count = min(count, sequence.branches_at - sequence.scheduled)
        boundary = self._last_boundary(sequence.scheduled + count)
        if self._keeps_snapshots and boundary > sequence.scheduled:
            if self.pool.is_published(sequence.slots[_SNAPSHOT]):
                self.pool.release([sequence.slots.pop()])
                sequence.slots += (fresh := self.pool.allocate(1))
                step.zero += fresh
                step.slot_writes.append((sequence.row, _SNAPSHOT, fresh[0]))
            sequence.snapshot_at = boundary
            # Whoever finds it now copies it in a later step.
            if boundary in (
                sequence.branches_at,
                self._last_boundary(sequence.prompt_length - bool(sequence.sampling)),
            ):
                self._publish(sequence)
        return count

    def received(self, sequence: Sequence) -> None:
        if self._keeps_snapshots:
            sequence.snapshot_at = self._last_boundary(sequence.reusable)
            self._publish(sequence)

    def release(self, sequence: Sequence) -> None:
        if 0 < sequence.snapshot_at <= sequence.computed:
            self._publish(sequence)
        self.pool.release(sequence.slots)
        sequence.slots = []

    def _publish(self, sequence: Sequence) -> None:
        self.pool.publish(sequence.slots[_SNAPSHOT], self._key(sequence, sequence.snapshot_at))

    def _key(self, sequence: Sequence, boundary: int) -> bytes:
        return sequence.keys(boundary // self._page_tokens, self._page_tokens)[-1]

    def _last_boundary(self, tokens: int) -> int:
        return tokens // self._page_tokens * self._page_tokens
