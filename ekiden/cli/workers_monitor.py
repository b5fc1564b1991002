"""The one metrics port of `ekiden workers`, which reports on all its workers, as a pod has one set of probes."""

import asyncio
import socket
import threading
from collections.abc import Sequence

from ekiden.cli.supervisor import Child
from ekiden.core.access import Access
from ekiden.core.network import is_wildcard
from ekiden.core.rpc import join_address
from ekiden.protos.internal_pb2 import Empty, WorkerStatus
from ekiden.protos.internal_pb2_grpc import WorkerStub
from ekiden.worker.monitoring import monitored

_DESCRIBE_SECONDS = 4  # Within a probe's own timeout.


class WorkersMonitor:
    def __init__(self, children: Sequence[Child], host: str, ports: Sequence[int], access: Access) -> None:
        if is_wildcard(host):
            host = "::1" if ":" in host else "127.0.0.1"
        self._addresses = {child: join_address(host, port) for child, port in zip(children, ports, strict=True)}
        self._access = access

    def start(self, listener: socket.socket) -> None:
        """Serve on a thread of its own, for as long as the process lives."""

        async def serve() -> None:
            async with monitored(self, listener.dup()):
                await asyncio.Event().wait()

        threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()

    async def statuses(self) -> Sequence[WorkerStatus]:
        return [status for status in (await self._describe_all()).values() if status]

    async def why_dead(self) -> str:
        """Name a frozen worker. One that has died is started again here, while the others serve on."""
        silent = [child for child, status in (await self._describe_all()).items() if not status and child.serving]
        return f"the {silent[0].role} worker does not answer" if silent else ""

    async def why_unready(self) -> str:
        statuses = await self._describe_all()
        for child in self._addresses:
            if not (status := statuses.get(child)):
                return f"the {child.role} worker is not up"
            if status.draining:
                return "draining"
        return ""

    async def _describe_all(self) -> dict[Child, WorkerStatus | None]:
        serving = [child for child in self._addresses if child.serving]
        return dict(zip(serving, await asyncio.gather(*map(self._describe, serving)), strict=True))

    async def _describe(self, child: Child) -> WorkerStatus | None:
        async with self._access.connect(self._addresses[child]) as channel:
            return await WorkerStub(channel).Describe(Empty(), timeout=_DESCRIBE_SECONDS)
        return None  # A failed call only ends the `with`.
