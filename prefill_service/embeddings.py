"""Pulls image embeddings from encoders, a chunk at a time, with the same lease protocol as the KV hand-off."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.images import PromptImage
from ekiden.core.tracing import about
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.handoff import Handoff
from ekiden.kv_transfer.peers import Peers
from ekiden.kv_transfer.transport import TransferError, Transport
from ekiden.prefill_service.pages import EmbeddingPages
from ekiden.protos.internal_pb2 import LeaseMessage, Trace
from ekiden.scheduler.sequence import Sequence, State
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
        self._engine, self._loop, self.fingerprint = engine, loop, fingerprint
        self.pages = EmbeddingPages(engine.plan.budget.embedding_pool_bytes // transport.block_bytes[0])
        self.peers = Peers(transport, fingerprint, on_link_change)
        self._counts = Counter(embedding_pages_received=0, embedding_pulls_failed=0)

    @property
    def counts(self) -> dict[str, int]:
        return {**self._counts, "embedding_pages_held": self.pages.total - len(self.pages.free)}

    async def feed(self, sequence: Sequence, trace: Trace) -> None:
        """Supply chunked prefill with the sequence's image embeddings, as many pages at a time as the pool has free."""
        await self._loop.until(sequence, lambda: sequence.state is State.RUNNING)
        remaining = [page for page in _list_pages(sequence.images) if page.positions[-1] >= sequence.cached]
        while remaining:
            async with self.pages.take(len(remaining), sequence.arrival) as targets:
                chunk, remaining = remaining[: len(targets)], remaining[len(targets) :]
                await self._pull(chunk, targets, trace)
                rows = {
                    position: target * PAGE_TOKENS + offset
                    for page, target in zip(chunk, targets, strict=True)
                    for offset, position in enumerate(page.positions)
                }
                with self._loop.embed(sequence, rows, remaining[0].positions[0] if remaining else sequence.images_end):
                    # Being scheduled is enough: the pages' next user zeroes them, which waits for the steps in flight.
                    await self._loop.until(sequence, lambda: sequence.scheduled > chunk[-1].positions[-1])  # noqa: B023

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
        except* TransferError as failures:
            log.warning("an image's embedding could not be pulled: %s", failures.exceptions[0], extra=about(trace))
            self._counts["embedding_pulls_failed"] += 1
            raise TransferError(f"an image's embedding could not be pulled: {failures.exceptions[0]}") from None
        self._counts["embedding_pages_received"] += len(targets)

    async def _pull_image(
        self, address: str, opening: LeaseMessage.Open, targets: tuple[int, ...], zeroed: Awaitable[object]
    ) -> None:
        async with self.peers.use(opening.lender, address) as link, Handoff(link) as handoff:
            await handoff.pull(opening, [targets], partial(asyncio.shield, zeroed))


def _list_pages(images: tuple[PromptImage, ...]) -> list[_Page]:
    return [
        _Page(image, start // PAGE_TOKENS, positions[start : start + PAGE_TOKENS])
        for image, positions in ((image, image.positions()) for image in images)
        for start in range(0, len(positions), PAGE_TOKENS)
    ]
