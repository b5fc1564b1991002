"""The RoPE cache: the cosines and sines of each token of a step, looked up once for all layers."""

import numpy as np
import torch

from ekiden.core.images import rotary_positions
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.attention.metadata import Ints
from ekiden.kernels.launch import stage
from ekiden.models.model import Model
from ekiden.scheduler.sequence import Sequence


class RopeCache:
    """The table of every position, and each row's M-RoPE positions.

    Under M-RoPE, the tokens up to a sequence's last image have three positions each, and the rest an offset.
    """

    def __init__(self, model: Model, shapes: StepShapes, device: torch.device) -> None:
        self._table = model.rotary.table(shapes.max_length).to(device)
        self._out = torch.empty(shapes.padded(shapes.max_step_tokens), model.rotary.width, device=device)
        axes = model.images.axes if model.images else ()
        self._axes = torch.tensor(2 * axes, device=device) if axes else None
        self._offsets, self._images_ends = np.zeros((2, shapes.max_requests + 1), np.int32)
        self._positions: dict[int, Ints] = {}

    def join(self, sequence: Sequence) -> None:
        row = sequence.row
        self._positions.pop(row, None)
        self._offsets[row] = self._images_ends[row] = 0
        if sequence.images and self._axes is not None:
            self._positions[row], self._offsets[row] = rotary_positions(sequence.images)
            self._images_ends[row] = sequence.images_end

    def look_up(self, rows: Ints, positions: Ints, positions_on_device: torch.Tensor) -> torch.Tensor:
        """These tokens' cosines and sines, as [tokens, head width], always at the same address."""
        out = self._out[: len(rows)]
        if self._axes is None or not self._images_ends[rows].any():
            return torch.index_select(self._table, 0, positions_on_device, out=out)
        mrope_positions = np.repeat((positions + self._offsets[rows])[:, None], 3, axis=1).astype(np.int64)
        before_offset = positions < self._images_ends[rows]
        for row in np.unique(rows[before_offset]):
            in_row = before_offset & (rows == row)
            mrope_positions[in_row] = self._positions[row][:, positions[in_row]].T
        return torch.gather(self._table, 0, stage(mrope_positions, out.device).index_select(1, self._axes), out=out)
