"""How one worker's memory is divided between weights, activations, the KV cache and SSM state."""

from dataclasses import dataclass, replace

from ekiden.cache.layout import CacheLayout

# Memory is divided between blocks and slots as requests of this length would use it.
TYPICAL_TOKENS = 4096


def slots_per_request(prefix_cache: bool) -> int:
    """SSM slots that a request needs: its live state, and a snapshot, without which no prefix could be reused."""
    return 2 if prefix_cache else 1


def admission_cap(slots: int, prefix_cache: bool, data_ranks: int = 1) -> int:
    """Requests that this many slots hold. `data_ranks` divide the pool, and each admits equally many."""
    return slots // slots_per_request(prefix_cache) // data_ranks * data_ranks


@dataclass(frozen=True)
class Budget:
    layout: CacheLayout
    memory_bytes: int
    weights_bytes: int
    reserve_bytes: int
    embedding_pool_bytes: int = 0
    slots: int = 0

    @property
    def cache_bytes(self) -> int:
        return self.memory_bytes - self.weights_bytes - self.reserve_bytes - self.embedding_pool_bytes

    @property
    def state_bytes(self) -> int:
        """The bytes of the SSM slots, with the spare."""
        return (self.slots + 1) * self.layout.slot_bytes

    @property
    def blocks(self) -> int:
        """Blocks for sequences. The pool has one more, the spare, which padded rows write to."""
        return max(0, (self.cache_bytes - self.state_bytes) // self.layout.block_bytes - 1)

    @property
    def kv_tokens(self) -> int:
        return self.blocks * self.layout.page_tokens

    @property
    def pool_bytes(self) -> int:
        return (self.blocks + 1) * self.layout.block_bytes + self.state_bytes + self.embedding_pool_bytes

    def memory_for(self, tokens: int) -> int:
        """The least `memory_bytes` that would hold this many tokens."""
        blocks = (self.layout.blocks_for(tokens) + 1) * self.layout.block_bytes
        return self.memory_bytes - self.cache_bytes + self.state_bytes + blocks

    def with_slots(self, per_request: int, max_length: int, max_slots: int | None = None) -> "Budget":
        """Add SSM slots: for at least one request, and no more than leave `max_length` tokens of KV cache."""
        layout, minimal = self.layout, replace(self, slots=per_request)
        typical_kv_bytes = layout.blocks_for(min(max_length, TYPICAL_TOKENS)) * layout.block_bytes
        balanced = self.cache_bytes // (per_request * layout.slot_bytes + typical_kv_bytes) * per_request
        affordable = per_request + (self.memory_bytes - minimal.memory_for(max_length)) // layout.slot_bytes
        return replace(self, slots=max(per_request, min(balanced, affordable, max_slots or balanced)))
