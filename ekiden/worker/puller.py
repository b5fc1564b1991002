"""Pulls a prompt's prefix from a peer that has it cached. Whatever goes wrong, the prefix is computed instead."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import grpc

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.core.tracing import about
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.handoff import EvictedError, Handoff, SlowLinkError
from ekiden.kv_transfer.peers import Peers
from ekiden.kv_transfer.transport import TransferError
from ekiden.protos.internal_pb2 import Holder, Keys, LeaseMessage, Prefix, Trace
from ekiden.scheduler.sequence import Sequence, Source, State
from ekiden.worker.engine_loop import EngineLoop

log = logging.getLogger(__name__)

_MATCH_SECONDS = 5


class Puller:
    def __init__(self, engine: Engine, loop: EngineLoop, peers: Peers) -> None:
        self._engine, self._kv_cache, self._loop, self._peers = engine, engine.scheduler.kv_cache, loop, peers
        self._tasks: set[asyncio.Task[None]] = set()
        self.counts = Counter(pulls=0, pulls_failed=0, pulls_evicted=0, pulls_too_slow=0, pulled_tokens=0)

    @asynccontextmanager
    async def pulling(self, sequence: Sequence, holder: Holder, trace: Trace) -> AsyncIterator[None]:
        """Let the scheduler pull from the holder for a sequence that it gets during the `with`."""
        if not (holder.tokens and await self._ask(sequence, holder, trace)):
            yield
            return
        # It may outlast the sequence: a read cannot be aborted, and its blocks stay held until it has ended.
        self._tasks.add(task := asyncio.create_task(self._pull_when_admitted(sequence, holder, trace)))
        task.add_done_callback(partial(self._release, sequence))
        try:
            yield
        finally:
            task.cancel()

    def _release(self, sequence: Sequence, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if pull := _peer_pull(sequence):
            self._loop.remove(pull)

    async def _ask(self, sequence: Sequence, holder: Holder, trace: Trace) -> bool:
        """Ask the holder how much it has, which the router knows only roughly. Returns whether a pull may follow."""
        if not self._engine.plan.prefix_cache:
            return False
        keys = sequence.keys(sequence.reusable // PAGE_TOKENS, PAGE_TOKENS)
        if holder.tokens <= self._kv_cache.match(keys, sequence.top_scores) * PAGE_TOKENS:
            return False
        prefix = Prefix(keys=keys, top_scores=sequence.top_scores)
        try:
            async with asyncio.timeout(_MATCH_SECONDS), self._peers.use(holder.id, holder.address) as link:
                sequence.peer_tokens = (await link.stub.Match(prefix)).tokens
        except (TimeoutError, TransferError, grpc.RpcError, grpc.aio.UsageError, asyncio.CancelledError) as error:
            if not cancelled_by_grpc():
                raise
            self._note_failure(holder, error if isinstance(error, TransferError) else "it does not answer", trace)
        return sequence.peer_tokens > 0  # The scheduler may want even a short one, once this worker's own is evicted.

    async def _pull_when_admitted(self, sequence: Sequence, holder: Holder, trace: Trace) -> None:
        await self._loop.until(sequence, lambda: bool(_peer_pull(sequence)) or sequence.state is not State.WAITING)
        if not (pull := _peer_pull(sequence)):
            return
        (_, targets), tokens = self._kv_cache.missing_blocks(pull), pull.reusable - pull.cached
        groups, scored = [Keys(keys=keys) for keys in self._kv_cache.missing_keys(pull)], _scored_prefix(sequence, pull)
        cached = LeaseMessage.Cached(groups=groups, scored=scored)
        opening = LeaseMessage.Open(lender=holder.id, blocks=sum(map(len, targets)), cached=cached, trace=trace)
        try:
            async with (
                self._peers.use(holder.id, holder.address) as link,
                Handoff(link, self._engine.pace.patience(tokens)) as handoff,
            ):
                with self._loop.receiving(pull):
                    zeroed = partial(self._loop.until, pull, lambda: pull.zeroed)
                    received = await handoff.pull(opening, targets, zeroed)
        except EvictedError:  # A miss, as from any full cache, and no fault.
            log.info("a prefix is computed, as %s has just evicted it", holder.id, extra=about(trace))
            self.counts["pulls_evicted"] += 1
        except SlowLinkError:
            self.counts["pulls_too_slow"] += 1
        except TransferError as error:
            self._note_failure(holder, error, trace)
        else:
            if scored:
                self._kv_cache.scores.put(scored.keys, scored.top_scores, received.scores)
            self._loop.received(pull)
            self._loop.remove(pull)
            self.counts.update(pulls=1, pulled_tokens=tokens)

    def _note_failure(self, holder: Holder, reason: object, trace: Trace) -> None:
        log.warning("a prefix is computed, as it cannot be pulled from %s: %s", holder.id, reason, extra=about(trace))
        self.counts["pulls_failed"] += 1


def _scored_prefix(sequence: Sequence, pull: Sequence) -> Prefix | None:
    """The blocks whose scores the sequence needs to go on from its pull's end: the next block's first is among them."""
    if sequence.top_scores is None:
        return None
    return Prefix(keys=sequence.keys(pull.reusable // PAGE_TOKENS + 1, PAGE_TOKENS), top_scores=sequence.top_scores)


def _peer_pull(sequence: Sequence) -> Sequence | None:
    return sequence.pulls.get(Source.PEER)
