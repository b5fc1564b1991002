"""The KV cache's block pool: reference counts, and the prefix cache, which finds blocks by a hash of their content."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

# Every pool has this block. Padding reads and writes it, and no sequence gets it.
SPARE_BLOCK = 0
# Under data-parallel attention each TP rank has a pool of its own, a *shard*. A block's id is shard * this + its index.
SHARD_BLOCKS = 2**24


class BlockCounts(NamedTuple):
    total: int
    free: int
    cached: int
    held: int


def index_in(shard: int, block: int) -> int:
    """A block's index in this shard's pool, or the spare's if it is another shard's."""
    return block % SHARD_BLOCKS if block // SHARD_BLOCKS == shard else SPARE_BLOCK


def pairs_in(shard: int, pairs: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    """Of these sources and targets of copies, the indexes of those that lie in this shard."""
    return [(index_in(shard, source), index) for source, target in pairs if (index := index_in(shard, target))]


def salt_key(salt: str) -> bytes:
    """The parent key of a sequence's first block."""
    return hashlib.sha256(b"salt:" + salt.encode()).digest()


def block_key(previous: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Hash everything that determines a block's KV cache. The hash is cryptographic, as users choose the input."""
    return hashlib.sha256(previous + array("I", tokens).tobytes() + images).digest()


def short_key(key: bytes) -> int:
    """The 64 bits of a key that routers' prefix indexes keep. A collision costs no more than a poor placement."""
    return int.from_bytes(key[:8], "little")


class BlockPool:
    """Allocates KV cache blocks or SSM slots, and evicts the least recently used cached ones.

    A block is held while sequences refer to it, or else cached if it has a key, or else free.
    """

    def __init__(self, total: int, shard: int = 0) -> None:
        self.total, self.shard, spare = total, shard, shard * SHARD_BLOCKS + SPARE_BLOCK
        self.evictions = Counter[int]()  # How often each block has lost its key.
        self.unwritten = Counter[int]()  # Published blocks that steps in flight have yet to write.
        self._free = list(range(spare + total, spare, -1))
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, bool] = OrderedDict()  # Least recent first, and whether worth keeping.
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self._journals: dict[object, dict[bytes, bool]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._block_by_key

    def is_written(self, key: bytes) -> bool:
        """Whether a block has this key, and may be read from outside the order of the steps."""
        return key in self._block_by_key and self._block_by_key[key] not in self.unwritten

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> BlockCounts:
        return BlockCounts(self.total, len(self._free), len(self._cached), len(self._ref_counts))

    @contextmanager
    def journal(self) -> Iterator[dict[bytes, bool]]:
        """Track the keys that were added (True) or evicted since the reader last cleared the dict.

        It starts with all present keys as added.
        """
        self._journals[reader := object()] = dict.fromkeys(self._block_by_key, True)
        try:
            yield self._journals[reader]
        finally:
            del self._journals[reader]

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. They are not held yet."""
        blocks = []
        for key in keys:
            if key not in self._block_by_key:
                break
            blocks.append(self._block_by_key[key])
        return blocks

    def available_beside(self, blocks: Iterable[int]) -> int:
        """How many blocks could be allocated once these are held."""
        return self.available - sum(block in self._cached for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a reference to each block, which protects it from eviction."""
        for block in blocks:
            self._cached.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        """Allocate and hold blocks. Their content is stale, so the caller must zero them.

        They are sorted, so that a transfer can move neighbours as one range.
        """
        if count > self.available:
            raise ValueError(f"{count} blocks were asked for, and {self.available} are available")
        blocks = sorted(self._free.pop() if self._free else self._evict(next(iter(self._cached))) for _ in range(count))
        self.hold(blocks)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Add a held block that is full and final to the prefix cache."""
        if key not in self._block_by_key and block not in self._key_by_block:
            self._block_by_key[key], self._key_by_block[block] = block, key
            self._record(key, True)

    def is_published(self, block: int) -> bool:
        return block in self._key_by_block

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Drop a reference to each of a sequence's blocks. With `evict_first`, they count as the least recent."""
        # A sequence's last block is evicted first: it is useless without the ones before it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._key_by_block:
                    self._cached[block] = not evict_first
                    self._cached.move_to_end(block, last=not evict_first)
                else:
                    self._free.append(block)

    def touch(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Make those of these blocks that are not held the most recently used, or with `evict_first` the least."""
        self.hold(blocks)
        self.release(blocks, evict_first)

    def evictable(self) -> Iterator[tuple[int, bytes, bool]]:
        """The cached blocks that are written, in the order of eviction: each with its key, and if worth keeping."""
        written = (entry for entry in self._cached.items() if entry[0] not in self.unwritten)
        return ((block, self._key_by_block[block], is_worth_keeping) for block, is_worth_keeping in written)

    def discard(self, block: int) -> None:
        """Evict a block now, unless it is held."""
        if block in self._cached:
            self._free.append(self._evict(block))

    def _evict(self, block: int) -> int:
        del self._cached[block]
        self.evictions[block] += 1
        del self._block_by_key[key := self._key_by_block.pop(block)]
        self._record(key, False)
        return block

    def _record(self, key: bytes, present: bool) -> None:
        """Note a change in every journal. Opposite changes cancel, so an unread one stays within twice the pool."""
        for journal in self._journals.values():
            if journal.pop(key, None) is None:
                journal[key] = present
