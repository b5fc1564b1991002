"""Workers' metrics and probes, over HTTP."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ekiden.core.origins import is_cross_origin, is_foreign_host
from ekiden.core.rpc import is_loopback
from ekiden.core.worker_metrics import WorkerMetrics
from ekiden.protos.internal_pb2 import WorkerStatus
from ekiden.worker.worker import Worker


class Probe(Protocol):
    """What a metrics port reports on. An empty reason means that all is well."""

    async def statuses(self) -> Sequence[WorkerStatus]: ...

    async def why_dead(self) -> str: ...

    async def why_unready(self) -> str: ...


@dataclass(frozen=True)
class WorkerProbe:
    """It runs in the worker's event loop, so a frozen worker does not answer."""

    worker: Worker

    async def statuses(self) -> Sequence[WorkerStatus]:
        return [self.worker.status()]

    async def why_dead(self) -> str:
        return "its device does not finish its work" if self.worker.is_stuck else ""

    async def why_unready(self) -> str:
        return "draining" if self.worker.gate.draining else await self.why_dead()


@asynccontextmanager
async def monitored(probe: Probe, listener: socket.socket) -> AsyncIterator[None]:
    on_loopback = is_loopback(listener.getsockname()[0])

    async def metrics(request: web.Request) -> web.Response:
        text = generate_latest(WorkerMetrics(await probe.statuses()))
        return web.Response(body=text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def live(request: web.Request) -> web.Response:
        return _verdict(await probe.why_dead())

    async def health(request: web.Request) -> web.Response:
        return _verdict(await probe.why_unready())

    @web.middleware
    async def refuse_other_sites(request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_cross_origin(request.method, request.headers) or (on_loopback and is_foreign_host(request.host)):
            raise web.HTTPForbidden(text="a worker serves no other site's pages")
        return await handler(request)

    app = web.Application(middlewares=[refuse_other_sites])
    app.add_routes([web.get("/metrics", metrics), web.get("/health", health), web.get("/live", live)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def _verdict(problem: str) -> web.Response:
    return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)
