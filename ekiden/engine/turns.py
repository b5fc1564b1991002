"""Workers on one GPU take turns, a step each.

Left alone, the driver would switch between them every few milliseconds, which wastes time and stretches each decode
step to twice its length. Turns are only advice, and every claim expires: a race or a dead worker costs a little
speed, and blocks nobody.
"""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

CLAIM_SECONDS = 0.5
_POLL_SECONDS = 0.0001


class Seat(NamedTuple):
    """A worker's row in the file that all the workers on a GPU map."""

    board: Path
    row: int


def make_seats(board: Path, workers: int) -> list[Seat]:
    np.zeros((workers, 2)).tofile(board)
    return [Seat(board, row) for row in range(workers)]


class Turns:
    """A row holds two times, or zeros: since when its worker has waited, and since when it has had its turn."""

    def __init__(self, seat: Seat) -> None:
        board = np.asarray(np.memmap(seat.board, np.float64, "r+")).reshape(-1, 2)
        self._mine = board[seat.row]
        self._others = [row for index, row in enumerate(board) if index != seat.row]
        self._mine[:] = 0
        self._steps = 0
        self._lock = threading.Lock()

    def take(self) -> None:
        """Wait for those who came first. While nobody else wants the GPU, steps queue up behind each other."""
        self._mine[0] = since = time.monotonic()
        while self._must_wait(since):
            time.sleep(_POLL_SECONDS)
        with self._lock:
            self._steps += 1
            self._mine[1] = time.monotonic()
        self._mine[0] = 0

    def hand_on(self) -> None:
        with self._lock:
            self._steps -= 1
            if not self._steps:
                self._mine[1] = 0

    def _must_wait(self, since: float) -> bool:
        expired = time.monotonic() - CLAIM_SECONDS
        return any(expired < waiting < since or expired < running for waiting, running in self._others)
