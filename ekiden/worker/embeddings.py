"""Pulls image embeddings from encoders, a chunk at a time, with the same lease protocol as the KV hand-off."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import groupby, takewhile
from typing import NamedTuple

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.images import PromptImage
from ekiden.core.tracing import about
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.handoff import EvictedError, Handoff, read_reply
from ekiden.kv_transfer.peers import Peers
from ekiden.kv_transfer.transport import TransferError, Transport
from ekiden.protos.internal_pb2 import Keys, LeaseMessage, Trace, WorkerStatus
from ekiden.scheduler.sequence import Sequence, State, queue_order
from ekiden.worker.embedding_pages import EmbeddingPages
from ekiden.worker.engine_loop import EngineLoop

log = logging.getLogger(__name__)


class _Page(NamedTuple):
    image: PromptImage
    number: int
    positions: list[int]


class Embeddings:
    def __init__(
        self,
        engine: Engine,
        loop: EngineLoop,
        transport: Transport,
        fingerprint: Mapping[str, str],
        on_link_change: Callable[[], None],
    ) -> None:
        self._engine, self._loop, self._fingerprint = engine, loop, fingerprint
        self.pages = EmbeddingPages(engine.plan.budget.embedding_pool_bytes // transport.block_bytes[0])
        self.peers = Peers(transport, fingerprint, on_link_change)
        self._counts = Counter(embedding_pages_received=0, embedding_pulls_failed=0)

    def status(self) -> WorkerStatus:
        status = self.peers.status()
        status.counts.update(self._counts, embedding_pages_held=self.pages.total - len(self.pages.free))
        status.embedding_fingerprint.update(self._fingerprint)
        return status

    async def feed(self, sequence: Sequence, trace: Trace) -> None:
        """Supply chunked prefill with the sequence's embeddings as they are encoded, or raise a TransferError."""
        await self._loop.until(sequence, lambda: sequence.state in (State.RUNNING, State.ENDED))
        remaining = _list_pages(sequence.images, sequence.scheduled)
        try:
            while remaining and sequence.state is State.RUNNING:
                async with self._hold(remaining[: self.pages.total]) as num_ready:
                    # Only the first image is held. A later one that has been evicted meanwhile is encoded again.
                    with suppress(EvictedError):
                        del remaining[: await self._feed_chunk(sequence, remaining, num_ready, trace)]
        except TransferError as error:
            log.warning("an image's embedding could not be pulled: %s", error, extra=about(trace))
            self._counts["embedding_pulls_failed"] += 1
            raise TransferError(f"an image's embedding could not be pulled: {error}") from None

    @asynccontextmanager
    async def _hold(self, pages: list[_Page]) -> AsyncIterator[int]:
        """Wait for the first page's image and keep it at its encoder. Gives how many leading pages are there."""
        first = pages[0].image
        pages = list(takewhile(lambda page: page.image.encoder == first.encoder, pages))
        async with self.peers.use(first.encoder, first.encoder_address) as link:
            call = link.stub.Hold(Keys(keys=[page.image.digest for page in pages]))
            try:
                yield len((await read_reply(call)).keys)
            finally:
                call.cancel()

    async def _feed_chunk(self, sequence: Sequence, pages: list[_Page], most: int, trace: Trace) -> int:
        """Pull as many of the pages as the pool has room for, and have them scheduled. Returns their count."""
        counts = range(1, most + 1)
        ends = [end for end in counts if not sequence.whole_images or end == len(pages) or not pages[end].number]
        if not ends:
            raise TransferError("it has more tokens than this model's images may have")
        async with self.pages.take(ends[-1], queue_order(sequence), least=ends[0]) as held:
            targets = held[: max(end for end in ends if end <= len(held))]
            chunk, following = pages[: len(targets)], pages[len(targets) :]
            await self._pull(chunk, targets, trace)
            rows = {
                position: target * PAGE_TOKENS + offset
                for page, target in zip(chunk, targets, strict=True)
                for offset, position in enumerate(page.positions)
            }
            last = chunk[-1].positions[-1]
            with self._loop.embed(sequence, rows, following[0].positions[0] if following else sequence.images_end):
                # Being scheduled is enough: the pages' next user zeroes them, which waits for the steps in flight.
                await self._loop.until(sequence, lambda: sequence.scheduled > last or sequence.state is State.ENDED)
        return len(chunk)

    async def _pull(self, chunk: list[_Page], targets: list[int], trace: Trace) -> None:
        """Zero the `targets`, and fill them with the chunk's pages under one lease for each image."""
        zeroed = asyncio.wrap_future(self._engine.zero_embeddings(targets))
        try:
            async with asyncio.TaskGroup() as group:
                for image, pairs in groupby(zip(chunk, targets, strict=True), lambda pair: pair[0].image):
                    pages, image_targets = zip(*pairs, strict=True)
                    opening = LeaseMessage.Open(
                        lender=image.encoder,
                        first_blocks=[pages[0].number],
                        blocks=len(image_targets),
                        image=image.digest,
                        trace=trace,
                    )
                    group.create_task(self._pull_image(image.encoder_address, opening, image_targets, zeroed))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._counts["embedding_pages_received"] += len(targets)

    async def _pull_image(
        self, address: str, opening: LeaseMessage.Open, targets: tuple[int, ...], zeroed: Awaitable[object]
    ) -> None:
        async with self.peers.use(opening.lender, address) as link, Handoff(link) as handoff:
            await handoff.pull(opening, [targets], partial(asyncio.shield, zeroed))


def _list_pages(images: tuple[PromptImage, ...], computed: int) -> list[_Page]:
    """List the embeddings' pages that reach past the computed tokens."""
    pages = (
        _Page(image, start // PAGE_TOKENS, positions[start : start + PAGE_TOKENS])
        for image, positions in ((image, image.positions()) for image in images if image.end > computed)
        for start in range(0, len(positions), PAGE_TOKENS)
    )
    return [page for page in pages if page.positions[-1] >= computed]
