"""How one worker's memory is divided between weights, activations and the pools of the cache groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import mul

from ekiden.cache.layout import CacheKind, CacheLayout

# Memory is divided between cache groups as requests of this length would use it.
TYPICAL_TOKENS = 4096


def slots_per_request(prefix_cache: bool) -> int:
    """SSM slots that a request needs: its live state, and a snapshot, without which no prefix could be reused."""
    return 2 if prefix_cache else 1


def admission_cap(slots: int, prefix_cache: bool, data_ranks: int = 1) -> int:
    """Requests that this many slots hold. `data_ranks` divide the pool, and each admits equally many."""
    return slots // slots_per_request(prefix_cache) // data_ranks * data_ranks


def side_blocks_for(layout: CacheLayout, tokens: int, prefix_cache: bool) -> tuple[int, ...]:
    """The blocks that a request takes in each group but the first.

    These groups forget earlier tokens, so the prefix cache needs a second copy, from where the prompt ended.
    """
    copies = slots_per_request(prefix_cache)
    return tuple(
        copies
        if group.kind is CacheKind.STATE
        else min(copies * layout.blocks_held(group, tokens), layout.blocks_for(tokens))
        for group in layout.groups[1:]
    )


@dataclass(frozen=True)
class Budget:
    """A worker's memory. The first cache group gets whatever the rest leaves."""

    layout: CacheLayout
    memory_bytes: int
    weights_bytes: int
    reserve_bytes: int
    embedding_pool_bytes: int = 0
    side_blocks: Sequence[int] = ()  # For each further group.
    host_blocks: Sequence[int] = ()  # For each group, if there is a host cache.

    @property
    def cache_bytes(self) -> int:
        return self.memory_bytes - self.weights_bytes - self.reserve_bytes - self.embedding_pool_bytes

    @property
    def side_bytes(self) -> int:
        """The bytes of the further groups' pools, with their spare blocks."""
        return self._side_bytes([blocks + 1 for blocks in self.side_blocks])

    @property
    def blocks(self) -> int:
        """The first group's blocks for sequences. Each pool has one more, the spare, which padded rows write to."""
        return max(0, (self.cache_bytes - self.side_bytes) // self.layout.block_bytes - 1)

    @property
    def group_blocks(self) -> tuple[int, ...]:
        return self.blocks, *self.side_blocks

    @property
    def slots(self) -> int:
        """The SSM slots, if the model has recurrent state."""
        return self.side_blocks[-1] if self.layout.groups[-1].kind is CacheKind.STATE else 0

    @property
    def kv_tokens(self) -> int:
        return self.blocks * self.layout.page_tokens

    @property
    def pool_bytes(self) -> int:
        return (self.blocks + 1) * self.layout.block_bytes + self.side_bytes + self.embedding_pool_bytes

    @property
    def host_cache_bytes(self) -> int:
        groups = zip(self.layout.groups, self.host_blocks, strict=False)
        return sum((blocks + 1) * group.block_bytes for group, blocks in groups)

    def with_host_cache(self, size: int) -> "Budget":
        """Add a host cache of at most this size, which the groups share as they do the device's memory."""
        block_bytes = [group.block_bytes for group in self.layout.groups]
        scale = (size - sum(block_bytes)) / sum(map(mul, self.group_blocks, block_bytes))
        return replace(self, host_blocks=[max(0, int(blocks * scale)) for blocks in self.group_blocks])

    def holds(self, tokens: int) -> bool:
        """Whether a sequence of this length fits. Once a whole window does, any length does."""
        return self.memory_for(tokens) <= self.memory_bytes

    def memory_for(self, tokens: int) -> int:
        """The least `memory_bytes` that would hold a sequence of this length."""
        blocks = self.layout.blocks_held(self.layout.groups[0], tokens) + 1
        return self.memory_bytes - self.cache_bytes + self.side_bytes + blocks * self.layout.block_bytes

    def balanced(
        self, max_length: int, prefix_cache: bool, max_requests: int | None = None, shards: int = 1
    ) -> "Budget":
        """Grow the further groups, until each holds as many typical requests as all `shards` of the first.

        They stop short of that if the first would no longer hold `max_length` tokens.
        """
        layout, tokens = self.layout, min(max_length, TYPICAL_TOKENS)
        each = side_blocks_for(layout, tokens, prefix_cache)
        first_bytes = layout.blocks_held(layout.groups[0], tokens) * layout.block_bytes // shards
        spare_bytes = sum(group.block_bytes for group in layout.groups)
        balanced = (self.cache_bytes - spare_bytes) // (first_bytes + self._side_bytes(each))
        affordable = 1 + (self.memory_bytes - self.memory_for(max_length)) // self._side_bytes(each)
        further = max(0, min(balanced, affordable, max_requests or balanced) - 1)
        return replace(
            self, side_blocks=[least + further * more for least, more in zip(self.side_blocks, each, strict=True)]
        )

    def _side_bytes(self, blocks: Sequence[int]) -> int:
        return sum(map(mul, blocks, (group.block_bytes for group in self.layout.groups[1:])))
