"""Decides which image is encoded next, and which embeddings stay.

Prompts take turns by fair queueing, so one with many or large images holds up no other. An image gets its blocks before
its file is fetched, so nothing that has begun waits for room. An embedding is pinned from when a prompt wants it until
it is pulled. An image may evict those that rank behind it, and one that a worker waits for any but the held ones.
"""

import asyncio
import logging
import time
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import attrgetter

from ekiden.cache.blocks import BlockCounts
from ekiden.core.picture_header import PictureError
from ekiden.encoder_service.batcher import Batcher, Rank
from ekiden.encoder_service.cache import EmbeddingCache
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.encoder_service.supply import OfferedImage, PromptSupply, SupplyClosedError
from ekiden.encoder_service.video_decoding import UnwantedError
from ekiden.models.vision.patches import Patches
from ekiden.protos.internal_pb2 import SupplyEvent

log = logging.getLogger(__name__)

# A worker may wait this long for an image that nobody offers. Its request has ended, and the cancel is on its way.
ORPHAN_SECONDS = 2.0
_by_rank = attrgetter("rank")


@dataclass(eq=False)
class _Job:
    """An image that prompts offer."""

    image: OfferedImage
    offers: dict[PromptSupply, int] = field(default_factory=dict)  # With its index in each.
    wants: dict[PromptSupply, Rank] = field(default_factory=dict)  # Those that have yet to pull it.
    rank: Rank = (0, 0)  # The best of theirs.
    is_waiting: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_wanted(self) -> bool:
        return bool(self.wants)

    @property
    def is_video(self) -> bool:
        return bool(self.image.fit.frames)

    def tell(self, event: SupplyEvent) -> None:
        for supply in self.wants:
            for index in supply.indexes[self.image.digest]:
                supply.events.put_nowait(told := SupplyEvent(image=index))
                told.MergeFrom(event)


class EncoderScheduler:
    def __init__(self, runner: EncoderRunner) -> None:
        self._runner, self._plan = runner, runner.plan
        self.cache, self.batcher = EmbeddingCache(runner.plan.budget.blocks), Batcher(runner)
        self.counts = Counter(image_cache_hits=0, images_refused=0, embeddings_evicted_early=0)
        self._decoders = ThreadPoolExecutor(runner.plan.decoding_threads, "ekiden-decode")
        self._jobs: dict[bytes, _Job] = {}
        self._holders = Counter[bytes]()
        self._waiting: list[_Job] = []  # By rank.
        self._decoding: set[_Job] = set()
        self._running: set[_Job] = set()  # From their admission until they are encoded or given up.
        self._virtual_time = 0  # In pixels.
        self._changed = asyncio.Event()

    @property
    def num_unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    def block_counts(self) -> BlockCounts:
        return self.cache.counts(self._unpinned())

    @contextmanager
    def offered(self, supply: PromptSupply) -> Iterator[None]:
        """Let the supply's images be encoded during the `with`. None is, until a router or a worker wants it."""
        for index, image in enumerate(supply.images):
            self._jobs.setdefault(image.digest, _Job(image)).offers.setdefault(supply, index)
        try:
            yield
        finally:
            supply.close()
            for job in {self._jobs[image.digest] for image in supply.images}:
                del job.offers[supply]
                job.wants.pop(supply, None)
                self._update(job)

    def want(self, supply: PromptSupply, first: int) -> None:
        """Have the supply's images encoded from this one on, and pin them."""
        finish, supply.wanted_at = self._virtual_time, time.monotonic()
        for index, image in enumerate(supply.images[first:], first):
            job, is_cached = self._jobs[image.digest], image.digest in self.cache
            if is_cached:
                supply.events.put_nowait(SupplyEvent(image=index, ready=True))
            else:
                finish += max(image.pixels, image.fit.tokens * self._runner.tower.shape.token_pixels)
            if supply not in job.wants:
                self.counts["image_cache_hits"] += is_cached or job.is_waiting or job in self._running
                job.wants[supply], job.offers[supply] = (supply.priority, finish), index
                self._update(job)

    @contextmanager
    def held(self, digest: bytes) -> Iterator[None]:
        """Keep an embedding from eviction during the `with`, and let it evict others if it has yet to be made."""
        self._holders[digest] += 1
        self._changed.set()
        try:
            yield
        finally:
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest]
            self._changed.set()

    async def await_cached(self, digest: bytes) -> bool:
        """Wait for an embedding. False if nobody offers its file."""
        was_orphan = False
        while digest not in self.cache:
            job = self._jobs.get(digest)
            if job and job.offers and not job.wants:  # The router took its KV cache for held, and it is not.
                self.want(*next(reversed(job.offers.items())))
            if (is_orphan := not (job and job.offers)) and was_orphan:
                return False
            was_orphan = is_orphan
            with suppress(TimeoutError):
                async with asyncio.timeout(ORPHAN_SECONDS):
                    await (job.changed if job else asyncio.Event()).wait()
        return True

    def note_pulled(self, digest: bytes) -> None:
        """Unpin an embedding. The prompts that wait to hear of it have been told."""
        if job := self._jobs.get(digest):
            job.wants.clear()
            self._update(job)

    async def run(self) -> None:
        """Start jobs for ever."""
        async with asyncio.TaskGroup() as group:
            while True:
                await self._changed.wait()
                self._changed.clear()
                for job, blocks in self._admit():
                    group.create_task(self._encode(job, blocks, next(iter(job.wants))))

    def _update(self, job: _Job) -> None:
        """Put a job where it belongs after a change."""
        if job.is_waiting:
            self._waiting.remove(job)
        job.rank = min(job.wants.values(), default=job.rank)
        job.is_waiting = job.is_wanted and job not in self._running and job.image.digest not in self.cache
        if job.is_waiting:
            insort(self._waiting, job, key=_by_rank)
        if not (job.offers or job in self._running):
            del self._jobs[job.image.digest]
        self._changed.set()

    def _admit(self) -> Iterator[tuple[_Job, list[int]]]:
        """Yield the jobs that can start, with their blocks. Only a held one passes another that lacks room."""
        has_room = True
        for job in list(self._waiting):
            if not ((is_held := job.image.digest in self._holders) or has_room):
                continue
            if job.is_video and sum(other.is_video for other in self._running) >= self._plan.max_videos:
                continue
            if not self._can_decode(job):
                return
            size = self._runner.storage.layout.blocks_for(job.image.fit.tokens)
            if (evicted := self.cache.make_room(size, self._victims(job, is_held))) is None:
                if is_held:
                    return
                has_room = False
                continue
            for victim in filter(None, map(self._jobs.get, evicted)):
                self.counts["embeddings_evicted_early"] += victim.is_wanted
                self._update(victim)
            self._decoding.add(job)
            self._running.add(job)
            self._virtual_time = max(self._virtual_time, job.rank[1])
            self._update(job)
            yield job, self.cache.allocate(size)

    def _can_decode(self, job: _Job) -> bool:
        plan, memory = self._plan, sum(other.image.decoding_bytes for other in (*self._decoding, job))
        return (
            len(self._decoding) < plan.decoding_threads
            and memory <= plan.decoding_bytes
            and len(self._running) < plan.max_prepared
            and self.batcher.tokens_ahead_of(job.rank) < 2 * plan.batch_tokens
        )

    def _unpinned(self) -> Iterator[bytes]:
        for digest in self.cache:
            if not (digest in self._holders or ((job := self._jobs.get(digest)) and job.wants)):
                yield digest

    def _victims(self, job: _Job, is_held: bool) -> Iterator[bytes]:
        yield from self._unpinned()
        others = filter(None, (self._jobs.get(digest) for digest in self.cache if digest not in self._holders))
        behind = [other for other in others if other.wants and (is_held or other.rank > job.rank)]
        yield from (other.image.digest for other in sorted(behind, key=_by_rank, reverse=True))

    async def _encode(self, job: _Job, blocks: list[int], supply: PromptSupply) -> None:
        """Take an image from its router to the cache, unless it is given up on the way."""
        waited, digest = time.monotonic() - supply.wanted_at, job.image.digest
        patches = await self._decode(job, supply)
        if patches and (in_queue := await self.batcher.encode(patches, blocks, job)) is not None:
            self.cache.publish(digest, blocks)
            job.tell(SupplyEvent(ready=True, queue_seconds=waited + in_queue))
            job.changed.set()
            job.changed.clear()
        else:
            self.cache.free(blocks)
        self._running.remove(job)
        self._update(job)

    async def _decode(self, job: _Job, supply: PromptSupply) -> list[Patches] | None:
        try:
            file = await supply.fetch(supply.indexes[job.image.digest][0])
            decoding = self._decoders.submit(self._runner.prepare, file, job.image.fit, lambda: job.is_wanted)
            return await asyncio.wrap_future(decoding)
        except UnwantedError:
            return None
        except SupplyClosedError:
            job.wants.pop(supply, None)
            return None
        except PictureError as error:
            self.counts["images_refused"] += 1
            job.tell(SupplyEvent(refusal=str(error)))
        except Exception:
            log.exception("an image could not be decoded")
            job.tell(SupplyEvent(failed=True))
        finally:
            self._decoding.remove(job)
            self._changed.set()
        job.wants.clear()
        return None
