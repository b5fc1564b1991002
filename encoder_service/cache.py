"""The encoder cache: which images' embeddings are in the pool, and which of them must stay."""

from collections import OrderedDict
from collections.abc import Set
from dataclasses import dataclass

from ekiden.cache.blocks import SPARE_BLOCK, BlockCounts
from ekiden.protos.internal_pb2 import Encoded

# A new embedding is kept this long for prefill to come. Else a burst would evict each image before its one use.
GRACE_SECONDS = 10.0


@dataclass(eq=False)
class Entry:
    encoded: Encoded
    blocks: list[int]
    holders: int = 1  # The first is whoever writes it.
    awaited_until: float = 0.0  # It is 0 again once prefill has had it.
    siblings: Set[bytes] = frozenset()  # The images of the prompt that it is awaited for.


class EmbeddingCache:
    """An LRU cache of embeddings, by their image's digest. An image is there whole, or not at all."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = list(range(total, SPARE_BLOCK, -1))
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # By digest, least recently used first.

    def counts(self) -> BlockCounts:
        cached = sum(len(entry.blocks) for entry in self._entries.values() if not entry.holders)
        return BlockCounts(self._total, len(self._free), cached, self._total - len(self._free) - cached)

    def find(self, digest: bytes) -> Entry | None:
        if digest in self._entries:
            self._entries.move_to_end(digest)
        return self._entries.get(digest)

    def allocate(self, encoded: Encoded, blocks: int, now: float, spared: Set[bytes] = frozenset()) -> Entry | None:
        """Allocate blocks for an image, evicting others. Returns None if there is no room yet.

        Their content is stale, and nobody finds them before `publish`. The `spared` images stay, unless this one could
        never fit beside them.
        """
        if blocks + sum(len(self._entries[digest].blocks) for digest in spared & self._entries.keys()) > self._total:
            spared = frozenset()
        victims, available = [], len(self._free)
        for entry in self._entries.values():
            if available >= blocks:
                break
            if not entry.holders and entry.awaited_until <= now and entry.encoded.digest not in spared:
                victims.append(entry)
                available += len(entry.blocks)
        if available < blocks:
            return None
        for entry in victims:
            self._free += self._entries.pop(entry.encoded.digest).blocks
        return Entry(encoded, sorted(self._free.pop() for _ in range(blocks)))

    def publish(self, entry: Entry, now: float, siblings: Set[bytes] = frozenset()) -> None:
        entry.holders, self._entries[entry.encoded.digest] = 0, entry
        self.expect(entry, now, siblings)

    def expect(self, entry: Entry, now: float, siblings: Set[bytes]) -> None:
        """Protect the entry from eviction for a grace period, in which prefill should fetch it."""
        entry.awaited_until, entry.siblings = now + GRACE_SECONDS, siblings
        self.note_progress(entry, now)

    def note_progress(self, entry: Entry, now: float) -> None:
        """Restart the grace period of the prompt's other images.

        Prefill comes once a prompt has all its images, and fetches them one by one.
        """
        for sibling in filter(None, map(self._entries.get, entry.siblings)):
            if sibling.awaited_until:
                sibling.awaited_until = now + GRACE_SECONDS
