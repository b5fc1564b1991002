"""The device memory of the KV cache, of SSM state and of images' embeddings."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ekiden.cache.layout import CacheLayout, CacheSpec, Segment
from ekiden.core.errors import StartupError
from ekiden.kernels.zero_blocks import BlockZeroer


class CacheStorage:
    """One allocation, with a pool for each cache group. A pool has a row for each block, the spare first.

    The host cache is a second one of the same form. Its blocks need no zeroing, as each is written whole before use.
    """

    def __init__(
        self, layout: CacheLayout, blocks: Sequence[int], device: torch.device, host_blocks: Sequence[int] = ()
    ) -> None:
        self.layout = layout
        self.memory, self.pools = _allocate(layout, blocks, device)
        self.host_memory, self.host_pools = _allocate(layout, host_blocks, torch.device("cpu"))
        if host_blocks and self.memory.is_cuda:
            _pin(self.host_memory)
        self._zeroers = [
            BlockZeroer([self._spec_bytes(spec).view(torch.int32) for spec in group.specs]) for group in layout.groups
        ]
        for zeroer in self._zeroers:
            zeroer.warm_up()

    def pages(self, spec: CacheSpec, layer: int, segment: Segment, dtype: torch.dtype) -> torch.Tensor:
        """A [blocks, heads, values of a page] view of one layer's segment."""
        by_head = self._spec_bytes(spec).unflatten(1, (spec.heads, -1))
        return by_head.narrow(2, *self.layout.page_extent(spec, layer, segment)).view(dtype)

    def zero(self, blocks: Sequence[int], group: int = 0) -> None:
        self._zeroers[group].zero(blocks)

    def copy(self, pairs: Sequence[tuple[int, int]], group: int = 0) -> None:
        for source, target in pairs:
            self.pools[group][target] = self.pools[group][source]

    def _spec_bytes(self, spec: CacheSpec) -> torch.Tensor:
        return self.pools[self.layout.group_index(spec)].narrow(1, *self.layout.spec_extent(spec))


class EmbeddingStorage(CacheStorage):
    """A pool of images' embeddings, in which a token is one row."""

    def __init__(self, layout: CacheLayout, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layout, [pages - 1], device)
        self.rows = self.memory.view(dtype).view(pages * layout.page_tokens, -1)


def _allocate(
    layout: CacheLayout, blocks: Sequence[int], device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    sizes = [(count + 1) * group.block_bytes for group, count in zip(layout.groups, blocks, strict=False)]
    memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    parts = zip(memory.split_with_sizes(sizes), layout.groups, strict=False)
    return memory, [part.view(-1, group.block_bytes) for part, group in parts]


def _pin(memory: torch.Tensor) -> None:
    """Page-lock host memory in place. PyTorch's own pinned allocations are rounded up to a power of two."""
    runtime: Any = torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise StartupError(f"CUDA cannot pin the host cache (error {status}). Lower --host-cache")
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
