"""Packs the images of all requests into batches, as the device and the pool have room for them.

The oldest prompt gets room first, and keeps its images meanwhile. So prompts cannot evict each other's for ever.
"""

import asyncio
import time
from bisect import insort
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field

from ekiden.encoder_service.cache import EmbeddingCache, Entry
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.models.vision.patches import Patches
from ekiden.protos.internal_pb2 import Encoded

# A CPU gains nothing from a second batch, which could then no longer be cancelled.
_BATCHES_IN_FLIGHT = {"cuda": 2, "cpu": 1}
# Room can also come with no event, when an embedding has been awaited long enough.
_RETRY_SECONDS = 0.5


@dataclass
class Demand:
    """The prompts that want an image: when the first arrived, and the digests of all their images."""

    arrival: float
    siblings: set[bytes]


@dataclass(eq=False)
class _Job:
    """An image to encode, shared by all who ask for it."""

    encoded: Encoded
    patches: Patches
    demand: Demand
    callers: int = 0
    started: float = 0.0
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Batcher:
    def __init__(self, runner: EncoderRunner, cache: EmbeddingCache) -> None:
        self._runner, self._cache = runner, cache
        self._jobs: dict[bytes, _Job] = {}  # By digest: those that wait, and those that run.
        self._waiting: list[_Job] = []
        self._in_flight: deque[tuple[asyncio.Future[object], dict[_Job, Entry]]] = deque()
        self._changed = asyncio.Event()
        self.busy_since: float | None = None
        self.counts = Counter(images_encoded=0, image_batches=0, blocks_zeroed=0)

    @property
    def running(self) -> int:
        return len(self._jobs) - len(self._waiting)

    def wake(self) -> None:
        self._changed.set()

    async def encode(self, encoded: Encoded, patches: Patches, demand: Demand) -> float:
        """Wait until the image's embedding is in the cache, and return the seconds until its batch started.

        From then on, a cancel does not stop it.
        """
        if self._cache.find(encoded.digest):
            return 0.0
        if not (job := self._jobs.get(encoded.digest)):
            job = self._jobs[encoded.digest] = _Job(encoded, patches, demand)
            insort(self._waiting, job, key=lambda job: job.demand.arrival)
            self.wake()
        job.callers += 1
        arrival = time.monotonic()
        try:
            await job.done.wait()
            return max(0.0, job.started - arrival)
        finally:
            job.callers -= 1
            if not job.callers and job in self._waiting:
                self._waiting.remove(job)
                del self._jobs[encoded.digest]

    async def run(self) -> None:
        """Launch and finish batches for ever. A failed batch ends this, and with it the worker."""
        max_in_flight = _BATCHES_IN_FLIGHT[self._runner.plan.device.type]
        while True:
            self._changed.clear()
            while self._in_flight and self._in_flight[0][0].done():
                self._finish(*self._in_flight.popleft())
                self.busy_since = None
            while len(self._in_flight) < max_in_flight and (batch := self._next_batch()):
                blocks = [entry.blocks for entry in batch.values()]
                running = asyncio.wrap_future(self._runner.submit([job.patches for job in batch], blocks))
                running.add_done_callback(lambda _: self.wake())
                self._in_flight.append((running, batch))
            if self._in_flight and self.busy_since is None:
                self.busy_since = time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self._waiting else None):
                    await self._changed.wait()

    def _next_batch(self) -> dict[_Job, Entry]:
        """Pick the next batch and allocate its blocks. It starts with the oldest image, so no large one starves."""
        batch: dict[_Job, Entry] = {}
        packed = self._runner.graphs.pack([job.patches.tokens for job in self._waiting])
        spared = {digest for _, running in self._in_flight for job in running for digest in job.demand.siblings}
        for job in [self._waiting[index] for index in packed[0]] if packed else ():
            blocks = self._runner.storage.layout.blocks_for(job.patches.tokens)
            spared |= job.demand.siblings
            if not (entry := self._cache.allocate(job.encoded, blocks, time.monotonic(), spared)):
                break
            self._waiting.remove(job)
            batch[job], job.started = entry, time.monotonic()
        return batch

    def _finish(self, running: asyncio.Future[object], batch: dict[_Job, Entry]) -> None:
        running.result()
        self.counts["image_batches"] += 1
        for job, entry in batch.items():
            self.counts.update(images_encoded=1, blocks_zeroed=len(entry.blocks))
            self._cache.publish(entry, time.monotonic(), job.demand.siblings)
            del self._jobs[job.encoded.digest]
            job.done.set()
