"""What every worker has: an identity, a pool with its transport, and a status."""

import asyncio
import os
import secrets
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from typing import Any, ClassVar, Self, TypeAlias

import grpc
import torch

from ekiden.cache.layout import CacheLayout
from ekiden.cache.storage import CacheStorage
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Membership, Role
from ekiden.core.rpc import PROTOCOL_VERSION
from ekiden.engine.devices import device_kind, numerics
from ekiden.engine.plan import DevicePlan
from ekiden.kv_transfer import transport
from ekiden.protos.internal_pb2 import Empty, WorkerStatus
from ekiden.protos.internal_pb2_grpc import add_WorkerServicer_to_server
from ekiden.worker.options import WorkerOptions

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Work: TypeAlias = Coroutine[Any, Any, None]

STUCK_SECONDS = {"cuda": 60, "cpu": 600}


class Worker(ABC):
    """A service adds its own calls, tasks and figures."""

    role: ClassVar[Role]

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: DevicePlan,
        weights_checksum: str,
        pool: CacheStorage,
        local_only: bool,
        relay: transport.Relay | None = None,
    ) -> None:
        self.id = f"{self.role}-{secrets.token_hex(6)}"
        self._plan = plan
        if plan.device.type == "cuda":
            torch.cuda.set_device(plan.device)  # UCX copies in the context of the calling thread.
        self.transport = transport.Transport(self.id, pool, local_only, relay=relay)
        self.fingerprint = {
            "config": checkpoint.config_digest,
            "weights": weights_checksum,
            "layout": plan.budget.layout.describe(),
            "dtype": str(plan.dtype).removeprefix("torch."),
            "device": device_kind(plan.device),
            "protocol": str(PROTOCOL_VERSION),
            "numerics": numerics(),
        }
        self._watchers: set[asyncio.Event] = set()

    @classmethod
    @abstractmethod
    def load(cls, options: WorkerOptions) -> Self:
        """Load the model and warm it up."""

    @abstractmethod
    def tasks(self, membership: Membership) -> list[Work]:
        """What runs for as long as the worker does."""

    @property
    @abstractmethod
    def busy_since(self) -> float | None:
        """When the device began the work that it is on."""

    @property
    def is_stuck(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since > STUCK_SECONDS[self._plan.device.type]

    def add_to(self, server: grpc.aio.Server) -> None:
        add_WorkerServicer_to_server(self, server)

    def embedding_terms(self, layout: CacheLayout) -> dict[str, str]:
        """What prefill and an encoder must agree on. An image's digest covers the rest, so their GPUs may differ."""
        common = {key: self.fingerprint[key] for key in ("config", "dtype", "protocol")}
        return common | {"layout": layout.describe(), "device": self._plan.device.type}

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            id=self.id,
            role=self.role,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=str(self._plan.device),
            transport=transport.NAME,
            fingerprint=self.fingerprint,
            weights_bytes=self._plan.budget.weights_bytes,
            reserve_bytes=self._plan.budget.reserve_bytes,
        )

    def announce(self) -> None:
        """Send the status to every watcher."""
        for watcher in self._watchers:
            watcher.set()

    async def Describe(self, request: Empty, context: Context) -> WorkerStatus:
        return self.status()

    async def Watch(self, request: Empty, context: Context) -> AsyncIterator[WorkerStatus]:
        self._watchers.add(changed := asyncio.Event())
        try:
            while True:
                changed.clear()
                yield self.status()
                await changed.wait()
        finally:
            self._watchers.remove(changed)
