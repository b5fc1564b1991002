"""Both ends of a lease, which lasts while its gRPC call is open and its holder sends heartbeats."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ekiden.protos.internal_pb2 import LeaseMessage

LEASE_SECONDS = 10.0
_HEARTBEATS_PER_LEASE = 5


@asynccontextmanager
async def grant(messages: AsyncIterator[LeaseMessage]) -> AsyncIterator[asyncio.Event]:
    """Grant a lease, and yield an event that is set on its release.

    If the holder is gone, the body is cancelled and the `with` raises TimeoutError.
    """
    released, loop = asyncio.Event(), asyncio.get_running_loop()

    async def listen(expiry: asyncio.Timeout) -> None:
        async for message in messages:
            if expiry.expired():
                return
            if message.release:
                released.set()
                return
            expiry.reschedule(loop.time() + LEASE_SECONDS)
        if not expiry.expired():
            expiry.reschedule(loop.time())

    async with asyncio.timeout(LEASE_SECONDS) as expiry:
        listening = asyncio.create_task(listen(expiry))
        try:
            yield released
        finally:
            listening.cancel()


async def keep(opening: LeaseMessage.Open, release: asyncio.Event) -> AsyncIterator[LeaseMessage]:
    """Yield the holder's messages: the opening, heartbeats until `release` is set, and then the release."""
    yield LeaseMessage(open=opening)
    while not release.is_set():
        try:
            async with asyncio.timeout(LEASE_SECONDS / _HEARTBEATS_PER_LEASE):
                await release.wait()
        except TimeoutError:
            yield LeaseMessage()
    yield LeaseMessage(release=True)
