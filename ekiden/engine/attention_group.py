"""The runner's side of one cache group of attention layers: its block table, and each step's attention metadata."""

import numpy as np
import torch

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.layout import round_up
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.attention.kv_cache import KVPages, LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import GpuAttentionMetadata, Ints, expand_counts, list_parts
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata
from ekiden.kernels.launch import stage
from ekiden.models.layers import GroupBatch
from ekiden.models.model import Model
from ekiden.scheduler.step import TableWrite


def write_runs(table: torch.Tensor, writes: list[TableWrite]) -> None:
    """Write runs of values into the rows of a table on the device, all in one copy."""
    if writes:
        rows, firsts, runs = zip(*writes, strict=True)
        run, offset = expand_counts(np.array([len(values) for values in runs]))
        entries = np.array([np.take(rows, run), np.take(firsts, run) + offset, np.concatenate(runs)], np.int32)
        row_indexes, column_indexes, values = stage(entries, table.device)
        table[row_indexes, column_indexes] = values


class AttentionGroup:
    def __init__(self, model: Model, shapes: StepShapes, window: int, pages: KVPages | LatentPages) -> None:
        self.window, self._pages, device = window, pages, pages[0].device
        self._gqa_group, self._page_tokens = model.heads.group, model.layout.page_tokens
        self._max_keys = model.most_keys or shapes.max_length
        size = shapes.max_requests + 1, model.layout.blocks_for(shapes.max_length)
        self._block_table = torch.full(size, SPARE_BLOCK, dtype=torch.int32, device=device)
        words = round_up(shapes.padded(shapes.max_step_tokens), 4) + 4 * (shapes.attention_parts + 1)
        self._buffer = torch.empty(words, dtype=torch.int32, device=device)

    def update(self, writes: list[TableWrite]) -> None:
        write_runs(self._block_table, writes)

    def places(self, rows: torch.Tensor, positions: torch.Tensor) -> TokenPlaces:
        return TokenPlaces(self._block_table, rows, positions, self._page_tokens, self.window)

    def on_cpu(self, rows: torch.Tensor, positions: torch.Tensor) -> GroupBatch:
        places, pages = self.places(rows, positions), self._pages
        metadata = CpuAttentionMetadata(places, pages, self._gqa_group) if isinstance(pages, KVPages) else None
        return GroupBatch(places, metadata)

    def gpu_metadata(
        self, rows: Ints, positions: Ints, padded: int, tiles: torch.Tensor, partials: torch.Tensor
    ) -> GpuAttentionMetadata:
        """List the parts of the tokens that run split-KV, at addresses that depend only on their `padded` count."""
        stride = round_up(padded, 4)  # Kernels are compiled for addresses aligned to 16 bytes.
        if padded:
            parts, first_parts = list_parts(rows, np.minimum(positions, self._max_keys - 1), self.window)
            padding = np.full(stride - len(rows), -1, np.int32)
            words = stage(np.concatenate([first_parts, padding, parts.ravel()]), self._buffer.device)
            self._buffer[: len(words)] = words
        return GpuAttentionMetadata(self._buffer[stride:], self._buffer[:padded], tiles, partials)
