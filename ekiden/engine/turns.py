"""Workers on one GPU take turns, a step each.

Left alone, the driver would switch between them every few milliseconds, which wastes time and stretches each
decode step to twice its length. Turns affect only speed: a worker whose neighbour hangs goes on without them.
"""

import fcntl
import logging
import threading
import time
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 50e-6


class Turns:
    """Two file locks, which end with their process. One at the gate shows the turn's holder that it must yield."""

    def __init__(self, folder: Path) -> None:
        self.missed = 0
        self._gate, self._turn = (folder / "gate").open("a"), (folder / "turn").open("a")
        self._steps = 0
        self._stuck = False
        self._changed = threading.Condition()

    def begin_step(self) -> None:
        with self._changed:
            # While nobody else wants the GPU, steps queue up behind each other.
            if not (self._steps and self._nobody_waits()):
                self._changed.wait_for(lambda: not self._steps)
                self._take_turn()
            self._steps += 1

    def end_step(self) -> None:
        with self._changed:
            self._steps -= 1
            if not self._steps:
                fcntl.flock(self._turn, fcntl.LOCK_UN)
                self._changed.notify()

    def close(self) -> None:
        self._gate.close()
        self._turn.close()

    def _nobody_waits(self) -> bool:
        free = _lock(self._gate, deadline=0)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        return free

    def _take_turn(self) -> None:
        deadline = 0 if self._stuck else time.monotonic() + _PATIENCE_SECONDS
        taken = _lock(self._gate, deadline) and _lock(self._turn, deadline)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        if not taken and not self._stuck:
            log.warning("another worker has kept the GPU for %.0f s; going on without taking turns", _PATIENCE_SECONDS)
        self._stuck = not taken
        self.missed += not taken


def _lock(file: IO[str], deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        else:
            return True
