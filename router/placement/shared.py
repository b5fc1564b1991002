"""Routers tell each other of their placements through Redis, sooner than the workers' reports would."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable

import orjson

from ekiden.core.membership import RedisMembership, raise_if_cancelled

# Redis has one set of channels for all its databases. Other fleets' workers are unknown here, and so ignored.
_CHANNEL = "ekiden:placements"
_RETRY_SECONDS, _MAX_MISSED_PINGS = 1, 5


class SharedPlacements:
    """Publishes and receives placements in the background.

    No request waits for it, and what Redis does not take is dropped, as it would soon be stale.
    """

    def __init__(self) -> None:
        self.heard = 0
        self._id = secrets.token_hex(8)
        self._unsent: Counter[str] | None = None
        self._filled = asyncio.Event()

    def tell(self, worker: str, blocks: int) -> None:
        """Queue one of this router's placements for publishing."""
        if self._unsent is not None:
            self._unsent[worker] += blocks
            self._filled.set()

    async def run(self, redis: RedisMembership, on_placement: Callable[[str, int], None]) -> None:
        await asyncio.gather(self._publish(redis), self._listen(redis, on_placement))

    async def _publish(self, redis: RedisMembership) -> None:
        self._unsent = Counter()
        while await self._filled.wait():
            self._filled.clear()
            placements, self._unsent = self._unsent, Counter()
            async with redis.tolerating_outage("placements cannot be shared") as client:
                await client.publish(_CHANNEL, orjson.dumps([self._id, placements]))
                continue
            await asyncio.sleep(_RETRY_SECONDS)
            self._unsent.clear()

    async def _listen(self, redis: RedisMembership, on_placement: Callable[[str, int], None]) -> None:
        while True:
            async with redis.tolerating_outage("others' placements are unknown") as client, client.pubsub() as channel:
                await channel.subscribe(_CHANNEL)
                missed_pings = 0
                while missed_pings < _MAX_MISSED_PINGS:  # Past that, the connection has silently died.
                    raise_if_cancelled()
                    message = await channel.get_message(timeout=_RETRY_SECONDS)
                    missed_pings = 0 if message else missed_pings + 1
                    if not message:
                        await channel.ping()
                    elif message["type"] == "message" and (payload := orjson.loads(message["data"]))[0] != self._id:
                        for worker, blocks in payload[1].items():
                            self.heard += 1
                            on_placement(worker, blocks)
            await asyncio.sleep(_RETRY_SECONDS)
