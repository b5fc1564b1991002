"""A lease lasts while its gRPC call is open and its holder shows signs of life. Both of its ends are here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ekiden.protos.internal_pb2 import LeaseMessage

LEASE_SECONDS = 10.0
_SIGNS_PER_LEASE = 5


@asynccontextmanager
async def grant(messages: AsyncIterator[LeaseMessage]) -> AsyncIterator[asyncio.Event]:
    """The lender's end. The event is the holder's release. If the holder is gone, the body gets a TimeoutError."""
    released, clock = asyncio.Event(), asyncio.get_running_loop()

    async def listen(expiry: asyncio.Timeout) -> None:
        async for message in messages:
            if expiry.expired():
                return
            if message.release:
                released.set()
                return
            expiry.reschedule(clock.time() + LEASE_SECONDS)
        if not expiry.expired():
            expiry.reschedule(clock.time())

    async with asyncio.timeout(LEASE_SECONDS) as expiry:
        listening = asyncio.create_task(listen(expiry))
        try:
            yield released
        finally:
            listening.cancel()


async def keep(opening: LeaseMessage.Open, release: asyncio.Event) -> AsyncIterator[LeaseMessage]:
    """The holder's end: the messages that open the lease, keep it, and release it."""
    yield LeaseMessage(open=opening)
    while not release.is_set():
        try:
            async with asyncio.timeout(LEASE_SECONDS / _SIGNS_PER_LEASE):
                await release.wait()
        except TimeoutError:
            yield LeaseMessage()
    yield LeaseMessage(release=True)
