"""A request that was present at two deaths may be their cause. It next runs alone, so a third death names it."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar

import grpc

from ekiden.core.rpc import cancelled_by_grpc
from ekiden.core.tracing import Span, about
from ekiden.kv_transfer import lease
from ekiden.protos.internal_pb2 import LeaseMessage
from ekiden.router.fleet.links import WorkerLink
from ekiden.router.fleet.waiting import RETRY_SECONDS
from ekiden.router.metrics import Metrics

log = logging.getLogger(__name__)

DEATHS_BEFORE_TRIAL = 2
_Workers = TypeVar("_Workers", bound=Iterable[WorkerLink | None])


class Quarantine:
    """One at a time, so that many suspects of one bad host keep only one worker from the others."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._turn = metrics, asyncio.Lock()

    @asynccontextmanager
    async def alone(self, choose: Callable[[], Awaitable[_Workers]], span: Span) -> AsyncIterator[tuple[_Workers, str]]:
        """Gives workers that have put all other work aside, and the ticket with which they take any."""
        while True:
            await choose()  # Each waits for a worker by itself, and holds up no other suspect.
            async with self._turn, AsyncExitStack() as held:
                if reserved := await self._try_to_reserve(choose, ticket := secrets.token_hex(8), held):
                    self._metrics.quarantine.inc()
                    ids, seen = " and ".join(link.id for link in filter(None, reserved)), DEATHS_BEFORE_TRIAL
                    log.warning(
                        "a request has seen %d workers die, and runs alone on %s", seen, ids, extra=about(span.trace)
                    )
                    span.note("alone", workers=ids)
                    yield reserved, ticket
                    return
            await asyncio.sleep(RETRY_SECONDS)

    async def _try_to_reserve(
        self, choose: Callable[[], Awaitable[_Workers]], ticket: str, held: AsyncExitStack
    ) -> _Workers | None:
        try:
            async with asyncio.timeout(RETRY_SECONDS):
                workers = await choose()
            for link in filter(None, workers):
                if not await held.enter_async_context(self._reserve(link, ticket)):
                    return None
        except (TimeoutError, grpc.aio.UsageError):  # The second means that a worker has left since it was chosen.
            return None
        return workers

    @asynccontextmanager
    async def _reserve(self, link: WorkerLink, ticket: str) -> AsyncIterator[bool]:
        opening = LeaseMessage.Open(lender=link.id, ticket=ticket)
        call = link.stub.Reserve(lease.keep(opening, asyncio.Event()))
        self._metrics.reserved.labels(link.id).set(1)
        granted = False
        try:
            try:
                granted = await call.read() is not grpc.aio.EOF
            except (grpc.aio.AioRpcError, asyncio.CancelledError):
                if not cancelled_by_grpc():
                    raise
            yield granted
        finally:
            call.cancel()
            self._metrics.reserved.remove(link.id)
            with suppress(TimeoutError):  # Or the next suspect would have another worker emptied.
                async with asyncio.timeout(RETRY_SECONDS):
                    while granted and link.status.reserved:  # noqa: ASYNC110
                        await asyncio.sleep(0.002)
