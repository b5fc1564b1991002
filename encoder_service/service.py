"""The encoder service: it decodes images, runs the vision tower once on each, and lends the embeddings to workers."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import takewhile
from typing import Self

import grpc
import PIL.Image

from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.encoder_service.plan import EncoderPlan
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.encoder_service.scheduler import EncoderScheduler
from ekiden.encoder_service.supply import PromptSupply
from ekiden.kv_transfer.handoff import EvictedError
from ekiden.models.tensor_files import digest_weights
from ekiden.protos.internal_pb2 import Keys, LeaseEvent, LeaseMessage, SupplyMessage, WorkerStatus
from ekiden.protos.internal_pb2_grpc import add_EncoderServicer_to_server
from ekiden.worker.lender import Lender, Loan, Offer
from ekiden.worker.options import WorkerOptions
from ekiden.worker.worker import Context, Work

MAX_PROMPTS = 4096


class EncoderService(Lender):
    role = "encoder"

    def __init__(self, checkpoint: Checkpoint, runner: EncoderRunner, weights_digest: str) -> None:
        plan = runner.plan
        super().__init__(checkpoint, plan, weights_digest, runner.numerics, runner.storage)
        self.runner, self.scheduler = runner, EncoderScheduler(runner)
        PIL.Image.init()  # Or the first request would wait for Pillow's plugins to be imported.
        self.fingerprint |= {"max image tokens": str(plan.max_image_tokens), "Pillow": PIL.__version__}
        self.fingerprint["video processor"] = f"{plan.max_video_tokens} tokens, {checkpoint.video_settings_digest}"
        with suppress(PackageNotFoundError):  # Pictures need none.
            self.fingerprint["PyAV"] = version("av")
        self._digest_prefix = json.dumps(self.fingerprint, sort_keys=True).encode()
        self._num_prompts = 0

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
        return self.scheduler.batcher.busy_since

    def add_to(self, server: grpc.aio.Server) -> None:
        super().add_to(server)
        add_EncoderServicer_to_server(self, server)

    def tasks(self, access: Access) -> list[Work]:
        return [self.scheduler.run(), self.scheduler.batcher.run()]

    def status(self) -> WorkerStatus:
        graphs, pool_bytes = self.runner.graphs.statistics, self.runner.storage.memory.nbytes
        graph_counts = {"graph_hits": graphs.hits, "graph_misses": graphs.misses, "graphs_captured": graphs.graphs}
        batcher, fallbacks = self.scheduler.batcher, {"matmul_fallbacks": len(self.runner.fallbacks)}
        status = WorkerStatus(
            max_model_len=self.runner.plan.budget.kv_tokens,
            tp=1,
            embedding_fingerprint=self.pairing_fingerprint,
            pool_bytes=pool_bytes,
            embedding_pool_bytes=pool_bytes,
            running=batcher.running,
            waiting=self.scheduler.num_unfinished - batcher.running,
            blocks=self.scheduler.block_counts()._asdict(),
            counts={**self.scheduler.counts, **batcher.counts, **graph_counts, **fallbacks},
            graph_budgets=graphs.budgets,
            graph_hit_rate=graphs.hit_rate,
        )
        status.MergeFrom(super().status())
        return status

    async def Supply(self, messages: AsyncIterator[SupplyMessage], context: Context) -> None:
        """Tell a router the layouts of a prompt's images, and encode those that come to be wanted."""
        if not (offer := await anext(messages, None)):
            return
        if self.gate.draining:
            await context.abort(grpc.StatusCode.ABORTED, f"{self.id} takes no work now")
        if self._num_prompts >= MAX_PROMPTS:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many prompts wait for their images")
        supply = PromptSupply(offer, self.runner.tower.fit, self._digest_prefix)
        self._num_prompts += 1
        try:
            with self.gate.admit(), self.tracer.span("encode", offer.trace) as span, self.scheduler.offered(supply):
                span.attributes["images"] = len(supply.images)
                async with asyncio.TaskGroup() as group:
                    reading = group.create_task(self._read(messages, supply))
                    while event := await supply.events.get():
                        await context.write(event)
                    reading.cancel()
        finally:
            self._num_prompts -= 1

    async def Hold(self, request: Keys, context: Context) -> None:
        with self.gate.admit(), self.scheduler.held(request.keys[0]):
            if not await self.scheduler.await_cached(request.keys[0]):
                await context.abort(grpc.StatusCode.NOT_FOUND, f"no router offers {self.id} the image")
            await context.write(Keys(keys=takewhile(self.scheduler.cache.__contains__, request.keys)))
            await asyncio.Event().wait()

    @asynccontextmanager
    async def lend(self, opening: LeaseMessage.Open, offer: Offer) -> AsyncIterator[Loan]:
        """Offer an embedding's blocks, and keep them from eviction until the `with` ends."""
        if opening.image not in self.scheduler.cache:
            raise EvictedError(f"{self.id} no longer has the image")
        blocks, (first,) = self.scheduler.cache.use(opening.image), opening.first_blocks
        with self.scheduler.held(opening.image):
            await offer(LeaseEvent(blocks=blocks[first : first + opening.blocks]))
            yield Loan(time.monotonic())
            if first + opening.blocks >= len(blocks):
                self.scheduler.note_pulled(opening.image)

    async def _read(self, messages: AsyncIterator[SupplyMessage], supply: PromptSupply) -> None:
        async for message in messages:
            if message.want:
                self.scheduler.want(supply, message.image)
            else:
                supply.receive(message.image, message.file, message.continues)
        supply.close()
