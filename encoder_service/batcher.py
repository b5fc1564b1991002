"""Packs the decoded images of all prompts into batches, as the device has room for them."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ekiden.encoder_service.runner import EncoderRunner
from ekiden.models.vision.patches import Patches

# A CPU gains nothing from a second batch, which could then no longer be cancelled.
_BATCHES_IN_FLIGHT = {"cuda": 2, "cpu": 1}
Rank = tuple[int, int]  # A priority, and a virtual finish time. The lowest goes first.


class Ticket(Protocol):
    rank: Rank

    @property
    def is_wanted(self) -> bool: ...


@dataclass(eq=False)
class _Item:
    patches: Patches
    blocks: list[int]
    ticket: Ticket
    done: asyncio.Event
    started: float | None = None


class Batcher:
    def __init__(self, runner: EncoderRunner) -> None:
        self._runner = runner
        self._waiting: list[_Item] = []
        self._in_flight: deque[tuple[asyncio.Future[object], list[_Item]]] = deque()
        self._changed = asyncio.Event()
        self.busy_since: float | None = None
        self.counts = Counter(images_encoded=0, image_batches=0, blocks_zeroed=0)

    @property
    def running(self) -> int:
        return len({item.ticket for _, batch in self._in_flight for item in batch})

    def tokens_ahead_of(self, rank: Rank) -> int:
        return sum(item.patches.tokens for item in self._waiting if item.ticket.rank <= rank)

    async def encode(self, parts: Sequence[Patches], blocks: list[int], ticket: Ticket) -> float | None:
        """Write an image's embedding to the blocks, and return the seconds until its first batch started.

        Returns None if it was no longer wanted before its last. A video's parts start in order.
        """
        arrival = time.monotonic()
        items = [_Item(patches, blocks, ticket, asyncio.Event()) for patches in parts]
        self._waiting += items
        self._changed.set()
        for item in items:
            await item.done.wait()
        starts = [item.started for item in items if item.started is not None]
        return starts[0] - arrival if len(starts) == len(items) else None

    async def run(self) -> None:
        """Launch and finish batches for ever. A failed batch ends this, and with it the worker."""
        max_in_flight = _BATCHES_IN_FLIGHT[self._runner.plan.device.type]
        while True:
            self._changed.clear()
            while self._in_flight and self._in_flight[0][0].done():
                self._finish(*self._in_flight.popleft())
                self.busy_since = None
            while len(self._in_flight) < max_in_flight and (batch := self._next_batch()):
                submitted = self._runner.submit([item.patches for item in batch], [item.blocks for item in batch])
                (running := asyncio.wrap_future(submitted)).add_done_callback(lambda _: self._changed.set())
                self._in_flight.append((running, batch))
            if self._in_flight and self.busy_since is None:
                self.busy_since = time.monotonic()
            await self._changed.wait()

    def _next_batch(self) -> list[_Item]:
        """Take the next batch. It starts with the image of the best rank, so no large one starves."""
        for item in self._waiting:
            if not item.ticket.is_wanted:
                item.done.set()
        wanted = sorted((item for item in self._waiting if item.ticket.is_wanted), key=lambda item: item.ticket.rank)
        packed = self._runner.graphs.pack([item.patches.tokens for item in wanted[: self._runner.plan.max_prepared]])
        batch = [wanted[index] for index in packed[0]] if packed else []
        for item in batch:
            item.started = time.monotonic()
        self._waiting = [item for item in wanted if item.started is None]
        return batch

    def _finish(self, running: asyncio.Future[object], batch: list[_Item]) -> None:
        running.result()
        self.counts["image_batches"] += 1
        for item in batch:
            if not item.patches.first_token:
                self.counts.update(images_encoded=1, blocks_zeroed=len(item.blocks))
            item.done.set()
