"""Zero KV cache blocks before reuse: stale bytes would leak a prompt, and a stale NaN survives an attention mask."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import stage

_WORDS_PER_PROGRAM = 4096


class BlockZeroer:
    """Clears the same blocks in every segment, in one launch. A segment is an int32 view, [blocks, page length]."""

    def __init__(self, segments: Sequence[torch.Tensor]) -> None:
        self._segments = list(segments)
        self._device = segments[0].device
        table = np.array([(page.data_ptr(), page.stride(0), page.shape[1]) for page in segments], np.int64)
        self._table = torch.from_numpy(table).to(self._device)
        self._pieces = triton.cdiv(int(table[:, 2].max()), _WORDS_PER_PROGRAM)
        self._words_per_store = 1 if (table % (16, 4, 4)).any() else 4

    def warm_up(self) -> None:
        """Compile the kernel, which serves every count of blocks, without touching the pool."""
        if self._device.type == "cuda":
            self._launch(torch.empty(0, dtype=torch.int32, device=self._device))

    def zero(self, blocks: Sequence[int]) -> None:
        if blocks:
            (self.zero_triton if self._device.type == "cuda" else self.zero_torch)(blocks)

    def zero_torch(self, blocks: Sequence[int]) -> None:
        for segment in self._segments:
            segment[list(blocks)] = 0

    def zero_triton(self, blocks: Sequence[int]) -> None:
        self._launch(stage(np.array(blocks, np.int32), self._device))

    def _launch(self, blocks: torch.Tensor) -> None:
        grid = len(blocks) * self._pieces, len(self._segments)
        _zero[grid](self._table, blocks, self._pieces, _WORDS_PER_PROGRAM, self._words_per_store)


@triton.jit
def _zero(table: tl.tensor, blocks: tl.tensor, PIECES: tl.constexpr, WORDS: tl.constexpr, ALIGN: tl.constexpr) -> None:
    segment = table + tl.program_id(1) * 3
    block = tl.load(blocks + tl.program_id(0) // PIECES).to(tl.int64)
    page = (tl.load(segment) + block * tl.load(segment + 1) * 4).to(tl.pointer_type(tl.int32))
    length = tl.load(segment + 2) // ALIGN * ALIGN
    offsets = (tl.program_id(0) % PIECES).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    tl.store(tl.multiple_of(page, ALIGN * 4) + offsets, 0, offsets < length)
