"""Allocates the pages of a worker's embedding pool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class EmbeddingPages:
    """A page allocator that serves sequences in queue order.

    Nobody waits while holding pages, so it cannot deadlock.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.free = list(range(total))
        self._waiting: dict[asyncio.Event, tuple[int, float]] = {}

    @asynccontextmanager
    async def take(self, max_pages: int, place: tuple[int, float], least: int = 1) -> AsyncIterator[list[int]]:
        """Hold as many pages as are free, from `least` to `max_pages`, while the `with` lasts."""
        self._waiting[waiter := asyncio.Event()] = place
        try:
            while not (len(self.free) >= least and self._first() is waiter):
                await waiter.wait()
                waiter.clear()
            pages, self.free = self.free[:max_pages], self.free[max_pages:]
        finally:
            del self._waiting[waiter]
            self._wake()
        try:
            yield pages
        finally:
            self.free += pages
            self._wake()

    def _first(self) -> asyncio.Event:
        return min(self._waiting, key=self._waiting.__getitem__)

    def _wake(self) -> None:
        if self.free and self._waiting:
            self._first().set()
