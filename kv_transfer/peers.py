"""A worker's links to the peers that it borrows blocks from. It pairs with one when it first needs to."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from ekiden.core.access import Access
from ekiden.core.malloc import trim_heaps
from ekiden.core.rpc import differences
from ekiden.kv_transfer.backend import with_backend
from ekiden.kv_transfer.link import Link, Traffic
from ekiden.kv_transfer.transport import RemotePool, TransferError, Transport
from ekiden.protos import internal_pb2
from ekiden.protos.internal_pb2_grpc import LenderStub

log = logging.getLogger(__name__)

_PAIRING_SECONDS, _RETRY_SECONDS = 10, 10
_POLL_SECONDS = 0.01
_IDLE_POLL_SECONDS = 1
_DRAINS_REMEMBERED = 256


class Peers:
    """A peer is one process lifetime. A pairing lasts until the peer ends or the link breaks."""

    def __init__(self, transport: Transport, fingerprint: Mapping[str, str], on_change: Callable[[], None]) -> None:
        self.links: dict[str, Link] = {}
        self.traffic = Traffic()
        # The peers that have begun to drain. A queued sequence may still name one long after it has gone.
        self.drained: deque[str] = deque(maxlen=_DRAINS_REMEMBERED)
        self._transport, self._fingerprint, self._on_change = transport, fingerprint, on_change
        self._refusals: dict[str, str] = {}
        self._pairing: dict[str, asyncio.Event] = {}
        self._wanted: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._connecting = asyncio.Lock()

    def status(self) -> internal_pb2.WorkerStatus:
        """A status that holds only the links and their traffic."""
        refused = (internal_pb2.Link(peer=peer, refusal=reason) for peer, reason in self._refusals.items())
        return internal_pb2.WorkerStatus(
            links=[*(link.status() for link in self.links.values()), *refused],
            counts={"received_bytes": self.traffic.received_bytes},
            read_seconds=self.traffic.read_seconds,
        )

    async def run(self, access: Access) -> None:
        """Keep the pairings, until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._attend(access, *await self._wanted.get()))

    @asynccontextmanager
    async def use(self, peer: str, address: str) -> AsyncIterator[Link]:
        """Give a link to the peer, which stays connected while the `with` lasts, or raise a TransferError."""
        if (link := self.links.get(peer)) and (link.broken or link.connection.is_outdated):
            del self.links[peer]
        if peer not in self.links and peer not in self._refusals:
            if peer not in self._pairing:
                self._pairing[peer] = asyncio.Event()
                self._wanted.put_nowait((peer, address))
            with suppress(TimeoutError):
                async with asyncio.timeout(_PAIRING_SECONDS):
                    await self._pairing[peer].wait()
        if not (link := self.links.get(peer)):
            refusal = self._refusals.get(peer)
            raise TransferError(f"{peer} does not pair: {refusal}" if refusal else f"{peer} does not answer")
        link.users += 1
        try:
            yield link
        finally:
            link.users -= 1

    async def _attend(self, access: Access, peer: str, address: str) -> None:
        """Pair with the peer, and stay paired."""
        paired = self._pairing[peer]

        def end_pairing() -> None:
            if not paired.is_set():
                self._pairing.pop(peer).set()
            self._on_change()

        try:
            async with access.connect(address) as channel:
                lifetime = (stub := LenderStub(channel)).Pair(internal_pb2.Empty())
                if (info := await lifetime.read()) is not grpc.aio.EOF and info.id == peer:
                    self.links[peer] = link = await self._connect(stub, info)
                    log.info("paired with %s", peer)
                    end_pairing()
                    await self._stay_paired(link, lifetime)
        except TransferError as error:
            log.warning("not pairing with %s: %s", peer, error)
            self._refusals[peer] = str(error)
            end_pairing()
            await asyncio.sleep(_RETRY_SECONDS)
            del self._refusals[peer]
        finally:
            end_pairing()

    async def _connect(self, stub: LenderStub, info: internal_pb2.PeerInfo) -> Link:
        if refusal := differences(with_backend(self._fingerprint), info.fingerprint):
            raise TransferError(refusal)
        pools = [
            RemotePool(
                pool.agent,
                pool.nixl_metadata,
                list(pool.addresses),
                list(pool.host_cache_addresses),
                pool.device_index,
                pool.host,
                list(pool.block_bytes),
                pool.drafter,
            )
            for pool in info.pools
        ]
        async with self._connecting:
            connection = await asyncio.to_thread(self._transport.connect, pools)
        return Link(info.id, stub, self._transport, connection, self.traffic, self._on_change)

    async def _note_drain(self, peer: str, lifetime: "grpc.aio.UnaryStreamCall[Any, Any]") -> None:
        with suppress(grpc.RpcError):
            if await lifetime.read() is not grpc.aio.EOF:
                self.drained.append(peer)

    async def _stay_paired(self, link: Link, lifetime: "grpc.aio.UnaryStreamCall[Any, Any]") -> None:
        """Keep the link until the peer ends or it needs a new connection, and then until its reads have ended."""
        gone, listening = asyncio.Event(), asyncio.create_task(self._note_drain(link.peer, lifetime))
        lifetime.add_done_callback(lambda _: gone.set())
        while not (gone.is_set() or link.broken or link.connection.is_outdated):
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_POLL_SECONDS):
                    await gone.wait()
            link.announce_rate()
        listening.cancel()
        if self.links.get(link.peer) is link:
            del self.links[link.peer]
            self._on_change()
        if gone.is_set():
            log.info("%s is gone", link.peer)
        while link.users:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        link.connection.close()
        trim_heaps()  # An agent that has ended leaves its buffers between blocks in use.
