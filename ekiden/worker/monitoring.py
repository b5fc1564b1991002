"""A worker's metrics and probes, over HTTP. They run in its event loop, so a frozen worker does not answer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ekiden.core.origins import is_cross_origin, is_foreign_host
from ekiden.core.rpc import is_loopback, listen
from ekiden.core.worker_metrics import WorkerMetrics
from ekiden.worker.worker import Worker


@asynccontextmanager
async def monitored(worker: Worker, host: str, port: int) -> AsyncIterator[None]:
    async def metrics(request: web.Request) -> web.Response:
        text = generate_latest(WorkerMetrics([worker.status()]))
        return web.Response(body=text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def live(request: web.Request) -> web.Response:
        if worker.is_stuck:
            return web.json_response({"status": "its device does not finish its work"}, status=503)
        return web.json_response({"status": "ok"})

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "draining"}, status=503) if worker.gate.draining else await live(request)

    @web.middleware
    async def refuse_other_sites(request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_cross_origin(request.method, request.headers) or (is_loopback(host) and is_foreign_host(request.host)):
            raise web.HTTPForbidden(text="a worker serves no other site's pages")
        return await handler(request)

    app = web.Application(middlewares=[refuse_other_sites])
    app.add_routes([web.get("/metrics", metrics), web.get("/health", health), web.get("/live", live)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listen(host, port, "--metrics-port")).start()
        yield
    finally:
        await runner.cleanup()
