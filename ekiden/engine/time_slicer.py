"""GPU time-slicing: the workers on one device, also a CPU, run one step each in turn.

Left alone, a GPU's driver would switch between them every few milliseconds, and a CPU's cores would be fought over.
Both waste time, and stretch each decode step to twice its length. Time slices are only advisory, and every claim
expires: a race or a dead worker costs a little speed, and blocks nobody.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

# By kind of device: how long a claim lasts, which is longer than a usual step, and how often a waiting worker looks.
CLAIM_SECONDS = {"cuda": 0.5, "cpu": 3.0}
_POLL_SECONDS = {"cuda": 0.0001, "cpu": 0.002}


class SlicerRow(NamedTuple):
    """A worker's row in the file that all the workers on a device map."""

    path: Path
    row: int


def make_slicer_rows(path: Path, workers: int) -> list[SlicerRow]:
    np.zeros((workers, 2)).tofile(path)
    return [SlicerRow(path, row) for row in range(workers)]


class TimeSlice(NamedTuple):
    """The use of the device for one step."""

    time_slicer: "TimeSlicer"
    near_end: torch.cuda.Event | None

    def mark_near_end(self) -> None:
        """On a GPU, note that about a layer's work is left after what has been queued."""
        if self.near_end:
            self.near_end.record()

    def end(self) -> None:
        if self.near_end:  # The next worker needs about as long to get its first kernel to the GPU.
            self.near_end.synchronize()
        self.time_slicer.release()


class TimeSlicer:
    """A first-come, first-served claim on a device, through a file that its workers map.

    A row holds two times, or zeros: since when its worker has waited, and since when it has had the device.
    """

    def __init__(self, slicer_row: SlicerRow, device: torch.device) -> None:
        self.path, self._device_type = slicer_row.path, device.type
        table = np.asarray(np.memmap(slicer_row.path, np.float64, "r+")).reshape(-1, 2)
        self._row = table[slicer_row.row]
        self._other_rows = [row for index, row in enumerate(table) if index != slicer_row.row]
        self._row[:] = 0
        self._held_slices = 0
        self._lock = threading.Lock()

    def take(self) -> TimeSlice:
        """Wait for the workers that came first, and take a time slice. While no other waits, several can be held."""
        self._row[0] = since = time.monotonic()
        while self._must_wait(since):
            time.sleep(_POLL_SECONDS[self._device_type])
        with self._lock:
            self._held_slices += 1
            self._row[1] = time.monotonic()
        self._row[0] = 0
        return TimeSlice(self, torch.cuda.Event() if self._device_type == "cuda" else None)

    def release(self) -> None:
        with self._lock:
            self._held_slices -= 1
            if not self._held_slices:
                self._row[1] = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Have a time slice until the `with` block ends."""
        self.take()
        try:
            yield
        finally:
            self.release()

    def _must_wait(self, since: float) -> bool:
        expired = time.monotonic() - CLAIM_SECONDS[self._device_type]
        return any(expired < waiting < since or expired < running for waiting, running in self._other_rows)
