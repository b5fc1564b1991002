"""What every worker has: an identity, an engine, a transport, and a status."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Coroutine
from typing import Any, ClassVar, TypeAlias

import grpc
import torch
import triton

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Membership, Role
from ekiden.core.rpc import PROTOCOL_VERSION
from ekiden.engine.devices import device_kind
from ekiden.engine.engine import NUMERICS_VERSION, Engine
from ekiden.kv_transfer import transport
from ekiden.protos.internal_pb2 import Empty, WorkerStatus
from ekiden.protos.internal_pb2_grpc import add_WorkerServicer_to_server
from ekiden.worker.engine_loop import EngineLoop

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Worker:
    """A service adds its own calls, tasks and figures."""

    role: ClassVar[Role]

    def __init__(self, checkpoint: Checkpoint, engine: Engine, local_only: bool) -> None:
        plan = engine.plan
        self.id = f"{self.role}-{secrets.token_hex(6)}"
        self.engine = engine
        self.loop = EngineLoop(engine)
        if plan.shapes.on_gpu:
            torch.cuda.set_device(plan.device)  # UCX copies in the context of the calling thread.
        self.transport = transport.Transport(self.id, engine.runner.storage.bytes, local_only)
        self.fingerprint = {
            "config": checkpoint.config_digest,
            "weights": engine.weights_checksum,
            "layout": plan.budget.layout.describe(),
            "dtype": str(plan.dtype).removeprefix("torch."),
            "device": device_kind(plan.device),
            "protocol": str(PROTOCOL_VERSION),
            "numerics": f"{NUMERICS_VERSION} on torch {torch.__version__} and Triton {triton.__version__}",
        }
        if not plan.shapes.on_gpu:  # There the slower form has bits of its own.
            self.fingerprint["matmul fallbacks"] = str(engine.counts["matmul_fallbacks"])
        self._watchers: set[asyncio.Event] = set()

    def add_to(self, server: grpc.aio.Server) -> None:
        add_WorkerServicer_to_server(self, server)

    def tasks(self, membership: Membership) -> list[Coroutine[Any, Any, None]]:
        """What runs for as long as the worker does."""
        return [self.loop.run()]

    def status(self) -> WorkerStatus:
        plan, scheduler = self.engine.plan, self.engine.scheduler
        return WorkerStatus(
            id=self.id,
            role=self.role,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=str(plan.device),
            transport=transport.NAME,
            fingerprint=self.fingerprint,
            max_model_len=plan.max_model_len,
            vocab_size=self.engine.vocab_size,
            weights_bytes=plan.budget.weights_bytes,
            reserve_bytes=plan.budget.reserve_bytes,
            pool_bytes=self.engine.runner.storage.bytes.nbytes,
            running=len(scheduler.running) + len(scheduler.receiving),
            waiting=len(scheduler.waiting),
            blocks=scheduler.pool.counts()._asdict(),
            counts=self.engine.counts,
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
