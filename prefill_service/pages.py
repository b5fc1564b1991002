"""Who has the pages of the embedding pool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class EmbeddingPages:
    """The oldest sequence goes first. Nobody waits while holding pages, so nobody waits for ever."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.free = list(range(total))
        self._waiting: dict[asyncio.Event, float] = {}

    @asynccontextmanager
    async def take(self, most: int, arrival: float) -> AsyncIterator[list[int]]:
        """As many pages as are free, from one up to `most`."""
        self._waiting[mine := asyncio.Event()] = arrival
        try:
            while not (self.free and self._oldest() is mine):
                await mine.wait()
                mine.clear()
            pages, self.free = self.free[:most], self.free[most:]
        finally:
            del self._waiting[mine]
            self._wake()
        try:
            yield pages
        finally:
            self.free += pages
            self._wake()

    def _oldest(self) -> asyncio.Event:
        return min(self._waiting, key=self._waiting.__getitem__)

    def _wake(self) -> None:
        if self.free and self._waiting:
            self._oldest().set()
