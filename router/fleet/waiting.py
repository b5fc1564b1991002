"""How a request waits for a worker."""

import asyncio
import time

from ekiden.core.errors import UnavailableError

# How long a request without a deadline waits for a missing worker.
WORKER_WAIT_SECONDS = 60.0
RETRY_SECONDS = 0.1


class Wait:
    def __init__(self, patience: float) -> None:
        self._patience, self._since = patience, time.monotonic()

    async def pause(self, missing: str) -> None:
        """Sleep before looking again, or give up with an error that names what is missing."""
        if time.monotonic() - self._since > self._patience:
            raise UnavailableError(f"no {missing} has been up for {self._patience:.0f} s")
        await asyncio.sleep(RETRY_SECONDS)
