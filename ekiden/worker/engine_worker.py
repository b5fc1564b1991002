"""What prefill and decode share: the engine, driven from the event loop, and the lending of its cache."""

import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Self

from ekiden.cache.layout import PAGE_TOKENS, CacheKind
from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.engine.engine import Engine
from ekiden.engine.plan import Plan
from ekiden.kv_transfer.handoff import EvictedError
from ekiden.kv_transfer.peers import Peers
from ekiden.kv_transfer.transport import Relay, Transport
from ekiden.models.tensor_files import digest_weights
from ekiden.protos.internal_pb2 import LeaseEvent, LeaseMessage, Matched, Pace, Prefix, WorkerStatus
from ekiden.worker.embeddings import Embeddings
from ekiden.worker.engine_loop import EngineLoop
from ekiden.worker.lender import Lender, Loan, Offer
from ekiden.worker.options import WorkerOptions
from ekiden.worker.puller import Puller
from ekiden.worker.worker import Context, Work

log = logging.getLogger(__name__)


class EngineWorker(Lender):
    def __init__(self, checkpoint: Checkpoint, engine: Engine, weights_digest: str) -> None:
        self.engine, pool = engine, engine.runner.storage
        super().__init__(checkpoint, engine.plan, weights_digest, engine.numerics, pool, self.relay("storage"))
        self.fingerprint["--tp-slices"] = str(engine.plan.ranks.slices)
        self.fingerprint["--enable-expert-parallel"] = str(engine.plan.ranks.expert_parallel)
        if engine.plan.budget.slots:  # Both sides must agree on whether SSM snapshots are handed off.
            self.fingerprint["snapshots"] = str(engine.plan.prefix_cache)
        if engine.followers:
            self.drain_requested = engine.followers.drain_requested
        self.loop = EngineLoop(engine)
        self.peers = Peers(self.transport, self.fingerprint, self.announce)
        self.puller = Puller(engine, self.loop, self.peers)
        self.embeddings = None
        if storage := engine.runner.embeddings:
            transport = Transport(f"{self.id}-embeddings", storage, relay=self.relay("embeddings"))
            fingerprint = self.embedding_fingerprint(storage.layout)
            self.embeddings = Embeddings(engine, self.loop, transport, fingerprint, self.announce)

    @classmethod
    def load(cls, options: WorkerOptions) -> Self:
        assert isinstance(options.plan, Plan)
        engine = Engine(options.checkpoint, options.plan, options.shared, options.slicer_row, options.topology)
        if engine.followers:
            engine.followers.lost.add_done_callback(_exit)
        engine.preload_grammar_tokenizer()
        follower_digests = engine.followers.ask("digest_weights") if engine.followers else []
        weights_digest = options.shared_digest or digest_weights(options.checkpoint)
        for rank, reply in enumerate(follower_digests, 1):
            if (digest := reply.result()) not in (None, weights_digest):
                raise StartupError(f"the host of rank {rank} has the weights {digest}, and the first {weights_digest}")
        return cls(options.checkpoint, engine, weights_digest)

    def relay(self, pool: str) -> Relay | None:
        """Return a function that sends transport commands for the named pool to the TP followers, if there are any."""
        return partial(self.engine.followers.ask, pool=pool) if self.engine.followers else None

    @property
    def busy_since(self) -> float | None:
        return self.loop.busy_since

    def cache_journal(self) -> AbstractContextManager[Callable[[], dict[bytes, bool]]]:
        return self.engine.scheduler.kv_cache.journal()

    def pace(self) -> Pace:
        pace, scheduler = self.engine.pace, self.engine.scheduler
        pace.expire(time.monotonic())
        return Pace(
            step_seconds=pace.step_seconds,
            token_seconds=pace.token_seconds,
            sequences=len(scheduler.sequences),
            prompt_tokens=sum(max(0, sequence.reusable - sequence.computed) for sequence in scheduler.running),
        )

    def tasks(self, access: Access) -> list[Work]:
        return [
            self.loop.run(),
            self.peers.run(access),
            *([self.embeddings.peers.run(access)] if self.embeddings else []),
        ]

    async def Match(self, request: Prefix, context: Context) -> Matched:
        with self.gate.admit():  # So that a draining worker stays for the lease.
            top_scores = request.top_scores if request.HasField("top_scores") else None
            return Matched(tokens=self.engine.scheduler.kv_cache.match(list(request.keys), top_scores) * PAGE_TOKENS)

    @asynccontextmanager
    async def lend(self, opening: LeaseMessage.Open, offer: Offer) -> AsyncIterator[Loan]:
        """Offer cached blocks by their keys, and then any scores. The `with` fails if one was evicted meanwhile."""
        kv_cache, scored = self.engine.scheduler.kv_cache, opening.cached.scored
        try:
            loan = kv_cache.lend([list(group.keys) for group in opening.cached.groups])
            scores = kv_cache.scores.get(scored.keys, scored.top_scores)
        except KeyError:
            raise EvictedError("a block is no longer cached") from None
        for group, on_host, blocks in loan.runs():
            await offer(LeaseEvent(blocks=blocks, group=group, on_host=on_host))
        if opening.cached.HasField("scored"):
            await offer(LeaseEvent(scores=scores))
        yield Loan(time.monotonic())
        if not loan.is_intact:
            raise EvictedError("a block was evicted while it was read")

    def status(self) -> WorkerStatus:
        runner, scheduler = self.engine.runner, self.engine.scheduler
        embedding_bytes = runner.embeddings.memory.nbytes if runner.embeddings else 0
        first, *others = scheduler.kv_cache.groups
        side_pools = {group.kind: group.pool.counts()._asdict() for group in others}
        status = WorkerStatus(
            max_model_len=self.engine.plan.max_model_len,
            tp=self.engine.plan.tp,
            draft=self.engine.plan.draft,
            vocab_size=self.engine.vocab_size,
            pool_bytes=runner.storage.memory.nbytes + embedding_bytes,
            embedding_pool_bytes=embedding_bytes,
            running=len(scheduler.running) + len(scheduler.receiving),
            waiting=len(scheduler.waiting),
            queued_tokens=scheduler.queued_tokens,
            blocks=scheduler.kv_cache.counts()._asdict(),
            window_blocks=side_pools.get(CacheKind.WINDOW),
            slots=side_pools.get(CacheKind.STATE),
            host_blocks=scheduler.kv_cache.counts(on_host=True)._asdict() if first.tiers.host.total else None,
            host_cache_bytes=runner.storage.host_memory.nbytes * self.engine.plan.tp,
            block_bytes=self.engine.plan.budget.layout.block_bytes,
            shared_device=f"{socket.gethostname()}:{runner.time_slicer.path}" if runner.time_slicer else "",
            counts={**self.engine.counts, **self.puller.counts},
        )
        status.MergeFrom(self.peers.status())
        if self.embeddings:
            from_encoders = self.embeddings.status()
            from_encoders.counts["received_bytes"] += status.counts["received_bytes"]
            from_encoders.read_seconds += status.read_seconds
            status.MergeFrom(from_encoders)
        status.MergeFrom(super().status())
        return status


def _exit(lost: Future[str]) -> None:
    """Exit at once when a TP follower is lost, as the device's thread may be waiting for it in a collective."""
    log.critical("%s, so the whole worker ends", lost.result())
    os._exit(1)
