"""The router as a process."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import uvloop

from ekiden.core.errors import UnavailableError
from ekiden.core.logs import logging_in_background
from ekiden.core.malloc import map_large_blocks, trim_heaps
from ekiden.core.membership import open_membership
from ekiden.core.rpc import join_address, listen
from ekiden.core.signals import stop_events
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.gateways.grpc.service import GrpcGateway
from ekiden.router.gateways.http.app import make_app
from ekiden.router.gateways.http.server import HttpServer
from ekiden.router.gateways.limits import claim_files
from ekiden.router.options import RouterOptions
from ekiden.router.router import Router

log = logging.getLogger(__name__)

# For the last errors to reach their clients.
_GRACE_SECONDS = 1
# For the last gRPC messages to reach theirs, if a call that never ends keeps the server from stopping by itself.
_FLUSH_SECONDS = 5
# After each system call, the event loop waits this long for each thread that is preparing a request.
_GIL_SECONDS = 0.0005
_TRIM_SECONDS = 5


def run_router(options: RouterOptions, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT. It then takes no connection, and requests that outlast the drain get an error."""
    sys.setswitchinterval(_GIL_SECONDS)
    map_large_blocks()
    with logging_in_background():
        uvloop.run(_serve(options, on_ready))


async def _return_freed_memory(router: Router) -> None:
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        if router.has_garbage:  # Python collects by the number of objects, whatever their size.
            router.has_garbage = False
            gc.collect()
        await asyncio.to_thread(trim_heaps)


async def _serve(options: RouterOptions, on_ready: Callable[[], None]) -> None:
    membership = open_membership(options.directory, options.access)
    fleet = Fleet(options.checkpoint.config_digest, options.expected, options.always_hand_off)
    router = Router(options, fleet)
    http_socket = listen(options.host, options.port, "--port")
    tls, max_connections = options.identity, claim_files()
    grpc_address = join_address(options.host, options.grpc_port)
    gateway = GrpcGateway(router, grpc_address, max_connections.grpc, tls.for_server() if tls else None)
    # Under a name that a site has pointed here, a browser would refuse the certificate.
    app = make_app(router, options.worker_metrics, any_host=options.anonymous or bool(tls))
    http_server, grpc_server = HttpServer(app, router.metrics, max_connections.http, tls), gateway.server
    http_address = join_address(options.host, http_socket.getsockname()[1])
    addresses = f"HTTP on http{'s' if tls else ''}://{http_address}, gRPC on {join_address(options.host, gateway.port)}"

    async def report_health() -> None:
        was_ready = False
        while True:
            fleet.changed.clear()
            await gateway.set_health(fleet.ready and not stop.is_set())
            if fleet.ready and not was_ready:
                log.info("ready: %s", addresses)
                on_ready()
            was_ready = fleet.ready
            await fleet.changed.wait()

    async def finish_requests() -> None:
        await serving
        await gateway.wait_until_idle()
        await asyncio.wait([grpc_stopped], timeout=_FLUSH_SECONDS)

    async def end_drain() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(options.drain_seconds):
                await stop_now.wait()
        router.interrupt_all(UnavailableError("the router is shutting down"))
        await asyncio.sleep(_GRACE_SECONDS)
        await http_server.drop_connections()

    stop, stop_now = stop_events()
    gc.freeze()
    log.info("waiting for workers")
    async with router.verify_gate.sharing_key(), asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, (fleet.run(membership), report_health(), _return_freed_memory(router))))
        await grpc_server.start()
        serving = group.create_task(http_server.serve_on(http_socket))
        await stop.wait()
        log.info("draining for up to %g s; a second signal cuts that short", options.drain_seconds)
        http_server.should_exit = True
        fleet.changed.set()
        grpc_stopped = group.create_task(grpc_server.stop(options.drain_seconds + _GRACE_SECONDS))
        finished = group.create_task(finish_requests())
        tasks.append(group.create_task(end_drain()))
        await asyncio.wait([finished, tasks[-1]], return_when=asyncio.FIRST_COMPLETED)
        http_server.force_exit = True
        await asyncio.gather(grpc_server.stop(None), finished)
        for task in tasks:
            task.cancel()
    router.forks.close()
