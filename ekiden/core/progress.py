"""Reports the progress of a long start-up step. Processes share one terminal or log, where bars would garble."""

import logging
import threading
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2.0


class Progress(tqdm):  # type: ignore[type-arg]
    """A tqdm that writes log lines where Ekiden's log is shown, and elsewhere a bar. A quick step shows nothing."""

    monitor_interval = 0
    log_seconds = _QUIET_SECONDS  # Between two lines.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._to_log, self._last_logged = log.isEnabledFor(logging.INFO), -1.0
        options |= {"delay": _QUIET_SECONDS, "disable": False if self._to_log else None}
        if self._to_log:
            line = "{desc}: {percentage:.0f}% ({n_fmt} of {total_fmt}, {remaining} left)"
            options |= {"mininterval": self.log_seconds, "miniters": 1, "position": 0, "leave": True}
            options |= {"bar_format": line, "file": _NullFile()}
        super().__init__(*arguments, **options)

    def update(self, n: float | None = 1) -> bool | None:
        with self.get_lock():  # Or every thread would find a line due while the first is writing it.
            return super().update(n)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if not self._to_log:
            super().display(msg, pos)
        elif self.total and self.n != self._last_logged:
            self._last_logged = self.n
            log.info("%s", str(self))


class _NullFile:
    def write(self, text: str) -> None:
        """Discard the line break with which a bar ends."""


Progress.set_lock(threading.RLock())  # tqdm's own would start a process to track its semaphore.
