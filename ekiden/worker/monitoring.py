"""A worker's metrics and probes, over HTTP. They run in its event loop, so a frozen worker does not answer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ekiden.core.rpc import listen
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
        return web.json_response({"status": "draining"}, status=503) if worker.door.draining else await live(request)

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/health", health), web.get("/live", live)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listen(host, port, "--metrics-port")).start()
        yield
    finally:
        await runner.cleanup()
