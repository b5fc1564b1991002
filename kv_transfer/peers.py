"""A worker's links to the peers that lend it blocks. The handshake happens on discovery, so no request pays for it."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

import grpc

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.core.rpc import differences
from ekiden.kv_transfer.handoff import Handoff, Peer
from ekiden.kv_transfer.transport import RemotePool, TransferError, Transport
from ekiden.protos.internal_pb2 import Empty, Link, PeerInfo
from ekiden.protos.internal_pb2_grpc import LenderStub

log = logging.getLogger(__name__)

_PROBES = 5
# UCX makes its streams and events when a read first needs them.
_WARM_UP_BLOCKS = 16
SLOW_FOR_GPUS = 2e9  # In bytes per second.
_SMALL_PROBE_BYTES = 4 * 2**20
_RETRY_SECONDS = 10


class Peers:
    """The lenders that a worker has paired with. `scratch` lends a block for bandwidth probes to read into."""

    def __init__(
        self,
        transport: Transport,
        fingerprint: Mapping[str, str],
        on_change: Callable[[], None],
        scratch: Callable[[], AbstractAsyncContextManager[list[int]]] = lambda: nullcontext([SPARE_BLOCK]),
    ) -> None:
        self._scratch = scratch
        self.paired: dict[str, Peer] = {}
        self.links: dict[str, Link] = {}
        self._transport, self._fingerprint, self._on_change = transport, fingerprint, on_change

    async def attend(self, channel: grpc.aio.Channel) -> None:
        """Pair with the process at the other end, for as long as it lives."""
        stub = LenderStub(channel)
        lifetime = stub.Pair(Empty())
        info = await lifetime.read()
        if info is grpc.aio.EOF or info.id in self.links:
            return
        try:
            await self._stay_paired(stub, info, lifetime)
        finally:
            self.links.pop(info.id, None)
            self._on_change()

    async def _stay_paired(self, stub: LenderStub, info: PeerInfo, lifetime: grpc.aio.Call) -> None:
        """Check the peer's fingerprint, and stay connected by NIXL until the peer and its hand-offs have ended."""
        if refusal := differences(self._fingerprint, info.fingerprint):
            self._refuse(info.id, refusal)
            await lifetime.code()
            return
        pools = [
            RemotePool(pool.agent, pool.nixl_metadata, list(pool.addresses), pool.device_index, pool.host)
            for pool in info.pools
        ]
        peer = Peer(stub, pools)
        try:
            await asyncio.to_thread(self._transport.add_peer, peer.pools)
            self.links[info.id] = await self._measure(info.id, peer)
            self.paired[info.id] = peer
            self._on_change()
            await lifetime.code()
            del self.paired[info.id], self.links[info.id]
            self._on_change()
            log.info("%s is gone", info.id)
            while peer.handoffs:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        except TransferError as error:
            self._refuse(info.id, str(error))
            with suppress(TimeoutError):
                await asyncio.wait_for(lifetime.code(), _RETRY_SECONDS)
        self._transport.remove_peer(peer.pools)

    async def _measure(self, id_: str, peer: Peer) -> Link:
        """Probe the link's bandwidth by reading the peer's spare block.

        This also connects before a request needs it.
        """
        async with self._scratch() as target, Handoff(self._transport, peer) as probe:
            await probe.read([SPARE_BLOCK] * _WARM_UP_BLOCKS, target * _WARM_UP_BLOCKS)
            mapped = self._transport.keep_mapped(peer.pools)
            seconds = [await probe.read([SPARE_BLOCK], target) for _ in range(_PROBES)]
        rate = (size := self._transport.block_bytes[0]) / min(seconds)
        log.info("paired with %s: NIXL reads one block at %.2f GB/s", peer.pools[0].agent, rate / 1e9)
        # A small block measures only the latency.
        if self._transport.on_gpu and rate < SLOW_FOR_GPUS and size >= _SMALL_PROBE_BYTES:
            log.warning("that is slow for GPUs: UCX is probably using TCP, not RDMA or CUDA IPC")
        return Link(peer=id_, bytes_per_second=rate, mapped=mapped)

    def _refuse(self, peer: str, reason: str) -> None:
        log.warning("not pairing with %s: %s", peer, reason)
        self.links[peer] = Link(peer=peer, refusal=reason)
        self._on_change()
