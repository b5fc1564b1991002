"""The pool's bytes."""

from collections.abc import Sequence

import torch

from ekiden.cache.layout import CacheGroup, CacheLayout, Extent, Segment
from ekiden.kernels.zero import BlockZeroer


class CacheStorage:
    """One allocation, a row for each block, the spare included."""

    def __init__(self, layout: CacheLayout, blocks: int, device: torch.device) -> None:
        self.layout = layout
        self.bytes = torch.zeros(blocks + 1, layout.block_bytes, dtype=torch.uint8, device=device)
        self._zeroer = BlockZeroer([self._view(layout.group_extent(group), torch.int32) for group in layout.groups])
        self._zeroer.warm_up()

    def pages(self, group: CacheGroup, layer: int, segment: Segment, dtype: torch.dtype) -> torch.Tensor:
        """[blocks, values of a page]"""
        return self._view(self.layout.page_extent(group, layer, segment), dtype)

    def zero(self, blocks: Sequence[int]) -> None:
        self._zeroer.zero(blocks)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            self.bytes[target] = self.bytes[source]

    def _view(self, extent: Extent, dtype: torch.dtype) -> torch.Tensor:
        return self.bytes[:, extent.offset : extent.offset + extent.size].view(dtype)


class EmbeddingStorage(CacheStorage):
    """A pool of images' embeddings, in which a token is one row."""

    def __init__(self, layout: CacheLayout, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layout, pages - 1, device)
        self.rows = self.bytes.view(dtype).view(pages * layout.page_tokens, -1)
