"""The receiving side of every transfer: a pull under a lease. ekiden/worker/lender.py lends."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar, cast

import grpc

from ekiden.core.rpc import cancelled_by_grpc
from ekiden.kv_transfer import lease
from ekiden.kv_transfer.link import Link
from ekiden.kv_transfer.transport import Piece, Read, TransferError
from ekiden.protos.internal_pb2 import LeaseMessage

log = logging.getLogger(__name__)

GIVE_UP_SECONDS = 60.0
_Reply = TypeVar("_Reply")


class LenderDrainingError(TransferError):
    """The lender refused the lease because it is draining."""


class NonFiniteScoresError(TransferError):
    """The prompt that the lender was to score has logits that are NaN or infinite, as it would have anywhere."""


class EvictedError(TransferError):
    """The lender needed the room of a cached block that it was to lend."""


class SlowLinkError(TransferError):
    """The link works, but the rest of the blocks would take it too long."""


_ERRORS = {
    grpc.StatusCode.ABORTED: LenderDrainingError,
    grpc.StatusCode.OUT_OF_RANGE: NonFiniteScoresError,
    grpc.StatusCode.DATA_LOSS: EvictedError,
}


class Received(NamedTuple):
    cached_tokens: int = 0
    seconds_since_computed: float = 0.0  # Includes the confirmation's latency, taken as half of the round trip.
    computing_seconds: float = 0.0
    scores: Sequence[bytes] = ()
    queue_seconds: float = 0.0  # For which the prompt waited at the lender.


class Handoff:
    """One transfer over a link. It gives up once the rest would take more than `patience` seconds.

    Leaving its `async with` waits until nothing can write to the target blocks, even when cancelled.
    """

    def __init__(self, link: Link, patience: float = math.inf) -> None:
        self._link, self._patience = link, patience
        self._last_read: Read | None = None
        self._bytes_left = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._last_read and not self._last_read.ended:
            if time.monotonic() - self._last_read.started > GIVE_UP_SECONDS:
                log.critical("a read from %s never ended, so its blocks can never be reused; exiting", self._link.peer)
                os._exit(1)
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    async def pull(
        self, opening: LeaseMessage.Open, targets: Sequence[Sequence[int]], zeroed: Callable[[], Awaitable[object]]
    ) -> Received:
        """Fill each cache group's `targets` as the lender offers blocks. They are valid only if this returns."""
        self._bytes_left = sum(len(own) * size for own, size in zip(targets, self._link.block_bytes, strict=True))
        self._check_rate(self._bytes_left)
        release = asyncio.Event()
        call = self._link.stub.Lease(lease.keep(opening, release))
        try:
            unfilled = list(targets)
            while any(unfilled):
                offer = await read_reply(call)
                sources, group = list(offer.blocks), offer.group
                await zeroed()
                await self._read(Piece(sources, unfilled[group][: len(sources)], group, offer.on_host))
                unfilled[group] = unfilled[group][len(sources) :]
            is_scored = opening.prompt.HasField("top_scores") or opening.cached.HasField("scored")
            scores = (await read_reply(call)).scores if is_scored else ()
            await zeroed()
            release.set()
            released_at = time.monotonic()
            event = await read_reply(call)
            if not event.HasField("confirmation"):
                raise TransferError("the lender did not confirm that it held the blocks")
            confirmation, one_way_seconds = event.confirmation, (time.monotonic() - released_at) / 2
            return Received(
                confirmation.cached_tokens,
                confirmation.seconds_since_computed + one_way_seconds,
                confirmation.computing_seconds,
                scores,
            )
        finally:
            call.cancel()

    async def _read(self, blocks: Piece) -> None:
        def note_start(read: Read) -> None:
            self._last_read = read

        done, total = 0, len(blocks.sources) * self._link.block_bytes[blocks.group]
        while done < total:
            # Later blocks may lie on the device again.
            self._check_rate(total - done if blocks.from_host else self._bytes_left, blocks.from_host)
            size = await self._link.read_next(blocks, done, note_start)
            done, self._bytes_left = done + size, self._bytes_left - size

    def _check_rate(self, size: int, from_host: bool = False) -> None:
        if (rate := self._link.rate(from_host)) and size / rate > self._patience:
            raise SlowLinkError(f"the link to {self._link.peer} reads only {rate / 1e6:.3g} MB/s")


async def read_reply(call: "grpc.aio.StreamStreamCall[Any, _Reply] | grpc.aio.UnaryStreamCall[Any, _Reply]") -> _Reply:
    """Read a lender's next message, or raise a TransferError."""
    try:
        event = await call.read()
    except grpc.aio.AioRpcError as error:
        raise _ERRORS.get(error.code(), TransferError)(f"the lease ended: {error.details()}") from None
    except asyncio.CancelledError:
        if not cancelled_by_grpc():
            raise
        raise TransferError("the lease ended: its call broke") from None
    if event is grpc.aio.EOF:
        raise TransferError("the lease ended early")
    return cast(_Reply, event)
