"""The receiving side of a KV hand-off (KV transfer): a pull under a lease. ekiden/worker/lender.py lends."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import grpc

from ekiden.core.rpc import cancelled_by_grpc
from ekiden.kv_transfer import lease
from ekiden.kv_transfer.transport import Read, RemotePool, TransferError, Transport
from ekiden.protos.internal_pb2 import LeaseEvent, LeaseMessage
from ekiden.protos.internal_pb2_grpc import LenderStub

log = logging.getLogger(__name__)

STALL_SECONDS = 10.0
GIVE_UP_SECONDS = 60.0


class LenderDrainingError(TransferError):
    """The lender refused the lease because it is draining."""


@dataclass(eq=False)
class Peer:
    """A paired process that lends blocks. A restarted worker is a new peer."""

    stub: LenderStub
    pools: Sequence[RemotePool]  # One for each of its TP ranks.
    handoffs: set["Handoff"] = field(default_factory=set)


class Received(NamedTuple):
    cached_tokens: int
    seconds_since_computed: float  # Includes the confirmation's latency, taken as half of the round trip.
    computing_seconds: float


class Handoff:
    """One transfer from a peer.

    Leaving its `async with` waits until nothing can write to the target blocks, even when cancelled.
    """

    def __init__(self, transport: Transport, peer: Peer) -> None:
        self._transport, self._peer = transport, peer
        self._read: Read | None = None

    async def __aenter__(self) -> Self:
        self._peer.handoffs.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._read and not self._read.ended:
            if time.monotonic() - self._read.started > GIVE_UP_SECONDS:
                log.critical(
                    "a read from %s never ended, so its blocks can never be reused; exiting", self._peer.pools[0].agent
                )
                os._exit(1)
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)
        self._peer.handoffs.remove(self)

    async def pull(
        self, opening: LeaseMessage.Open, targets: Sequence[Sequence[int]], zeroed: Callable[[], Awaitable[object]]
    ) -> Received:
        """Fill each cache group's `targets` as the lender offers blocks. They are valid only if this returns."""
        release = asyncio.Event()
        call = self._peer.stub.Lease(lease.keep(opening, release))
        try:
            unfilled = list(targets)
            while any(unfilled):
                offer = await _next_event(call)
                sources, group = list(offer.blocks), offer.group
                await zeroed()
                seconds = await self.read(sources, unfilled[group][: len(sources)], group)
                self._transport.read_seconds += seconds
                self._transport.received_bytes += len(sources) * self._transport.block_bytes[group]
                unfilled[group] = unfilled[group][len(sources) :]
            release.set()
            released_at = time.monotonic()
            event = await _next_event(call)
            if not event.HasField("confirmation"):
                raise TransferError("the lender did not confirm that it held the blocks")
            confirmation, one_way_seconds = event.confirmation, (time.monotonic() - released_at) / 2
            return Received(
                confirmation.cached_tokens,
                confirmation.seconds_since_computed + one_way_seconds,
                confirmation.computing_seconds,
            )
        finally:
            call.cancel()

    async def read(self, sources: Sequence[int], targets: Sequence[int], group: int = 0) -> float:
        """Copy the peer's `sources` into the local `targets`, and return the seconds that it took."""
        self._read = self._transport.read(self._peer.pools, sources, targets, group)
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._read.wait()
        except TimeoutError:
            raise TransferError(f"a read has stalled for {STALL_SECONDS:.0f} s") from None
        return time.monotonic() - self._read.started


async def _next_event(call: "grpc.aio.StreamStreamCall[LeaseMessage, LeaseEvent]") -> LeaseEvent:
    try:
        event = await call.read()
    except grpc.aio.AioRpcError as error:
        error_type = LenderDrainingError if error.code() is grpc.StatusCode.ABORTED else TransferError
        raise error_type(f"the lease ended: {error.details()}") from None
    except asyncio.CancelledError:
        if not cancelled_by_grpc():
            raise
        raise TransferError("the lease ended: its call broke") from None
    if not isinstance(event, LeaseEvent):
        raise TransferError("the lease ended early")
    return event
