"""The prefill service: it computes a prompt's KV cache, and lends it to decode. It never samples a token."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.images import PromptImage
from ekiden.core.membership import Membership, follow
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.transport import TransferError, Transport
from ekiden.prefill_service.embeddings import Embeddings
from ekiden.protos.internal_pb2 import LeaseMessage, WorkerStatus
from ekiden.scheduler.sequence import Sequence
from ekiden.worker.engine_worker import EngineWorker, transfer_status
from ekiden.worker.lender import Lender, Loan, Offer
from ekiden.worker.worker import Work


class PrefillService(EngineWorker, Lender):
    role = loan_name = "prefill"

    def __init__(self, checkpoint: Checkpoint, engine: Engine, weights_digest: str) -> None:
        super().__init__(checkpoint, engine, weights_digest)
        self.embeddings = None
        if storage := engine.runner.embeddings:
            transport = Transport(f"{self.id}-embeddings", storage, relay=self.relay("embeddings"))
            self.embeddings = Embeddings(
                engine, self.loop, transport, self.embedding_fingerprint(storage.layout), self.announce
            )

    @property
    def load_blocks(self) -> int:
        return self.engine.plan.budget.layout.blocks_for(self.engine.scheduler.queued_tokens)

    def tasks(self, membership: Membership) -> list[Work]:
        encoders = [follow(membership, "encoder", self.embeddings.peers.attend)] if self.embeddings else []
        return [*super().tasks(membership), *encoders]

    def status(self) -> WorkerStatus:
        status = super().status()
        status.MergeFrom(transfer_status(self.embeddings.transport if self.embeddings else self.transport))
        if self.embeddings:
            status.MergeFrom(WorkerStatus(counts=self.embeddings.counts, links=self.embeddings.peers.links.values()))
        return status

    @asynccontextmanager
    async def lend(self, opening: LeaseMessage.Open, offer: Offer) -> AsyncIterator[Loan]:
        """Schedule the prompt, offer its blocks for the KV hand-off, and hold them during the `with`."""
        prompt = opening.prompt
        if len(prompt.tokens) > self.engine.plan.max_model_len:
            raise TransferError("the prompt does not fit into this worker's pool")
        sequence = Sequence(
            list(prompt.tokens),
            len(prompt.tokens),
            cache_salt=prompt.cache_salt,
            arrival=time.monotonic() - prompt.age_seconds,
            images=tuple(map(PromptImage.from_proto, prompt.images)),
            priority=prompt.priority,
        )
        with self.loop.hold(sequence):
            try:
                async with asyncio.TaskGroup() as group:
                    if self.embeddings and sequence.images:
                        group.create_task(self.embeddings.feed(sequence, opening.trace))
                    computed_at = await self._offer_blocks(sequence, opening, offer)
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            yield Loan(computed_at, sequence.cached, computed_at - sequence.started)

    async def _offer_blocks(self, sequence: Sequence, opening: LeaseMessage.Open, offer: Offer) -> float:
        """Offer each block once the device has finished it. Returns the time at which it finished the last."""
        starts, num_left, computed_at = list(opening.first_blocks), opening.blocks, time.monotonic()
        final_blocks = partial(self.engine.scheduler.kv_cache.final_blocks, sequence, starts)
        while num_left > 0:
            await self.loop.until(sequence, lambda: any(final_blocks()))
            computed_at = time.monotonic()
            for group, blocks in enumerate(final_blocks()):
                if blocks:
                    starts[group] += len(blocks)
                    num_left -= len(blocks)
                    await offer(blocks, group)
        return computed_at
