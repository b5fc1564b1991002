"""Runs the copies between the KV cache and the host cache, on threads and CUDA streams of their own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ekiden.cache.blocks import pairs_in
from ekiden.cache.storage import CacheStorage
from ekiden.engine.devices import use_device
from ekiden.parallel.followers import TpFollowers
from ekiden.scheduler.host_copies import HostCopies, HostCopy, Move


class HostCopier:
    """Has a thread for each direction, so that no restore waits for an offload."""

    def __init__(self, storage: CacheStorage, rank: int = 0) -> None:
        self._storage, self._rank = storage, rank
        self._threads = [
            ThreadPoolExecutor(1, f"ekiden-{name}", use_device, (storage.memory.device,))
            for name in ("restore", "offload")
        ]

    def submit(self, to_host: bool, moves: Sequence[Move], followers: TpFollowers | None = None) -> Future[None]:
        replies = followers.ask("copy_with_host", to_host=to_host, moves=moves) if followers else []
        return self._threads[to_host].submit(self._copy, to_host, moves, replies)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def _copy(self, to_host: bool, moves: Sequence[Move], replies: Sequence[Future[None]]) -> None:
        tiers = self._storage.pools, self._storage.host_pools
        for group, from_host, sources, targets in moves:
            source_pool, target_pool = tiers[from_host][group], tiers[to_host][group]
            shard = self._rank if self._storage.layout.by_request and not group else 0
            for source, target in pairs_in(shard, zip(sources, targets, strict=True)):
                target_pool[target].copy_(source_pool[source], non_blocking=True)
        if self._storage.memory.is_cuda:
            torch.cuda.current_stream().synchronize()
        for reply in replies:
            reply.result()


class HostCache:
    """Starts the copies that the scheduler wants, and tells it when they have ended. It shares its thread."""

    def __init__(self, copies: HostCopies, copier: HostCopier, followers: TpFollowers | None) -> None:
        self.counts = copies.counts
        self.in_flight: dict[Future[None], HostCopy] = {}
        self.on_done: Callable[[object], None] = lambda _: None  # Called on another thread.
        self._copies, self._copier, self._followers = copies, copier, followers

    def collect(self) -> None:
        for future in [future for future in self.in_flight if future.done()]:
            future.result()
            self.in_flight.pop(future).finish()

    def start(self) -> None:
        for copy in self._copies.take():
            self.in_flight[future := self._copier.submit(copy.to_host, copy.moves, self._followers)] = copy
            future.add_done_callback(self.on_done)
