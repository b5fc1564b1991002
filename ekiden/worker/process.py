"""A worker as a process: from loading the model to leaving the cluster."""

import asyncio
import faulthandler
import gc
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import uvloop

from ekiden.core.errors import StartupError
from ekiden.core.membership import open_membership
from ekiden.core.network import advertised_host, confine_nixl, find_interface
from ekiden.core.rpc import join_address, listen
from ekiden.core.signals import stop_events
from ekiden.engine.memory import limit_memory
from ekiden.worker.environment import check_environment
from ekiden.worker.monitoring import WorkerProbe, monitored
from ekiden.worker.options import WorkerOptions
from ekiden.worker.worker import Worker

log = logging.getLogger(__name__)

# Time for routers to receive the last tokens and the draining status, so that they do not count the exit as a death.
_LINGER_SECONDS = 0.3
_WATCHDOG_SECONDS = 5


def run_worker(service: type[Worker], options: WorkerOptions, on_ready: Callable[[], None]) -> None:
    """Load the model and serve. After SIGTERM or SIGINT, or a TP follower's SIGTERM, drain and end the process."""
    confine_nixl(find_interface(options.host, options.advertise_host))
    check_environment(options.plan)
    worker = service.load(options)
    limit_memory(options.plan, bool(options.shared))
    gc.freeze()  # Or each full collection would walk all of torch and transformers, and stall every stream.
    uvloop.run(_serve_and_exit(worker, options, on_ready))


@asynccontextmanager
async def serving(worker: Worker, options: WorkerOptions) -> AsyncIterator[None]:
    """Serve gRPC calls, and keep the worker registered in the cluster, while the `with` lasts."""
    membership = open_membership(options.directory, options.access)
    server, port = options.access.make_server(options.socket_address or join_address(options.host, options.port))
    address = options.socket_address or join_address(advertised_host(options.host, options.advertise_host), port)
    worker.address = address
    worker.add_to(server)
    probes = listen(options.host, options.metrics_port, "--metrics-port") if options.metrics_port else None
    monitoring = monitored(WorkerProbe(worker), probes) if probes else nullcontext()
    await server.start()
    try:
        async with monitoring, asyncio.TaskGroup() as group, membership.register(worker.role, address):
            tasks = [group.create_task(work) for work in worker.tasks(options.access)]
            log.info("%s is ready on %s, at %s", worker.id, options.plan.device, address)
            yield
            for task in tasks:
                task.cancel()
    finally:
        await server.stop(None)


async def _serve_and_exit(worker: Worker, options: WorkerOptions, on_ready: Callable[[], None]) -> None:
    """Serve until stopped, and exit without clean-up.

    An orderly exit would wait for threads that may be in a collective, or for a read from a frozen peer.
    """
    try:
        await _serve_until_stopped(worker, options, on_ready)
    except StartupError:
        raise
    except Exception:
        log.exception("the worker has failed; exiting")
        os._exit(1)
    worker.tracer.flush()
    os._exit(0)


async def _serve_until_stopped(worker: Worker, options: WorkerOptions, on_ready: Callable[[], None]) -> None:
    stop, hurry = stop_events()
    async with serving(worker, options):
        watchdog = asyncio.create_task(_exit_if_stuck(worker))
        on_ready()
        asked: list[asyncio.Future[Any]] = [
            asyncio.create_task(stop.wait()),
            asyncio.wrap_future(worker.drain_requested),
        ]
        await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        log.info("draining for up to %g s", options.drain_seconds)
        exit_conditions = [
            asyncio.create_task(work) for work in (worker.gate.drain(options.drain_seconds), hurry.wait())
        ]
        await asyncio.wait(exit_conditions, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(_LINGER_SECONDS)
        for task in watchdog, *asked, *exit_conditions:
            task.cancel()


async def _exit_if_stuck(worker: Worker) -> None:
    """The watchdog: exit if the device is stuck. Such a worker still answers calls, so nothing else would remove it.

    It must be seen stuck twice in a row, as the process may just have been resumed after a freeze.
    """
    was_stuck = False
    while not (was_stuck and worker.is_stuck):
        was_stuck = worker.is_stuck
        faulthandler.dump_traceback_later(worker.stuck_seconds, exit=True)  # In case this very loop is blocked.
        await asyncio.sleep(_WATCHDOG_SECONDS)
    log.critical("the device does not finish its work; exiting")
    os._exit(1)
