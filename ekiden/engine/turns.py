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
_LEAD_SECONDS = 0.0025
# A worker that has waited this long is taken to be frozen, and no step is expected to take longer.
_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.0002
# A row of the board: since when its worker has waited for a turn, when its oldest step in flight began, how long its
# steps in flight should take, and when its last step ended.
_WAITING, _BEGAN, _QUEUED, _ENDED = _COLUMNS = range(4)


class Seat(NamedTuple):
    """A worker's row in the file that all the workers on a GPU map."""

    board: Path
    row: int


def make_seats(board: Path, workers: int) -> list[Seat]:
    np.zeros((workers, len(_COLUMNS))).tofile(board)
    return [Seat(board, row) for row in range(workers)]


class Turns:
    def __init__(self, seat: Seat) -> None:
        self._board = np.asarray(np.memmap(seat.board, np.float64, "r+")).reshape(-1, len(_COLUMNS))
        self._row, self._mine = seat.row, self._board[seat.row]
        self._mine[:] = 0
        self._begun: deque[float] = deque()
        # The longer of two: a guess that is too short makes steps overlap, which spoils the next guess too.
        self._durations = deque([0.0], maxlen=2)
        self._lock = threading.Lock()

    def begin_step(self) -> None:
        self._mine[_WAITING] = since = time.monotonic()
        while self._must_wait(since):
            time.sleep(_POLL_SECONDS)
        with self._lock:
            self._begun.append(time.monotonic())
            self._post()
        self._mine[_WAITING] = 0

    def end_step(self) -> None:
        with self._lock:
            now = time.monotonic()
            had_gpu_since = max(self._begun.popleft(), self._board[:, _ENDED].max())
            self._durations.append(min(now - had_gpu_since, _PATIENCE_SECONDS))
            self._mine[_ENDED] = now
            self._post()

    def _post(self) -> None:
        self._mine[_BEGAN] = self._begun[0] if self._begun else 0
        self._mine[_QUEUED] = len(self._begun) * max(self._durations)

    def _must_wait(self, since: float) -> bool:
        now, rows = time.monotonic(), self._board.tolist()
        last_end = max(row[_ENDED] for row in rows)
        del rows[self._row]
        # While this worker's own step runs, a neighbour's that has begun still has all its time to come.
        gpu_free = now if self._begun else last_end
        return any(
            now - _PATIENCE_SECONDS < waiting < since
            or (now - _PATIENCE_SECONDS < began and now < max(began, gpu_free) + queued - _LEAD_SECONDS)
            for waiting, began, queued, _ in rows
        )
