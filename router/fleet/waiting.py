"""How a request waits for a worker."""

import asyncio
import time
from collections.abc import Callable, Iterable

from ekiden.core.errors import UnavailableError
from ekiden.router.fleet.links import WorkerLink

# Unless the request has a deadline.
WORKER_WAIT_SECONDS = 60.0
RETRY_SECONDS = 0.1


class Wait:
    def __init__(self, patience: float, workers: Callable[[], Iterable[WorkerLink]]) -> None:
        self._patience, self._workers, self._since = patience, workers, time.monotonic()

    async def pause(self, missing: str) -> None:
        """Before looking again. A worker that is reserved for a trial is up."""
        if any(worker.status.reserved for worker in self._workers()):
            self._since = time.monotonic()
        if time.monotonic() - self._since > self._patience:
            raise UnavailableError(f"no {missing} has been up for {self._patience:.0f} s")
        await asyncio.sleep(RETRY_SECONDS)
