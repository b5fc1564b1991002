"""The device memory of the KV cache, of SSM state and of images' embeddings."""

from collections.abc import Sequence

import torch

from ekiden.cache.layout import CacheGroup, CacheLayout, Extent, Segment
from ekiden.kernels.zero_blocks import BlockZeroer


class CacheStorage:
    """One allocation: a row for each slot, then one for each block, with a spare of both in the middle.

    Slots have negative ids, so an id alone says how far from block 0 its row lies, also in a peer's pool.
    """

    def __init__(self, layout: CacheLayout, blocks: int, device: torch.device, slots: int = 0) -> None:
        self.layout, slots_bytes = layout, (slots + 1) * layout.slot_bytes
        self.memory = torch.zeros(slots_bytes + (blocks + 1) * layout.block_bytes, dtype=torch.uint8, device=device)
        self.slots = self.memory[:slots_bytes].view(slots + 1, layout.slot_bytes)
        self.bytes = self.memory[slots_bytes:].view(blocks + 1, layout.block_bytes)
        segments: dict[bool, list[torch.Tensor]] = {}
        for group in layout.groups:
            view = self._view(group, layout.group_extent(group), torch.int32)
            segments.setdefault(group.per_sequence, []).append(view)
        self._zeroers = {per_sequence: BlockZeroer(views) for per_sequence, views in segments.items()}
        for zeroer in self._zeroers.values():
            zeroer.warm_up()

    def pages(self, group: CacheGroup, layer: int, segment: Segment, dtype: torch.dtype) -> torch.Tensor:
        """A [blocks or slots, values of a page] view of one layer's segment."""
        return self._view(group, self.layout.page_extent(group, layer, segment), dtype)

    def zero(self, ids: Sequence[int]) -> None:
        for per_sequence, zeroer in self._zeroers.items():
            rows = len(self._rows(per_sequence))
            zeroer.zero([id_ % rows for id_ in ids if (id_ < 0) == per_sequence])

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            rows = self._rows(source < 0)
            rows[target] = rows[source]

    def _rows(self, per_sequence: bool) -> torch.Tensor:
        return self.slots if per_sequence else self.bytes

    def _view(self, group: CacheGroup, extent: Extent, dtype: torch.dtype) -> torch.Tensor:
        return self._rows(group.per_sequence)[:, extent.offset : extent.offset + extent.size].view(dtype)


class EmbeddingStorage(CacheStorage):
    """A pool of images' embeddings, in which a token is one row."""

    def __init__(self, layout: CacheLayout, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layout, pages - 1, device)
        self.rows = self.bytes.view(dtype).view(pages * layout.page_tokens, -1)
