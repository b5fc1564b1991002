"""Where one worker's memory goes."""

from dataclasses import dataclass

from ekiden.cache.layout import CacheLayout


@dataclass(frozen=True)
class Budget:
    layout: CacheLayout
    memory_bytes: int
    weights_bytes: int
    reserve_bytes: int
    embedding_pool_bytes: int = 0

    @property
    def cache_bytes(self) -> int:
        return self.memory_bytes - self.weights_bytes - self.reserve_bytes - self.embedding_pool_bytes

    @property
    def blocks(self) -> int:
        """Blocks for sequences. The pool has one more, the spare, which padded rows write to."""
        return max(0, self.cache_bytes // self.layout.block_bytes - 1)

    @property
    def kv_tokens(self) -> int:
        return self.blocks * self.layout.page_tokens

    @property
    def pool_bytes(self) -> int:
        return (self.blocks + 1) * self.layout.block_bytes + self.embedding_pool_bytes

    def memory_for(self, tokens: int) -> int:
        """The least `memory_bytes` that would hold this many tokens."""
        return self.memory_bytes - self.cache_bytes + (self.layout.blocks_for(tokens) + 1) * self.layout.block_bytes
