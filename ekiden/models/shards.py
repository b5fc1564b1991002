"""Tensor-parallel shards: the part of a stored tensor that a rank keeps, and reading just that from its file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    shape: Shape  # As stored.
    rows: Sequence[int] | None = None  # In rising order. Those past the end stay zero.
    columns: range | None = None
    row_repeat: int = 0  # For scales: each stored row stands for this many, and axes of length 1 may be left out.

    @property
    def kept_rows(self) -> Sequence[int]:
        return self.rows or range(self.shape[0])

    @property
    def kept_shape(self) -> Shape:
        return (len(self.kept_rows), len(self.columns)) if self.columns else (len(self.kept_rows), *self.shape[1:])

    def matches(self, stored: Shape) -> bool:
        if self.row_repeat and 1 in self.shape:
            return math.prod(stored) == math.prod(self.shape)
        return stored == self.shape

    def read(self, file: Any, name: str) -> torch.Tensor:
        stored, kept = file.get_tensor(name), self.kept_rows
        columns = (slice(self.columns.start, self.columns.stop),) if self.columns else ()
        if isinstance(kept, range) and not self.row_repeat:
            return stored[kept.start : kept.stop, *columns]  # The file is mapped, so the rest is never read.
        rows = torch.tensor(kept) // (self.row_repeat or 1)
        return stored.view(self.shape)[rows[rows < self.shape[0]], *columns]
