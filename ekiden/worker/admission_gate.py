"""Which work a worker takes: any, none while it drains, or only one request's while it is reserved for that."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

# Asks a piece of work to go elsewhere. If that is not urgent, only work that has not begun does.
SendAway = Callable[[bool], None]


class AdmissionGate:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.draining = False
        self.ticket = ""
        self._on_change = on_change
        self._inside: dict[object, SendAway] = {}
        self._empty = asyncio.Event()
        self._empty.set()

    def admits(self, ticket: str) -> bool:
        return not self.draining and ticket == self.ticket

    @contextmanager
    def visit(self, send_away: SendAway = lambda urgent: None) -> Iterator[None]:
        self._inside[visitor := object()] = send_away
        self._empty.clear()
        try:
            yield
        finally:
            del self._inside[visitor]
            if not self._inside:
                self._empty.set()

    async def drain(self, seconds: float) -> None:
        self.draining = True
        self._on_change()
        self._send_away(urgent=False)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._empty.wait(), seconds)
        self._send_away(urgent=True)

    @asynccontextmanager
    async def reserve(self, ticket: str) -> AsyncIterator[None]:
        """Is entered once all other work has left."""
        self.ticket = ticket
        self._on_change()
        try:
            self._send_away(urgent=True)
            await self._empty.wait()
            yield
        finally:
            self.ticket = ""
            self._on_change()

    def _send_away(self, urgent: bool) -> None:
        for send_away in list(self._inside.values()):
            send_away(urgent)
