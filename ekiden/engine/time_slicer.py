"""Workers on one device take turns, a step each.

Left alone, a GPU's driver would switch between them every few milliseconds, and a CPU's cores would be fought over.
Both waste time, and stretch each decode step to twice its length. Turns are only advice, and every claim expires: a
race or a dead worker costs a little speed, and blocks nobody.
"""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

# By kind of device: how long a claim lasts, which is longer than a usual step, and how often a waiting worker looks.
CLAIM_SECONDS = {"cuda": 0.5, "cpu": 3.0}
_POLL_SECONDS = {"cuda": 0.0001, "cpu": 0.002}


class SlicerRow(NamedTuple):
    """A worker's row in the file that all the workers on a device map."""

    board: Path
    row: int


def make_slicer_rows(board: Path, workers: int) -> list[SlicerRow]:
    np.zeros((workers, 2)).tofile(board)
    return [SlicerRow(board, row) for row in range(workers)]


class TimeSlice(NamedTuple):
    """On a GPU its holder records `near_end` when about a layer's work is left."""

    time_slicer: "TimeSlicer"
    near_end: torch.cuda.Event | None

    def end(self) -> None:
        if self.near_end:  # The next worker needs about as long to get its first kernel to the GPU.
            self.near_end.synchronize()
        self.time_slicer.hand_on()


class TimeSlicer:
    """A row holds two times, or zeros: since when its worker has waited, and since when it has had its turn."""

    def __init__(self, slicer_row: SlicerRow, device: torch.device) -> None:
        self._kind = device.type
        board = np.asarray(np.memmap(slicer_row.board, np.float64, "r+")).reshape(-1, 2)
        self._mine = board[slicer_row.row]
        self._others = [row for index, row in enumerate(board) if index != slicer_row.row]
        self._mine[:] = 0
        self._steps = 0
        self._lock = threading.Lock()

    def take(self) -> TimeSlice:
        """Wait for those who came first. While nobody else wants the device, steps queue up behind each other."""
        self._mine[0] = since = time.monotonic()
        while self._must_wait(since):
            time.sleep(_POLL_SECONDS[self._kind])
        with self._lock:
            self._steps += 1
            self._mine[1] = time.monotonic()
        self._mine[0] = 0
        return TimeSlice(self, torch.cuda.Event() if self._kind == "cuda" else None)

    def hand_on(self) -> None:
        with self._lock:
            self._steps -= 1
            if not self._steps:
                self._mine[1] = 0

    def _must_wait(self, since: float) -> bool:
        expired = time.monotonic() - CLAIM_SECONDS[self._kind]
        return any(expired < waiting < since or expired < running for waiting, running in self._others)
