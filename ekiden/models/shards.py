"""Tensor-parallel shards, and how the rows that a rank keeps in memory are made from stored tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
FLOAT_TYPES = "BF16", "F16", "F32"


class Expected(NamedTuple):
    """What the config implies for a stored tensor."""

    shape: Shape
    types: Sequence[str] = FLOAT_TYPES  # As safetensors spells them.
    squeezed: bool = False  # Whether axes of length 1 may be added or left out, as writers of scales do.
    padded: bool = False  # Whether a vector may go on past its end.

    def has_shape(self, stored: Shape) -> bool:
        if self.padded and len(stored) == 1:
            return stored >= self.shape
        if self.squeezed:
            return [size for size in stored if size != 1] == [size for size in self.shape if size != 1]
        return stored == self.shape


class Part(NamedTuple):
    """Some rows of a tensor in memory."""

    shape: Shape
    sources: Mapping[str, Expected]
    make: Callable[..., torch.Tensor]  # From the sources, in their order. Rows that it leaves out stay zero.


@dataclass(frozen=True)
class Shard:
    shape: Shape  # As stored.
    rows: Sequence[int] | None = None  # Any past the end come last, and stay zero.
    columns: range | None = None

    @property
    def kept_rows(self) -> Sequence[int]:
        return self.rows or range(self.shape[0])

    @property
    def kept_shape(self) -> Shape:
        return (len(self.kept_rows), len(self.columns)) if self.columns else (len(self.kept_rows), *self.shape[1:])

    def of(self, name: str) -> Part:
        return Part(self.kept_shape, {name: Expected(self.shape)}, self.cut)

    def cut(self, whole: torch.Tensor, unit: int = 1, row_repeat: int = 1) -> torch.Tensor:
        """Cut this shard out of a tensor that has a value for each `unit` columns and `row_repeat` rows."""
        kept = self.kept_rows
        columns = (slice(self.columns.start // unit, -(-self.columns.stop // unit)),) if self.columns else ()
        if isinstance(kept, range) and row_repeat == 1:
            return whole[kept.start : kept.stop, *columns]  # The file is mapped, so the rest is never read.
        return whole[self._stored_rows // row_repeat, *columns]

    @cached_property
    def _stored_rows(self) -> torch.Tensor:
        return torch.tensor([row for row in self.kept_rows if row < self.shape[0]], dtype=torch.int64)
