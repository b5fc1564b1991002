"""Workers on one GPU take turns, a step each.

Left alone, the driver would switch between them every few milliseconds, which wastes time and stretches each decode
step to twice its length. Turns are only advice: each worker posts when it expects to be done, and the next one
starts launching just before that. A wrong guess, a race or a dead worker costs a little speed, and blocks nobody.
"""

import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

# About how long the host takes from its turn to its first large kernel.
_LEAD_SECONDS = 0.003
# A worker that has waited this long is taken to be frozen, and no step is expected to take longer.
_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.0002


class Seat(NamedTuple):
    """A worker's row in the file that all the workers on a GPU map."""

    board: Path
    row: int


def make_seats(board: Path, workers: int) -> list[Seat]:
    np.zeros((workers, 2)).tofile(board)
    return [Seat(board, row) for row in range(workers)]


class Turns:
    """A row holds two times, or zeros: since when its worker waits, and until when it expects to be busy."""

    def __init__(self, seat: Seat) -> None:
        board = np.asarray(np.memmap(seat.board, np.float64, "r+")).reshape(-1, 2)
        self._mine = board[seat.row]
        self._others = [row for index, row in enumerate(board) if index != seat.row]
        self._mine[:] = 0
        self._starts: deque[float] = deque()  # When the GPU was expected to be free for each step in flight.
        self._last_end = self._last_duration = 0.0
        self._lock = threading.Lock()

    def begin_step(self) -> None:
        self._mine[0] = since = time.monotonic()
        while any(_goes_first(*other.tolist(), since) for other in self._others):
            time.sleep(_POLL_SECONDS)
        with self._lock:
            self._starts.append(max(time.monotonic(), *(other[1] for other in self._others)))
            self._post()
        self._mine[0] = 0

    def end_step(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._last_duration = min(max(0, now - max(self._starts.popleft(), self._last_end)), _PATIENCE_SECONDS)
            self._last_end = now
            self._post()

    def _post(self) -> None:
        end = self._last_end
        for start in self._starts:
            end = max(end, start) + self._last_duration
        self._mine[1] = end if self._starts else 0


def _goes_first(waits_since: float, busy_until: float, own_wait: float) -> bool:
    now = time.monotonic()
    return now < busy_until - _LEAD_SECONDS or now - _PATIENCE_SECONDS < waits_since < own_wait
