"""Service discovery: a fixed list of workers from `ekiden serve`, or a Redis in which they register."""

import asyncio
import hmac
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, get_args

import grpc
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ekiden.core.access import Access
from ekiden.core.errors import StartupError

log = logging.getLogger(__name__)

Role = Literal["prefill", "decode", "encoder"]
ROLES: tuple[Role, ...] = get_args(Role)
# A Redis URL, or the addresses of each role's workers.
Directory = str | Mapping[Role, Collection[str]]

_TTL_SECONDS = 5
_RENEW_SECONDS = 1
_POLL_SECONDS = 0.2
_DISCOVERY_IMPACT = "the known workers are kept"


class FixedMembership:
    def __init__(self, addresses: Mapping[Role, Collection[str]], access: Access) -> None:
        self._addresses, self.access = addresses, access

    async def addresses(self, role: Role) -> Collection[str]:
        return self._addresses.get(role, ())

    @asynccontextmanager
    async def register(self, role: Role, address: str) -> AsyncIterator[None]:
        yield


class RedisMembership:
    """Keeps a sorted set for each role, in which an address's score is its expiry time on Redis's clock.

    With a cluster secret, an entry counts only if it has an unexpired signature. Otherwise anyone who can write to
    Redis could register an address, and be sent prompts.
    """

    def __init__(self, url: str, access: Access) -> None:
        self.access = access
        try:
            self._redis = redis.asyncio.Redis.from_url(
                url,
                decode_responses=True,
                encoding_errors="replace",
                socket_timeout=2,
                socket_connect_timeout=2,
                retry=Retry(NoBackoff(), 1),
            )
            self._redis.connection_pool.make_connection()  # Checks the URL's options, and does not connect.
        except (TypeError, ValueError):
            raise StartupError(
                "--redis must be a URL such as redis://localhost:6379 or rediss://:PASSWORD@HOST:6379"
            ) from None
        self._known: dict[Role, list[str]] = {}
        self._unsigned: dict[Role, set[str]] = {}
        self._failing: set[str] = set()

    async def addresses(self, role: Role) -> Collection[str]:
        """Return the role's registered addresses, or during a Redis outage the last known ones."""
        async with self.tolerating_outage() as client:
            now, _ = await client.time()
            listed = await client.zrangebyscore(registry_key(role), now, "+inf")
            self._known[role] = await self._signed(role, listed, now) if self.access.secret and listed else listed
        return self._known.get(role, [])

    @asynccontextmanager
    async def register(self, role: Role, address: str) -> AsyncIterator[None]:
        renewing = asyncio.create_task(self._renew(role, address))
        try:
            yield
        finally:
            renewing.cancel()
            with suppress(redis.RedisError):
                await self._redis.zrem(registry_key(role), address)

    async def _renew(self, role: Role, address: str) -> None:
        while True:
            async with self.tolerating_outage() as client:
                now, _ = await client.time()
                pipeline = client.pipeline().zadd(key := registry_key(role), {address: now + _TTL_SECONDS})
                if self.access.secret:
                    signature = self._signature(role, address, now + _TTL_SECONDS)
                    pipeline.set(_signature_key(role, address), signature, ex=_TTL_SECONDS + 2)
                await pipeline.zremrangebyscore(key, 0, now - 1).expire(key, _TTL_SECONDS).execute()
            await asyncio.sleep(_RENEW_SECONDS)

    async def _signed(self, role: Role, addresses: list[str], now: int) -> list[str]:
        """Return the addresses that have a valid signature. Each of the others is logged once."""
        signatures: Any = await self._redis.mget([_signature_key(role, address) for address in addresses])
        unsigned = set()
        for address, signature in zip(addresses, signatures, strict=True):
            expiry = re.match(r"[0-9]{1,12}", signature or "")
            expected = self._signature(role, address, int(expiry[0])) if expiry and int(expiry[0]) >= now else ""
            if not (expected and hmac.compare_digest(expected.encode(), signature.encode())):
                unsigned.add(address)
        for address in unsigned - self._unsigned.get(role, set()):
            log.warning("cannot use the worker at %.200r: it has another --cluster-secret, or none", address)
        self._unsigned[role] = unsigned
        return [address for address in addresses if address not in unsigned]

    def _signature(self, role: Role, address: str, expiry: int) -> str:
        return f"{expiry} {self.access.sign(f'{role} at {address} until {expiry}')}"

    @asynccontextmanager
    async def tolerating_outage(self, impact: str = _DISCOVERY_IMPACT) -> AsyncIterator[Any]:
        """Yield the Redis client.

        A Redis error ends the `with` without raising, and is logged once with its `impact`.
        """
        try:
            yield self._redis
        except redis.RedisError as error:
            if impact not in self._failing and _DISCOVERY_IMPACT not in self._failing:
                log.warning("Redis cannot be used, so %s; trying again: %s", impact, error)
            self._failing.add(impact)
            if isinstance(error, redis.ReadOnlyError):  # After a failover, its address leads to the new primary.
                await self._redis.connection_pool.disconnect(inuse_connections=False)
        else:
            if impact == _DISCOVERY_IMPACT and impact in self._failing:
                log.info("Redis is back")
            self._failing.discard(impact)
        raise_if_cancelled()


Membership = FixedMembership | RedisMembership


def raise_if_cancelled() -> None:
    """Raise a cancellation that was swallowed.

    redis-py sends under `asyncio.wait_for`, which can do that before Python 3.12.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def open_membership(directory: Directory, access: Access) -> Membership:
    return RedisMembership(directory, access) if isinstance(directory, str) else FixedMembership(directory, access)


async def follow(membership: Membership, role: Role, attend: Callable[[grpc.aio.Channel], Awaitable[None]]) -> None:
    """Keep `attend` running for each listed worker. It ends when its connection does, not when the listing does."""

    async def connect(address: str) -> None:
        async with membership.access.connect(address) as channel:
            await attend(channel)

    attending: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            attending = {address: task for address, task in attending.items() if not task.done()}
            for address in await membership.addresses(role):
                if address not in attending:
                    attending[address] = tasks.create_task(connect(address))
            await asyncio.sleep(_POLL_SECONDS)


def registry_key(role: Role) -> str:
    return f"ekiden:workers:{role}"


def _signature_key(role: Role, address: str) -> str:
    return f"ekiden:signatures:{role}:{address}"
