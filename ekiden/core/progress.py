"""How far a long step of the start has come. Processes share one terminal or log, where bars would garble."""

import logging
import threading
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2.0


class Progress(tqdm):  # type: ignore[type-arg]
    """Lines of the log where Ekiden's is shown, and elsewhere a bar. A step that is soon over shows nothing."""

    monitor_interval = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._logs, self._logged = log.isEnabledFor(logging.INFO), -1.0
        options |= {"delay": _QUIET_SECONDS, "disable": False if self._logs else None}
        if self._logs:
            line = "{desc}: {percentage:.0f}% ({n_fmt} of {total_fmt}, {remaining} left)"
            options |= {"mininterval": _QUIET_SECONDS, "miniters": 1, "position": 0, "leave": True, "bar_format": line}
            options["file"] = _Nowhere()
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if not self._logs:
            super().display(msg, pos)
        elif self.total and self.n != self._logged:
            self._logged = self.n
            log.info("%s", str(self))


class _Nowhere:
    def write(self, text: str) -> None:
        """For the line break with which a bar ends."""


Progress.set_lock(threading.RLock())  # tqdm's own would start a process to track its semaphore.
