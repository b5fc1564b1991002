"""One-sided reads of KV cache blocks and SSM slots from another worker's pool, by NIXL over UCX."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

import nixl
import numpy as np
from numpy.typing import NDArray

from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.kv_transfer.cuda_ipc import CudaIpcMappings

log = logging.getLogger(__name__)

NAME = "nixl/ucx"
_SPIN_SECONDS = 0.002
# NIXL's Python wrapper sets this to 0, which makes its progress thread spin on a core. So we use the bindings.
_PROGRESS_TIMEOUT_MICROSECONDS = 10_000
_NIXL_ERRORS = tuple(
    value for value in vars(nixl._bindings).values() if isinstance(value, type) and issubclass(value, Exception)
)
# Sends a command to the transports of a worker's TP followers, and returns a future for each.
Relay = Callable[..., list[Future[Any]]]


class TransferError(Exception):
    pass


class RemotePool(NamedTuple):
    agent: str
    nixl_metadata: str
    addresses: Sequence[int]  # Of block 0 of each cache group.
    device_index: int
    host: str  # The kernel's boot id, or empty for a pool on a CPU.


class Read:
    """A NIXL read in flight. NIXL cannot abort it, so until `ended` its destination may be written at any time."""

    def __init__(self, agent: nixl.nixlAgent, handle: int) -> None:
        self.started = time.monotonic()
        self.follower_reads: Sequence[Future[None]] = ()  # The same read on the other TP ranks.
        self._agent = agent
        self._handle: int | None = handle
        self._error: Exception | None = None
        self._advance(post=True)

    @property
    def ended(self) -> bool:
        if self._handle is not None:
            self._advance()
        return self._handle is None and all(read.done() for read in self.follower_reads)

    async def wait(self) -> None:
        while not self.ended:  # noqa: ASYNC110 (NIXL can only be polled)
            await asyncio.sleep(0 if time.monotonic() - self.started < _SPIN_SECONDS else 0.001)
        if error := self._error or next(filter(None, (read.exception() for read in self.follower_reads)), None):
            raise TransferError(f"the read failed: {error}")

    def _advance(self, post: bool = False) -> None:
        try:
            status = self._agent.postXferReq(self._handle, b"") if post else self._agent.getXferStatus(self._handle)
            if status == nixl.NIXL_IN_PROG:
                return
        except _NIXL_ERRORS as error:
            self._error = error
        with suppress(*_NIXL_ERRORS):
            self._agent.releaseXferReq(self._handle)
        self._handle = None


class Transport:
    """Lets peers read this worker's pool, and reads theirs into it. Nobody writes into another's memory.

    Each TP rank has a transport, which reads from the peer's rank of the same number, or from the peer's only rank.
    """

    def __init__(self, name: str, storage: CacheStorage, rank: int = 0, relay: Relay | None = None) -> None:
        self._rank, pool = rank, storage.memory
        self._relay: Relay = relay or (lambda order, **arguments: [])
        follower_pools = self._relay("open", name=name)
        if pool.is_cuda:
            # Without this, a read between GPUs crawls through the host at under 1 GB/s, and UCX does not say so.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")  # Unless `confine_ucx` has opened an interface.
        self._pool = pool  # The registration must not outlive it.
        self._mappings = CudaIpcMappings(pool.device)
        self.block_bytes = [group.block_bytes for group in storage.layout.groups]
        self.on_gpu = pool.is_cuda
        self.received_bytes, self.read_seconds = 0, 0.0  # Of hand-offs.
        addresses, device_index = [rows.data_ptr() for rows in storage.pools], pool.device.index or 0
        self._memory_type = nixl.VRAM_SEG if self.on_gpu else nixl.DRAM_SEG

        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_TIMEOUT_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        try:
            self._agent = nixl.nixlAgent(name, config)
            self._agent.createBackend("UCX", {})
            region = (pool.data_ptr(), pool.nbytes, device_index, "")
            self._agent.registerMem(nixl.nixlRegDList(self._memory_type, [region]), [])
        except _NIXL_ERRORS as error:
            raise StartupError(
                f"NIXL could not register the cache with UCX: {error}. Check the UCX_* variables"
            ) from None
        local_pool = RemotePool(name, self._agent.getLocalMD().hex(), addresses, device_index, self._mappings.host)
        self.pools = [local_pool, *(RemotePool(*reply.result()) for reply in follower_pools)]

    def add_peer(self, peer: Sequence[RemotePool]) -> None:
        """Load the peer's NIXL metadata on every TP rank."""
        replies = wait(self._relay("add_peer", peer=peer)).done
        try:
            self._agent.loadRemoteMD(bytes.fromhex(self._partner(peer).nixl_metadata))
        except _NIXL_ERRORS as error:
            raise TransferError(f"UCX cannot reach it: {error}") from None
        if failure := next(filter(None, (reply.exception() for reply in replies)), None):
            raise TransferError(str(failure))

    def keep_mapped(self, peer: Sequence[RemotePool]) -> bool:
        """Keep a same-host peer's pool mapped through CUDA IPC, and return whether it is.

        Call it only after a read from the peer, or NIXL would wait for ever for the connection.
        """
        self._relay("keep_mapped", peer=_without_metadata(peer))
        if not (partner := self._partner(peer)).host or partner.host != self._mappings.host:
            return False
        try:
            self._mappings.hold(self._agent, partner.agent, partner.addresses[0], partner.device_index)
        except _NIXL_ERRORS as error:
            log.warning("%s is on this host, but its pool cannot be kept mapped: %s", partner.agent, error)
            return False
        return True

    def remove_peer(self, peer: Sequence[RemotePool]) -> None:
        """Forget the peer on every TP rank. Call it only once every read from it has ended."""
        self._relay("remove_peer", peer=_without_metadata(peer))
        self._mappings.release(self._agent, self._partner(peer).agent)
        with suppress(*_NIXL_ERRORS):  # NIXL forgets a peer by itself when a read finds it dead.
            self._agent.invalidateRemoteMD(self._partner(peer).agent)

    def read(self, peer: Sequence[RemotePool], sources: Sequence[int], targets: Sequence[int], group: int = 0) -> Read:
        """Start copying the peer's `sources` into the local `targets`, blocks of one cache group, on every TP rank."""
        read = self._read(self._partner(peer), sources, targets, group)
        read.follower_reads = self._relay(
            "read", peer=_without_metadata(peer), sources=sources, targets=targets, group=group
        )
        return read

    def _partner(self, peer: Sequence[RemotePool]) -> RemotePool:
        return peer[self._rank % len(peer)]

    def _read(self, peer: RemotePool, sources: Sequence[int], targets: Sequence[int], group: int) -> Read:
        # Each descriptor costs a call of the driver, so runs that are contiguous on both sides are merged.
        pairs = np.array([targets, sources], np.int64)
        starts = np.flatnonzero((np.diff(pairs, prepend=pairs[:, :1]) != 1).any(axis=0))
        lengths = np.diff(starts, append=len(targets))
        local, remote = (
            self._describe(pool, group, ids[starts], lengths)
            for pool, ids in zip((self.pools[0], peer), pairs, strict=True)
        )
        try:
            return Read(self._agent, self._agent.createXferReq(nixl.NIXL_READ, local, remote, peer.agent, b"", []))
        except _NIXL_ERRORS as error:
            raise TransferError(f"the read could not start: {error}") from None

    def _describe(
        self, pool: RemotePool, group: int, starts: NDArray[np.int64], lengths: NDArray[np.intp]
    ) -> nixl.nixlXferDList:
        size = self.block_bytes[group]
        columns = pool.addresses[group] + starts * size, lengths * size, pool.device_index
        return nixl.nixlXferDList(self._memory_type, np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.uint64))


def _without_metadata(peer: Sequence[RemotePool]) -> list[RemotePool]:
    return [pool._replace(nixl_metadata="") for pool in peer]
