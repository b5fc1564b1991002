"""The encoder cache: which images' embeddings are in the pool."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from ekiden.cache.blocks import SPARE_BLOCK, BlockCounts


class EmbeddingCache:
    """The blocks of embeddings, by their image's digest. An image is there whole, or not at all."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = list(range(total, SPARE_BLOCK, -1))
        self._entries: OrderedDict[bytes, list[int]] = OrderedDict()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    def __iter__(self) -> Iterator[bytes]:
        """Yield the digests, least recently used first."""
        return iter(self._entries)

    def counts(self, unpinned: Iterable[bytes]) -> BlockCounts:
        cached = sum(len(self._entries[digest]) for digest in unpinned)
        return BlockCounts(self._total, len(self._free), cached, self._total - len(self._free) - cached)

    def use(self, digest: bytes) -> list[int]:
        self._entries.move_to_end(digest)
        return self._entries[digest]

    def make_room(self, blocks: int, victims: Iterable[bytes]) -> list[bytes] | None:
        """Evict the first victims until this many blocks are free, and return them. None if they are too few."""
        evicted, available, victims = [], len(self._free), iter(victims)
        while available < blocks:
            if (digest := next(victims, None)) is None:
                return None
            evicted.append(digest)
            available += len(self._entries[digest])
        for digest in evicted:
            self.free(self._entries.pop(digest))
        return evicted

    def allocate(self, blocks: int) -> list[int]:
        """Take free blocks, whose content is stale."""
        return sorted(self._free.pop() for _ in range(blocks))

    def free(self, blocks: list[int]) -> None:
        self._free += blocks

    def publish(self, digest: bytes, blocks: list[int]) -> None:
        self._entries[digest] = blocks
