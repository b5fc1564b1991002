"""A worker's admission gate: it takes work until it drains, and knows what work it still has."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# Asks a piece of work to move to another worker. Its argument is `urgent`: without it, only queued work moves.
HandOver = Callable[[bool], None]
_QUIET_SECONDS, _LINGER_SECONDS = 1, 8


class AdmissionGate:
    def __init__(self, on_drain: Callable[[], None]) -> None:
        self.drain_begun = asyncio.Event()
        self._on_drain = on_drain
        self._admitted: dict[object, HandOver] = {}
        self._empty = asyncio.Event()
        self._empty.set()
        self._last_work = 0.0

    @property
    def draining(self) -> bool:
        return self.drain_begun.is_set()

    @contextmanager
    def admit(self, hand_over: HandOver = lambda urgent: None) -> Iterator[None]:
        """Count a piece of work as this worker's while the `with` lasts."""
        self._admitted[work := object()] = hand_over
        self._empty.clear()
        try:
            yield
        finally:
            del self._admitted[work]
            self._last_work = time.monotonic()
            if not self._admitted:
                self._empty.set()

    async def drain(self, seconds: float) -> None:
        """Stop admitting and hand over the queued work.

        Running work gets `seconds` to finish, and is then handed over too.
        """
        self.drain_begun.set()
        self._on_drain()
        self._hand_over(urgent=False)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._empty.wait()
        self._hand_over(urgent=True)
        if self._admitted:
            await self._linger()

    async def _linger(self) -> None:
        """Stay while the workers that have taken over pull the KV cache."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._admitted or time.monotonic() - self._last_work < _QUIET_SECONDS:  # noqa: ASYNC110
                    await asyncio.sleep(_QUIET_SECONDS / 10)

    def _hand_over(self, urgent: bool) -> None:
        for hand_over in list(self._admitted.values()):
            hand_over(urgent)
