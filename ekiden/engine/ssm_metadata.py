"""SSM metadata: the slots of each sequence's Mamba state, and which of a step's tokens advance it."""

import numpy as np
import torch

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.attention.metadata import Chunks
from ekiden.kernels.launch import stage
from ekiden.kernels.ssm.mamba2 import RUN_FIELDS
from ekiden.scheduler.step import TableWrite


class SsmMetadata:
    def __init__(self, shapes: StepShapes, page_tokens: int, device: torch.device) -> None:
        self._page_tokens, self._padding_row = page_tokens, shapes.max_requests
        self._slots = np.full((shapes.max_requests + 1, 2), SPARE_BLOCK, np.int32)  # Live, snapshot.
        self._out = torch.empty(shapes.padded(shapes.max_step_tokens), RUN_FIELDS, dtype=torch.int32, device=device)

    def update(self, writes: list[TableWrite]) -> None:
        for row, first, slots in writes:
            self._slots[row, first : first + len(slots)] = slots

    def describe(self, chunks: Chunks, size: int) -> torch.Tensor:
        """The metadata of chunks whose tokens lie in this order, padded to `size` and always at the same address."""
        live, snapshot = self._slots[chunks.rows].T
        last_boundary = (chunks.starts + chunks.counts) // self._page_tokens * self._page_tokens
        snapshot_after = np.maximum(last_boundary - chunks.starts, 0) * (snapshot != SPARE_BLOCK)
        counts = chunks.counts * (chunks.rows != self._padding_row)
        fields = np.cumsum(chunks.counts) - chunks.counts, counts, live, snapshot
        metadata = np.zeros((size, RUN_FIELDS), np.int32)
        metadata[: len(counts)] = np.stack([*fields, snapshot_after], axis=1)
        return self._out[: len(metadata)].copy_(stage(metadata, self._out.device))
