"""What every worker has: an identity, a pool with its transport, and a status."""

import asyncio
import os
import secrets
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, ClassVar, Self, TypeAlias

import grpc
import torch

from ekiden.cache.blocks import short_key
from ekiden.cache.layout import CacheLayout
from ekiden.cache.storage import CacheStorage
from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Role
from ekiden.core.network import nixl_backend
from ekiden.core.rpc import PROTOCOL_VERSION, begin_reply
from ekiden.core.tracing import Tracer
from ekiden.engine.devices import device_kind
from ekiden.engine.plan import DevicePlan
from ekiden.kv_transfer import lease, transport
from ekiden.protos.internal_pb2 import Empty, LeaseMessage, Pace, WorkerNews, WorkerStatus
from ekiden.protos.internal_pb2_grpc import add_WorkerServicer_to_server
from ekiden.worker.admission_gate import AdmissionGate
from ekiden.worker.options import WorkerOptions

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Work: TypeAlias = Coroutine[Any, Any, None]

STUCK_SECONDS = {"cuda": 60, "cpu": 600}
# The interval between reports to routers while something changes, and between heartbeats while nothing does.
_REPORT_SECONDS, _QUIET_SECONDS = 0.02, 0.5


class Worker(ABC):
    """The base of the three services. Each adds its RPCs, background tasks and status fields."""

    role: ClassVar[Role]

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: DevicePlan,
        weights_digest: str,
        numerics: str,
        pool: CacheStorage,
        relay: transport.Relay | None = None,
    ) -> None:
        self.id = f"{self.role}-{secrets.token_hex(6)}"
        self.address = ""  # Once it listens.
        self._plan, self.tracer = plan, Tracer(self.role, self.id)
        if plan.device.type == "cuda":
            torch.cuda.set_device(plan.device)  # UCX copies in the context of the calling thread.
        self.transport = transport.Transport(self.id, pool, relay=relay)
        self.fingerprint = {
            "config": checkpoint.config_digest,
            "weights": weights_digest,
            "layout": plan.budget.layout.without_drafter.describe(),
            "dtype": str(plan.dtype).removeprefix("torch."),
            "device": device_kind(plan.device),
            "protocol": str(PROTOCOL_VERSION),
            "numerics": numerics,
        }
        if checkpoint.has_vision:
            self.fingerprint["image processor"] = checkpoint.image_settings_digest
        self._watchers: set[asyncio.Event] = set()
        self._quarantine_slot = asyncio.Lock()
        self.gate = AdmissionGate(self.announce)
        self.drain_requested: Future[None] = Future()  # By a TP follower that is to stop.

    @classmethod
    @abstractmethod
    def load(cls, options: WorkerOptions) -> Self:
        """Load the model and warm it up."""

    @abstractmethod
    def tasks(self, access: Access) -> list[Work]:
        """Return the background tasks, which run for as long as the worker does."""

    @property
    @abstractmethod
    def busy_since(self) -> float | None:
        """When the device began its current work, or None if it is idle."""

    @property
    def stuck_seconds(self) -> float:
        return STUCK_SECONDS[self._plan.device.type]

    @property
    def is_stuck(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since > self.stuck_seconds

    @property
    def load_blocks(self) -> int:
        """The load, in KV cache blocks, by which routers balance the workers of a role."""
        return 0

    def pace(self) -> Pace | None:
        return None

    def cache_journal(self) -> AbstractContextManager[Callable[[], dict[bytes, bool]]]:
        """Give a function for the keys that entered (True) or left (False) the prefix cache since its last call."""
        return nullcontext(dict)

    def add_to(self, server: grpc.aio.Server) -> None:
        add_WorkerServicer_to_server(self, server)

    def embedding_fingerprint(self, layout: CacheLayout) -> dict[str, str]:
        """Return what a worker and an encoder must agree on.

        An image's digest covers the rest, so their GPUs may differ.
        """
        common = {key: self.fingerprint[key] for key in ("config", "weights", "image processor", "dtype", "protocol")}
        return common | {"layout": layout.describe(), "device": self._plan.device.type}

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            id=self.id,
            role=self.role,
            address=self.address,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=str(self._plan.device),
            transport=f"nixl/{nixl_backend()}",
            fingerprint=self.fingerprint,
            weights_bytes=self._plan.budget.weights_bytes,
            reserve_bytes=self._plan.budget.reserve_bytes,
            draining=self.gate.draining,
            reserved=self._quarantine_slot.locked(),
        )

    def announce(self) -> None:
        """Send the status to every watcher."""
        for watcher in self._watchers:
            watcher.set()

    async def Describe(self, request: Empty, context: Context) -> WorkerStatus:
        return self.status()

    async def Watch(self, request: Empty, context: Context) -> AsyncIterator[WorkerNews]:
        """Stream the status, the load and the prefix cache's changes to a router."""
        self._watchers.add(changed := asyncio.Event())
        changed.set()
        load, due = 0, 0.0
        try:
            with self.cache_journal() as take_changes:
                while True:
                    journal = take_changes()
                    if changed.is_set() or journal or self.load_blocks != load or time.monotonic() > due:
                        load, due = self.load_blocks, time.monotonic() + _QUIET_SECONDS
                        news = WorkerNews(
                            status=self.status() if changed.is_set() else None, load=load, pace=self.pace()
                        )
                        for key, present in journal.items():
                            (news.stored if present else news.evicted).append(short_key(key))
                        changed.clear()
                        yield news
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_REPORT_SECONDS):
                            await changed.wait()
        finally:
            self._watchers.remove(changed)

    async def Quarantine(self, messages: AsyncIterator[LeaseMessage], context: Context) -> None:
        """Grant the slot to one cohort of suspects at a time, so that a death points at that cohort."""
        first = await anext(messages, None)
        if not first or first.open.lender != self.id:
            return
        await begin_reply(context)
        with suppress(TimeoutError):  # The router is gone.
            async with lease.grant(messages) as released, self._quarantine_slot:
                await context.write(Empty())
                await released.wait()
