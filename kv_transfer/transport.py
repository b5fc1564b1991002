"""One-sided reads of KV cache blocks and SSM slots from another worker's memory, by NIXL over UCX or libfabric."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import nixl
import numpy as np
import torch

from ekiden.cache.blocks import SHARD_BLOCKS
from ekiden.cache.layout import Span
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
    """NIXL reads in flight. NIXL cannot abort them, so until `ended` their destinations may be written at any time."""

    def __init__(self, agent: nixl.nixlAgent, handles: Sequence[int]) -> None:
        self.started = time.monotonic()
        self.follower_reads: Sequence[Future[None]] = ()  # The same read on the other TP ranks.
        self._agent = agent
        self._error: str | None = None
        self._handles = [handle for handle in handles if self._goes_on(handle, post=True)]

    @property
    def ended(self) -> bool:
        self._handles = list(filter(self._goes_on, self._handles))
        if not self._handles:
            self._agent = None
        return not self._handles and all(read.done() for read in self.follower_reads)

    async def wait(self) -> None:
        while not self.ended:  # noqa: ASYNC110 (NIXL can only be polled)
            await asyncio.sleep(0 if time.monotonic() - self.started < _SPIN_SECONDS else 0.001)
        if error := self._error or next(filter(None, (read.exception() for read in self.follower_reads)), None):
            raise TransferError(f"the read failed: {error}")

    def _goes_on(self, handle: int, post: bool = False) -> bool:
        try:
            status = self._agent.postXferReq(handle, b"") if post else self._agent.getXferStatus(handle)
            if status == nixl.NIXL_IN_PROG:
                return True
        except _NIXL_ERRORS as error:
            self._error = str(error)
        with suppress(*_NIXL_ERRORS):
            self._agent.releaseXferReq(handle)
        return False


class Transport:
    """Lets peers read this worker's memory, and reads theirs into its pool. Nobody writes into another's memory.

    Each TP rank has a transport, which reads from those of the peer's ranks that have its heads.
    """

    def __init__(
        self, name: str, storage: CacheStorage, rank: int = 0, ranks: int = 0, relay: Relay | None = None
    ) -> None:
        """A follower gives its rank and the TP size, and a leader its `relay`."""
        self.rank, self.device, self.layout = rank, storage.memory.device, storage.layout
        self.relay: Relay = relay or (lambda order, **arguments: [])
        follower_pools = self.relay("open", name=name)
        self.ranks = ranks or 1 + len(follower_pools)
        backend.prepare()
        host = cuda_ipc.configure(self.device)
        self.block_bytes = [group.block_bytes for group in storage.layout.groups]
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
            repr(storage.layout.for_ranks(1).draft_specs),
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
        number = next(self._numbers)
        replies = wait(self.relay("connect", peer=peer, number=number)).done
        connection = Connection(self, peer, number)
        partners = {partner.agent: partner.nixl_metadata for partner in connection.partners}
        try:
            cuda_ipc.use_device(self.device)
            if not self.reader or not self._read_from.isdisjoint(partners):
                # With a thread, libfabric would advance reads only between its sleeps, and not when they are polled.
                name, progress_thread = f"{self.pools[0].agent}-reader-{number}", nixl_backend() == "ucx"
                self.reader = _make_agent(name, [self._storage.memory], progress_thread)
                self._read_from.clear()
            self._read_from.update(partners)
            connection.agent = self.reader
            for agent, metadata in partners.items():
                self.reader.loadRemoteMD(bytes.fromhex(metadata))
                if nixl_backend() == "libfabric":  # Or the first read would wait for its handshake, on the event loop.
                    self.reader.makeConnection(agent, [])
            failure = next(filter(None, (reply.exception() for reply in replies)), None)
        except _NIXL_ERRORS as error:
            failure = error
        if failure:
            connection.close()
            raise TransferError(f"{backend.title()} cannot reach it: {failure}")
        return connection


class Connection:
    """A transport's connection to those of one peer's ranks that it reads from."""

    def __init__(self, transport: Transport, peer: Sequence[RemotePool], number: int) -> None:
        self._transport, self._peer, self._number = transport, peer, number
        # Another drafter's cache is of no use, so this worker's own stays zero.
        layout = transport.layout if peer[0].drafter == transport.pools[0].drafter else transport.layout.without_drafter
        self.block_bytes = [group.block_bytes for group in layout.groups]  # What is read of a block.
        self._spans = [
            layout.spans(group, transport.rank, transport.ranks, len(peer)) for group in range(len(layout.groups))
        ]
        read_from = {span.peer_rank for spans in self._spans for span in spans}
        self.partners = [pool for rank, pool in enumerate(peer) if layout.by_request or rank in read_from]
        self.agent: Any = None
        self._views: dict[int, int | None] = {}  # By the peer's rank, from its first read on.
        self._last_ranks: Collection[int] = ()

    @property
    def is_outdated(self) -> bool:
        """Whether it keeps an agent alive that has been replaced."""
        return self.agent is not self._transport.reader

    def keep_mapped(self) -> bool:
        """Keep the pools of the last read mapped through CUDA IPC, if they are on this host. Returns whether all are.

        Call it only once that read has ended, or NIXL would wait for ever for the connection.
        """
        for rank in (rank for rank in self._last_ranks if rank not in self._views):
            self._views[rank], partner = None, self._peer[rank]
            if partner.host and partner.host == self._transport.pools[0].host and nixl_backend() == "ucx":
                cuda_ipc.use_device(self._transport.device)
                try:
                    first_byte = partner.addresses[0], 1, partner.device_index, partner.agent
                    self._views[rank] = self.agent.prepMemView(nixl.nixlRemoteDList(nixl.VRAM_SEG, [first_byte]))
                except _NIXL_ERRORS as error:
                    log.warning("%s is on this host, but its pool cannot be kept mapped: %s", partner.agent, error)
        return bool(self._views) and None not in self._views.values()

    def close(self) -> None:
        """Forget the peer on every TP rank. Call it only once every read from it has ended."""
        self._transport.relay("disconnect", number=self._number)
        cuda_ipc.use_device(self._transport.device)
        for view in filter(None, self._views.values()):
            self.agent.releaseMemView(view)
        for partner in self.partners if self.agent else ():
            with suppress(*_NIXL_ERRORS):  # NIXL forgets a peer by itself when a read finds it dead.
                self.agent.invalidateRemoteMD(partner.agent)
        self.agent, self._views = None, {}

    def read(self, piece: Piece) -> Read:
        """Start copying a piece from the peer, on every TP rank."""
        handles, by_rank = [], self._own_spans(piece)
        try:
            for rank, spans in by_rank.items():
                local, remote = self._describe(piece, self._peer[rank], spans)
                handles.append(self.agent.createXferReq(nixl.NIXL_READ, local, remote, self._peer[rank].agent, b"", []))
        except _NIXL_ERRORS as error:
            for handle in handles:
                self.agent.releaseXferReq(handle)
            raise TransferError(f"the read could not start: {error}") from None
        read, self._last_ranks = Read(self.agent, handles), by_rank.keys()
        read.follower_reads = self._transport.relay("read", number=self._number, piece=piece)
        return read

    def _own_spans(self, piece: Piece) -> dict[int, list[Span]]:
        """What this rank reads of each of the piece's blocks, by the peer's rank."""
        spans, by_rank = self._spans[piece.group], defaultdict(list)
        if self._transport.layout.by_request and not piece.group:  # The blocks are one request's, on one rank of each.
            is_own = piece.targets[0] // SHARD_BLOCKS == self._transport.rank
            spans = [span._replace(peer_rank=piece.sources[0] // SHARD_BLOCKS) for span in spans if is_own]
        first, size = piece.part or (0, self.block_bytes[piece.group])
        for rank, peer_offset, offset, length in spans:
            if (start := max(first, offset)) < (end := min(first + size, offset + length)):
                by_rank[rank].append(Span(rank, peer_offset + start - offset, start, end - start))
        return by_rank

    def _describe(self, piece: Piece, partner: RemotePool, spans: list[Span]) -> Iterator[nixl.nixlXferDList]:
        """List the bytes to write, and then those to read."""
        pools, (_, peer_offsets, offsets, sizes) = (self._transport.pools[0], partner), np.array(spans).T
        blocks = np.array([piece.targets, piece.sources], np.int64) % SHARD_BLOCKS
        if all(pool.block_bytes[piece.group] == sizes[0] for pool in pools):
            # Each descriptor costs a call of the driver, so runs that are contiguous on both sides are merged.
            starts = np.flatnonzero((np.diff(blocks, prepend=blocks[:, :1]) != 1).any(axis=0))
            blocks, sizes = blocks[:, starts], sizes * np.diff(starts, append=blocks.shape[1])[:, None]
        for pool, own, within, on_host in zip(
            pools, blocks, (offsets, peer_offsets), (False, piece.from_host), strict=True
        ):
            base = (pool.host_cache_addresses if on_host else pool.addresses)[piece.group]
            on_gpu = bool(pool.host) and not on_host
            columns = base + own[:, None] * pool.block_bytes[piece.group] + within, sizes, pool.device_index * on_gpu
            descriptors = np.stack(np.broadcast_arrays(*columns), axis=2).reshape(-1, 3).astype(np.uint64)
            yield nixl.nixlXferDList(nixl.VRAM_SEG if on_gpu else nixl.DRAM_SEG, descriptors)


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
