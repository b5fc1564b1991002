"""A cache group's two tiers: its pool on the device, and the host cache that takes over the blocks evicted from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from ekiden.cache.blocks import BlockPool

# This share of the device's pool is kept free, so that an allocation seldom has to wait for a copy.
_HEADROOM = 1 / 16
_OFFLOAD_BLOCKS = 32


class Place(NamedTuple):
    """Where a cached block is. Its reader holds no reference, and must check afterwards that it was not evicted."""

    on_host: bool
    block: int
    evictions: int  # Of that block, when it was found.


class Offload(NamedTuple):
    key: bytes
    source: Place
    target: int  # A block of the host cache.


class Tiers:
    """Blocks move to the host shortly before they would be evicted, so the two tiers hold different ones."""

    def __init__(self, device: BlockPool, host_blocks: int) -> None:
        self.device, self.host = device, BlockPool(host_blocks, device.shard)
        self._headroom = max(1, int(device.total * _HEADROOM)) if host_blocks else 0
        self._wanted = 0  # Free blocks that a sequence waits for.

    def __contains__(self, key: Any) -> bool:
        """Whether a block with this key can be copied now, from either tier."""
        return self.device.is_written(key) or key in self.host

    @contextmanager
    def journal(self) -> Iterator[Callable[[], dict[bytes, bool]]]:
        """Give a function for the keys that have moved since its last call, each with whether a tier now has it."""
        with self.device.journal() as on_device, self.host.journal() as on_host:

            def take() -> dict[bytes, bool]:
                changes = {key: key in self.device or key in self.host for key in (*on_device, *on_host)}
                on_device.clear()
                on_host.clear()
                return changes

            yield take

    def find(self, key: bytes) -> Place:
        """Locate a block that is there, and make it the last to be evicted."""
        pool = self.device if self.device.is_written(key) else self.host
        pool.touch(blocks := pool.match([key]))
        return Place(pool is self.host, blocks[0], pool.evictions[blocks[0]])

    def is_unchanged(self, place: Place) -> bool:
        return (self.host if place.on_host else self.device).evictions[place.block] == place.evictions

    def make_room(self, count: int, keep: Sequence[int]) -> bool:
        """Whether `count` blocks can be allocated without losing a cached one. If not, offloads will see to that."""
        count = min(count, self.device.available_beside(keep))
        if count <= self.device.free:
            self._wanted = 0
            return True
        self.device.touch(keep)
        self._wanted = max(self._wanted, count)
        return False

    def begin_offload(self) -> list[Offload] | None:
        """Free the next blocks that should leave the device, if any, and list those that must be copied first."""
        device, offloads = self.device, list[Offload]()
        excess = max(0, max(self._wanted, self._headroom) - device.free)
        if not (oldest := list(islice(device.evictable(), min(excess, _OFFLOAD_BLOCKS, self.host.available)))):
            self._wanted = 0
            return None
        for block, key, is_worth_keeping in oldest:
            if is_worth_keeping and key not in self.host:
                offloads.append(Offload(key, Place(False, block, device.evictions[block]), *self.host.allocate(1)))
            else:
                self.host.touch(self.host.match([key]))
                device.discard(block)
        return offloads

    def end_offload(self, offloads: Sequence[Offload]) -> None:
        """Publish the copies, and free their sources. One that was used meanwhile stays, as it may be on loan."""
        oldest = {block for block, _, _ in islice(self.device.evictable(), len(offloads))}
        for key, source, target in offloads:
            if self.is_unchanged(source):
                self.host.publish(target, key)
                if source.block in oldest:
                    self.device.discard(source.block)
            self.host.release([target])
