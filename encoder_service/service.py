"""The encoder service: it decodes images, runs the vision tower once on each, and lends the embeddings to prefill."""

import asyncio
import hashlib
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

import grpc
import PIL.Image

from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.picture_header import PictureError, open_picture
from ekiden.encoder_service.batcher import Batcher, Demand
from ekiden.encoder_service.cache import EmbeddingCache
from ekiden.encoder_service.image_decoding import decode_picture
from ekiden.encoder_service.plan import DECODING_THREADS, MAX_QUEUED_BYTES, MAX_QUEUED_IMAGES, EncoderPlan
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.kv_transfer.transport import TransferError
from ekiden.models.tensor_files import digest_weights
from ekiden.models.vision.patches import Patches
from ekiden.protos.internal_pb2 import Encoded, Image, LeaseEvent, LeaseMessage, WorkerStatus
from ekiden.protos.internal_pb2_grpc import add_EncoderServicer_to_server
from ekiden.worker.lender import Lender, Loan, Offer
from ekiden.worker.options import WorkerOptions
from ekiden.worker.worker import Context, Work


@dataclass
class _Job:
    """An image that is being encoded, shared by all the calls that ask for it."""

    task: asyncio.Task[tuple[Encoded, float]]
    file_bytes: int
    demand: Demand
    callers: int = 0


class EncoderService(Lender):
    role = "encoder"

    def __init__(self, checkpoint: Checkpoint, runner: EncoderRunner, weights_digest: str) -> None:
        plan = runner.plan
        super().__init__(checkpoint, plan, weights_digest, runner.numerics, runner.storage)
        self.runner = runner
        PIL.Image.init()  # Or the first request would wait for Pillow's plugins to be imported.
        self.cache = EmbeddingCache(plan.budget.blocks)
        self.fingerprint |= {"max image tokens": str(plan.max_image_tokens), "Pillow": PIL.__version__}
        self._digest_prefix = json.dumps(self.fingerprint, sort_keys=True).encode()
        self._batcher = Batcher(runner, self.cache)
        self._decoders = ThreadPoolExecutor(DECODING_THREADS[plan.device.type], "ekiden-decode")
        self._preparing = asyncio.Semaphore(plan.max_prepared)
        self._jobs: dict[bytes, _Job] = {}
        self._counts = Counter(image_cache_hits=0, images_refused=0, matmul_fallbacks=len(runner.fallbacks))

    @classmethod
    def load(cls, options: WorkerOptions) -> Self:
        assert isinstance(options.plan, EncoderPlan)
        runner = EncoderRunner(options.checkpoint, options.plan, options.slicer_row)
        return cls(options.checkpoint, runner, digest_weights(options.checkpoint))

    @property
    def pairing_fingerprint(self) -> Mapping[str, str]:
        return self.embedding_fingerprint(self.runner.storage.layout)

    @property
    def busy_since(self) -> float | None:
        return self._batcher.busy_since

    def add_to(self, server: grpc.aio.Server) -> None:
        super().add_to(server)
        add_EncoderServicer_to_server(self, server)

    def tasks(self, access: Access) -> list[Work]:
        return [self._batcher.run()]

    def status(self) -> WorkerStatus:
        graphs, pool_bytes = self.runner.graphs.statistics, self.runner.storage.memory.nbytes
        graph_counts = {"graph_hits": graphs.hits, "graph_misses": graphs.misses, "graphs_captured": graphs.graphs}
        status = WorkerStatus(
            max_model_len=self.runner.plan.budget.kv_tokens,
            tp=1,
            embedding_fingerprint=self.pairing_fingerprint,
            pool_bytes=pool_bytes,
            embedding_pool_bytes=pool_bytes,
            running=self._batcher.running,
            waiting=max(0, len(self._jobs) - self._batcher.running),
            blocks=self.cache.counts()._asdict(),
            counts={**self._counts, **self._batcher.counts, **graph_counts},
            graph_budgets=graphs.budgets,
            graph_hit_rate=graphs.hit_rate,
        )
        status.MergeFrom(super().status())
        return status

    async def Encode(self, image: Image, context: Context) -> Encoded:
        if not (image.file or self._is_cached_or_queued(self._digest(image.key))):
            await context.abort(grpc.StatusCode.NOT_FOUND, "send the file")
        with self.tracer.span("encode", image.trace) as span:
            span.attributes["cached"] = self._is_cached_or_queued(self._digest(image.key))
            return await self._answer(image, context)

    def _is_cached_or_queued(self, digest: bytes) -> bool:
        return digest in self._jobs or self.cache.find(digest) is not None

    async def _answer(self, image: Image, context: Context) -> Encoded:
        """Reply from the embedding cache, or wait for the image's job, which is started if there is none."""
        file, digest, siblings = image.file, self._digest(image.key), set(map(self._digest, image.siblings))
        if entry := self.cache.find(digest):
            self._counts["image_cache_hits"] += 1
            if image.again:
                self.cache.expect(entry, time.monotonic(), siblings)
            return entry.encoded
        if self.gate.draining:
            await context.abort(grpc.StatusCode.ABORTED, f"{self.id} takes no work now")
        if job := self._jobs.get(digest):
            self._counts["image_cache_hits"] += 1
            job.demand.siblings |= siblings
        elif len(self._jobs) >= MAX_QUEUED_IMAGES or self._queued_bytes() + len(file) > MAX_QUEUED_BYTES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many images are waiting to be encoded")
        else:
            demand = Demand(time.monotonic() - image.age_seconds, siblings)
            job = self._jobs[digest] = _Job(asyncio.create_task(self._encode(digest, file, demand)), len(file), demand)
        assert job
        job.callers += 1
        arrival = time.monotonic()
        try:
            with self.gate.admit():
                encoded, waited = await asyncio.shield(job.task)
            reply = Encoded(queue_seconds=min(waited, time.monotonic() - arrival))  # It may have joined the job late.
            reply.MergeFrom(encoded)
            return reply
        except PictureError as error:
            self._counts["images_refused"] += 1
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            job.callers -= 1
            if not job.callers:
                job.task.cancel()
                del self._jobs[digest]

    @asynccontextmanager
    async def lend(self, opening: LeaseMessage.Open, offer: Offer) -> AsyncIterator[Loan]:
        """Offer an embedding's blocks, and keep them from eviction until the `with` ends."""
        if not (entry := self.cache.find(opening.image)):
            raise TransferError(f"{self.id} no longer has the image")
        (first,) = opening.first_blocks
        end = first + opening.blocks
        entry.holders += 1
        self.cache.note_progress(entry, time.monotonic())
        try:
            await offer(LeaseEvent(blocks=entry.blocks[first:end]))
            yield Loan(time.monotonic())
        finally:
            entry.holders -= 1
            if end >= len(entry.blocks):
                entry.awaited_until = 0
            self._batcher.wake()

    async def _encode(self, digest: bytes, file: bytes, demand: Demand) -> tuple[Encoded, float]:
        """Encode an image. Also returns the seconds that it spent in queues."""
        # The header is read at once, so that a bad one is refused without waiting for other images.
        picture = await asyncio.to_thread(open_picture, file)
        arrival = time.monotonic()

        def decode() -> tuple[float, Patches]:
            return time.monotonic() - arrival, self.runner.tower.prepare(decode_picture(picture))

        async with self._preparing:
            waited, patches = await asyncio.wrap_future(self._decoders.submit(decode))
            picture.close()
            _, rows, columns = patches.grid
            encoded = Encoded(digest=digest, text=patches.text, rows=rows, columns=columns)
            waited += await self._batcher.encode(encoded, patches, demand)
        return encoded, waited

    def _digest(self, key: bytes) -> bytes:
        return hashlib.sha256(self._digest_prefix + key).digest()

    def _queued_bytes(self) -> int:
        return sum(job.file_bytes for job in self._jobs.values())
