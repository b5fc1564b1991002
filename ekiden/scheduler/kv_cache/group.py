"""What the managers of all kinds of cache have in common."""

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import NamedTuple

from ekiden.cache.blocks import BlockPool
from ekiden.cache.tiers import Tiers
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import BlockChanges


class Admission(NamedTuple):
    """Where a waiting sequence's cache would come from. It is valid until the pools next change."""

    sequence: Sequence
    keys: list[bytes]  # Of the blocks that it may take from the prefix cache.
    cached: int  # Tokens that every group has.
    known: int  # Tokens that the first group has. It is here that the sequence leaves the prompts seen before.
    sibling: Sequence | None  # The choice that has these tokens, if it is forked from one.
    receives: bool  # Whether more comes by a KV hand-off or a pull.
    stands_in_for: Sequence | None = None  # If the sequence is a pull.
    shard: int = 0

    @property
    def new_tokens(self) -> int:
        return len(self.sequence.tokens) - self.cached


class GroupManager(ABC):
    """Keeps one cache group's pool, and each admitted sequence's block table in it.

    Methods that take `changes` note there what the runner must do in the step that is being planned.
    """

    rewinds = True  # Whether it can take in drafts, as it can forget the rejected ones.

    def __init__(self, group: GroupLimits, limits: SchedulerLimits, shard: int = 0) -> None:
        self.kind, self.pool = group.kind, BlockPool(group.blocks, shard)
        self.tiers = Tiers(self.pool, group.host_blocks)
        self.tables: dict[Sequence, list[int]] = {}
        self._page_tokens, self._prefix_cache = limits.page_tokens, limits.prefix_cache

    @abstractmethod
    def match(self, keys: list[bytes], cached: Container[bytes]) -> int:
        """The most leading blocks after which a sequence could resume from the `cached` ones."""

    @abstractmethod
    def can_fork(self, sibling: Sequence, tokens: int) -> bool:
        """Whether a running sequence still has what it takes to resume after this many of its tokens."""

    @abstractmethod
    def fits(self, admission: Admission, spares: int) -> bool:
        """Whether there is room for the sequence's prompt, and for `spares` other sequences to grow by a block."""

    @abstractmethod
    def make_room(self, admission: Admission) -> bool:
        """Whether the blocks that it would evict have reached the host cache. If not, they will."""

    @abstractmethod
    def allocate(self, admission: Admission, changes: BlockChanges) -> None:
        """Give an admitted sequence its block table."""

    @abstractmethod
    def can_grow(self, sequences: list[Sequence]) -> bool:
        """Whether all these sequences could become a block longer."""

    @abstractmethod
    def grow(self, sequence: Sequence, changes: BlockChanges) -> None: ...

    def limit(self, sequence: Sequence, count: int) -> int:
        """How many of the sequence's next `count` tokens one step may compute."""
        return count

    @abstractmethod
    def advance(self, sequence: Sequence, count: int, changes: BlockChanges) -> None:
        """Prepare for the sequence's next `count` tokens."""

    @abstractmethod
    def blocks_filled(self, sequence: Sequence, indexes: range) -> None:
        """Note that the tokens of these blocks have been computed or received."""

    @abstractmethod
    def missing(self, sequence: Sequence) -> range:
        """The indexes in a receiving sequence's table that its transfer must fill."""

    @abstractmethod
    def missing_keys(self, pull: Sequence) -> list[bytes]:
        """The keys of a pull's `missing` blocks."""

    @abstractmethod
    def num_final(self, sequence: Sequence) -> int:
        """Up to which index a lender may offer the table of a sequence that does not sample."""

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self.tables.pop(sequence))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _extend(self, sequence: Sequence, blocks: list[int], changes: BlockChanges) -> None:
        if blocks:
            changes.table_writes.append((sequence.row, len(self.tables[sequence]), blocks))
            self.tables[sequence] += blocks

    def _new_blocks(self, count: int, changes: BlockChanges, copy_from: int | None = None) -> list[int]:
        """Allocate blocks, which the step zeroes. With `copy_from`, the first becomes a copy of that block."""
        blocks = self.pool.allocate(count)
        if copy_from is not None:
            changes.copies.append((copy_from, blocks[0]))
        changes.zero.extend(blocks[copy_from is not None :])
        return blocks
