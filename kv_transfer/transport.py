"""One-sided reads of KV cache blocks and SSM slots from another worker's memory, by NIXL over UCX or libfabric."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import nixl
import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.core.network import nixl_backend
from ekiden.kv_transfer import backend, cuda_ipc

log = logging.getLogger(__name__)

_SPIN_SECONDS = 0.002
# NIXL's Python wrapper sets this to 0, which makes its progress thread spin on a core. So we use the bindings.
# UCX's thread wakes on an event, while libfabric's sleeps this long whatever happens.
_PROGRESS_MICROSECONDS = {"ucx": 10_000, "libfabric": 1_000}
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
    addresses: Sequence[int]  # Of block 0 of each cache group,
    host_cache_addresses: Sequence[int]  # and the same in its host cache, if it has one.
    device_index: int
    host: str  # The kernel's boot id, or empty for a pool on a CPU.
    block_bytes: Sequence[int]  # Of each cache group, with any drafter's cache.
    drafter: str  # Equal for pools whose blocks have the same drafter's cache, or none.


class Piece(NamedTuple):
    """What one read copies: whole blocks of a cache group, or a part of one block."""

    sources: Sequence[int]
    targets: Sequence[int]
    group: int = 0
    from_host: bool = False  # Whether the sources are in the peer's host cache.
    part: tuple[int, int] | None = None  # An offset and a size, in bytes.


class Read:
    """A NIXL read in flight. NIXL cannot abort it, so until `ended` its destination may be written at any time."""

    def __init__(self, agent: nixl.nixlAgent, handle: int) -> None:
        self.started = time.monotonic()
        self.follower_reads: Sequence[Future[None]] = ()  # The same read on the other TP ranks.
        self._agent = agent
        self._handle: int | None = handle
        self._error: str | None = None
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
            self._error = str(error)
        with suppress(*_NIXL_ERRORS):
            self._agent.releaseXferReq(self._handle)
        self._handle = self._agent = None


class Transport:
    """Lets peers read this worker's memory, and reads theirs into its pool. Nobody writes into another's memory.

    Each TP rank has a transport, which reads from the peer's rank of the same number, or from the peer's only rank.
    """

    def __init__(self, name: str, storage: CacheStorage, rank: int = 0, relay: Relay | None = None) -> None:
        self.rank, self.device = rank, storage.memory.device
        self.relay: Relay = relay or (lambda order, **arguments: [])
        follower_pools = self.relay("open", name=name)
        backend.prepare()
        host = cuda_ipc.configure(self.device)
        self.block_bytes = [group.block_bytes for group in storage.layout.groups]
        self.target_bytes = [group.block_bytes for group in storage.layout.without_drafter.groups]
        self._storage = storage  # A registration must not outlive it.
        memories = [storage.memory, *([storage.host_memory] if storage.host_pools else [])]
        try:
            self._lender = _make_agent(name, memories, progress_thread=True)
        except _NIXL_ERRORS as error:
            raise StartupError(
                f"NIXL could not register the cache with {backend.title()}: {error}. "
                f"Check the {backend.variable_prefix()}* variables"
            ) from None
        on_device, on_host = ([rows.data_ptr() for rows in pools] for pools in (storage.pools, storage.host_pools))
        local_pool = RemotePool(
            name, self._lender.getLocalMD().hex(), on_device, on_host, self.device.index or 0, host, self.block_bytes,
            repr(storage.layout.draft_specs),
        )  # fmt: skip
        self.pools = [local_pool, *(RemotePool(*reply.result()) for reply in follower_pools)]
        self.reader: nixl.nixlAgent | None = None
        self._read_from: set[str] = set()
        self._numbers = count()

    def connect(self, peer: Sequence[RemotePool]) -> "Connection":
        """Connect to a peer on every TP rank. It may block, and only one call may run at a time.

        UCX closes a connection to a living peer only when its agent ends, and NIXL never revives a broken one. So
        reads have an agent of their own, and a second connection to one peer starts a new one.
        """
        number, partner = next(self._numbers), peer[self.rank % len(peer)]
        replies = wait(self.relay("connect", peer=peer, number=number)).done
        connection = Connection(self, partner, number)
        try:
            cuda_ipc.use_device(self.device)
            if not self.reader or partner.agent in self._read_from:
                # With a thread, libfabric would advance reads only between its sleeps, and not when they are polled.
                name, progress_thread = f"{self.pools[0].agent}-reader-{number}", nixl_backend() == "ucx"
                self.reader = _make_agent(name, [self._storage.memory], progress_thread)
                self._read_from.clear()
            self._read_from.add(partner.agent)
            connection.agent = self.reader
            self.reader.loadRemoteMD(bytes.fromhex(partner.nixl_metadata))
            if nixl_backend() == "libfabric":  # Or the first read would wait for its handshake, on the event loop.
                self.reader.makeConnection(partner.agent, [])
            failure = next(filter(None, (reply.exception() for reply in replies)), None)
        except _NIXL_ERRORS as error:
            failure = error
        if failure:
            connection.close()
            raise TransferError(f"{backend.title()} cannot reach it: {failure}")
        return connection


class Connection:
    """A transport's connection to one peer."""

    def __init__(self, transport: Transport, partner: RemotePool, number: int) -> None:
        self._transport, self._partner, self._number = transport, partner, number
        self._is_alike = partner.drafter == transport.pools[0].drafter
        # What is read of a block. Another drafter's cache is of no use, so this worker's own stays zero.
        self.block_bytes = transport.block_bytes if self._is_alike else transport.target_bytes
        self.agent: Any = None
        self._view: int | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether it keeps an agent alive that has been replaced."""
        return self.agent is not self._transport.reader

    def keep_mapped(self) -> bool:
        """Keep a same-host peer's pool mapped through CUDA IPC, and return whether it is.

        Call it only after a read from the peer, or NIXL would wait for ever for the connection.
        """
        transport, partner = self._transport, self._partner
        transport.relay("keep_mapped", number=self._number)
        if partner.host and partner.host == transport.pools[0].host and nixl_backend() == "ucx":
            cuda_ipc.use_device(transport.device)
            try:
                first_byte = partner.addresses[0], 1, partner.device_index, partner.agent
                self._view = self.agent.prepMemView(nixl.nixlRemoteDList(nixl.VRAM_SEG, [first_byte]))
            except _NIXL_ERRORS as error:
                log.warning("%s is on this host, but its pool cannot be kept mapped: %s", partner.agent, error)
        return self._view is not None

    def close(self) -> None:
        """Forget the peer on every TP rank. Call it only once every read from it has ended."""
        self._transport.relay("disconnect", number=self._number)
        cuda_ipc.use_device(self._transport.device)
        if self._view:
            self.agent.releaseMemView(self._view)
        if self.agent:
            with suppress(*_NIXL_ERRORS):  # NIXL forgets a peer by itself when a read finds it dead.
                self.agent.invalidateRemoteMD(self._partner.agent)
        self.agent = self._view = None

    def read(self, piece: Piece) -> Read:
        """Start copying a piece from the peer, on every TP rank."""
        # Each descriptor costs a call of the driver, so runs that are contiguous on both sides are merged.
        targets, sources = pairs = np.array([piece.targets, piece.sources], np.int64)
        starts = np.flatnonzero((np.diff(pairs, prepend=pairs[:, :1]) != 1).any(axis=0) | (not self._is_alike))
        counts = np.diff(starts, append=len(targets))
        local = self._describe(self._transport.pools[0], piece._replace(from_host=False), targets[starts], counts)
        remote = self._describe(self._partner, piece, sources[starts], counts)
        try:
            read = Read(
                self.agent, self.agent.createXferReq(nixl.NIXL_READ, local, remote, self._partner.agent, b"", [])
            )
        except _NIXL_ERRORS as error:
            raise TransferError(f"the read could not start: {error}") from None
        read.follower_reads = self._transport.relay("read", number=self._number, piece=piece)
        return read

    def _describe(
        self, pool: RemotePool, piece: Piece, starts: NDArray[np.int64], counts: NDArray[np.intp]
    ) -> nixl.nixlXferDList:
        stride, on_gpu = pool.block_bytes[piece.group], bool(pool.host) and not piece.from_host
        base = (pool.host_cache_addresses if piece.from_host else pool.addresses)[piece.group]
        offset, sizes = piece.part or (0, counts * self.block_bytes[piece.group])
        columns = base + starts * stride + offset, sizes, pool.device_index * on_gpu
        descriptors = np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.uint64)
        return nixl.nixlXferDList(nixl.VRAM_SEG if on_gpu else nixl.DRAM_SEG, descriptors)


def _make_agent(name: str, memories: Sequence[torch.Tensor], progress_thread: bool) -> nixl.nixlAgent:
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = progress_thread, _PROGRESS_MICROSECONDS[nixl_backend()]
    config.syncMode = nixl.NIXL_THREAD_SYNC_RW
    agent = nixl.nixlAgent(name, config)
    agent.createBackend(nixl_backend().upper(), {})
    for memory in memories:
        region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
        agent.registerMem(nixl.nixlRegDList(nixl.VRAM_SEG if memory.is_cuda else nixl.DRAM_SEG, [region]), [])
    return agent
