"""Slots of recurrent state. State cannot be rewound, so a prefix can be reused only where it has a snapshot.

A sequence has a live slot and, with prefix caching, a snapshot of the last block border that it passed. Three of its
snapshots are kept: where it leaves a known prefix, at its prompt's last border, and its very last.
"""

from ekiden.cache.blocks import SPARE_SLOT, BlockPool
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step

_LIVE, _SNAPSHOT = 0, 1


class SsmSlots:
    """Admission leaves each sequence its slots, so there is always one to allocate."""

    def __init__(self, slots: int, page_tokens: int, snapshots: bool) -> None:
        self.pool = BlockPool(slots, first=SPARE_SLOT - slots)
        self._page, self._snapshots = page_tokens, snapshots

    def usable(self, sequence: Sequence, known: int) -> int:
        """Of this many cached blocks, how many end in a snapshot."""
        keys = sequence.keys(known, self._page)
        sequence.branches_at = known * self._page
        return next((count for count in range(known, 0, -1) if self.pool.match(keys[count - 1 : count])), 0)

    def admit(self, sequence: Sequence, sibling: Sequence | None, receives: bool, step: Step) -> None:
        """Its state comes from its sibling, another worker or a snapshot, or else starts at zero."""
        found = []
        if sequence.cached and not (sibling or receives):
            found, sequence.snapshot_at = self.pool.match([self._key(sequence, sequence.cached)]), sequence.cached
            self.pool.hold(found)
        fresh = self.pool.allocate(1 + self._snapshots - len(found))
        sequence.slots = fresh + found
        step.slot_writes += [(sequence.row, index, slot) for index, slot in enumerate(sequence.slots)]
        sources = sibling.slots[:1] if sibling and sequence.cached else found
        step.copies += [(source, fresh[_LIVE]) for source in sources]
        step.zero += fresh[len(sources) :]

    def advance(self, sequence: Sequence, count: int, step: Step) -> int:
        """How many of the next `count` tokens to compute. The device takes a snapshot at the last border in them."""
        if sequence.scheduled < sequence.branches_at:
            count = min(count, sequence.branches_at - sequence.scheduled)
        border = self._last_border(sequence.scheduled + count)
        if self._snapshots and border > sequence.scheduled:
            if self.pool.is_published(sequence.slots[_SNAPSHOT]):
                self.pool.release([sequence.slots.pop()])
                sequence.slots += (fresh := self.pool.allocate(1))
                step.zero += fresh
                step.slot_writes.append((sequence.row, _SNAPSHOT, fresh[0]))
            sequence.snapshot_at = border
            # Whoever finds it now copies it in a later step.
            if border in (sequence.branches_at, self._last_border(sequence.prompt_length - bool(sequence.sampling))):
                self._publish(sequence)
        return count

    def received(self, sequence: Sequence) -> None:
        if self._snapshots:
            sequence.snapshot_at = self._last_border(sequence.reusable)
            self._publish(sequence)

    def release(self, sequence: Sequence) -> None:
        if 0 < sequence.snapshot_at <= sequence.computed:
            self._publish(sequence)
        self.pool.release(sequence.slots)
        sequence.slots = []

    def _publish(self, sequence: Sequence) -> None:
        self.pool.publish(sequence.slots[_SNAPSHOT], self._key(sequence, sequence.snapshot_at))

    def _key(self, sequence: Sequence, border: int) -> bytes:
        return sequence.keys(border // self._page, self._page)[-1]

    def _last_border(self, tokens: int) -> int:
        return tokens // self._page * self._page
