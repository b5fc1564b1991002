"""What prefill and decode share: the engine, driven from the event loop."""

import logging
import os
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Self

from ekiden.cache.layout import CacheKind
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.membership import Membership
from ekiden.engine.engine import Engine
from ekiden.engine.plan import Plan
from ekiden.kv_transfer.transport import Relay, Transport
from ekiden.models.tensor_files import digest_weights
from ekiden.protos.internal_pb2 import WorkerStatus
from ekiden.worker.engine_loop import EngineLoop
from ekiden.worker.options import WorkerOptions
from ekiden.worker.worker import Work, Worker

log = logging.getLogger(__name__)


class EngineWorker(Worker):
    def __init__(self, checkpoint: Checkpoint, engine: Engine, weights_digest: str) -> None:
        self.engine, pool = engine, engine.runner.storage
        super().__init__(checkpoint, engine.plan, weights_digest, engine.numerics, pool, self.relay("storage"))
        self.fingerprint["tp"] = str(engine.plan.tp)
        if engine.plan.budget.slots:  # Both sides must agree on whether SSM snapshots are handed off.
            self.fingerprint["snapshots"] = str(engine.plan.prefix_cache)
        self.loop = EngineLoop(engine)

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

    def cache_journal(self) -> AbstractContextManager[dict[bytes, bool]]:
        return self.engine.scheduler.kv_cache.groups[0].pool.journal()

    def tasks(self, membership: Membership) -> list[Work]:
        return [self.loop.run()]

    def status(self) -> WorkerStatus:
        runner, scheduler = self.engine.runner, self.engine.scheduler
        embedding_bytes = runner.embeddings.memory.nbytes if runner.embeddings else 0
        first, *others = scheduler.kv_cache.groups
        side_pools = {group.kind: group.pool.counts()._asdict() for group in others}
        status = WorkerStatus(
            max_model_len=self.engine.plan.max_model_len,
            tp=self.engine.plan.tp,
            vocab_size=self.engine.vocab_size,
            pool_bytes=runner.storage.memory.nbytes + embedding_bytes,
            embedding_pool_bytes=embedding_bytes,
            running=len(scheduler.running) + len(scheduler.receiving),
            waiting=len(scheduler.waiting),
            queued_tokens=scheduler.queued_tokens,
            blocks=first.pool.counts()._asdict(),
            window_blocks=side_pools.get(CacheKind.WINDOW),
            slots=side_pools.get(CacheKind.STATE),
            counts=self.engine.counts,
        )
        status.MergeFrom(super().status())
        return status


def transfer_status(transport: Transport) -> WorkerStatus:
    """Return a status that holds only the transport's counters."""
    return WorkerStatus(counts={"received_bytes": transport.received_bytes}, read_seconds=transport.read_seconds)


def _exit(lost: Future[str]) -> None:
    """Exit at once when a TP follower is lost, as the device's thread may be waiting for it in a collective."""
    log.critical("%s, so the whole worker ends", lost.result())
    os._exit(1)
