"""A worker as a process: from loading the model to leaving the cluster."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext

import torch
import uvloop

from ekiden.core.membership import open_membership
from ekiden.core.rpc import join_address, make_server
from ekiden.core.signals import stop_event
from ekiden.engine.plan import RUNTIME_BYTES
from ekiden.worker.monitoring import monitored
from ekiden.worker.options import WorkerOptions
from ekiden.worker.worker import Worker

log = logging.getLogger(__name__)


def run_worker(service: type[Worker], options: WorkerOptions, on_ready: Callable[[], None]) -> None:
    """Returns on SIGTERM or SIGINT."""
    plan = options.plan
    worker = service.load(options)
    if plan.device.type == "cuda":
        # Past this, PyTorch frees the memory that it keeps for reuse instead of taking more.
        tensors = plan.own_bytes - RUNTIME_BYTES["cuda"] + (0 if options.shared else plan.budget.weights_bytes)
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(plan.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, tensors / total), plan.device)
    gc.freeze()  # Or each full collection would walk all of torch and transformers, and stall every stream.
    uvloop.run(_serve_until_stopped(worker, options, on_ready))


@asynccontextmanager
async def serving(worker: Worker, options: WorkerOptions) -> AsyncIterator[None]:
    """The worker answers calls, and is a member of the cluster, while the `with` lasts."""
    membership = open_membership(options.directory)
    server, port = make_server(options.socket_address or join_address(options.host, options.port))
    address = options.socket_address or join_address(_advertised_host(options), port)
    worker.add_to(server)
    monitoring = monitored(worker, options.host, options.metrics_port) if options.metrics_port else nullcontext()
    await server.start()
    try:
        async with monitoring, asyncio.TaskGroup() as group, membership.register(worker.role, address):
            tasks = [group.create_task(work) for work in worker.tasks(membership)]
            log.info("%s is ready on %s, at %s", worker.id, options.plan.device, address)
            yield
            for task in tasks:
                task.cancel()
    finally:
        await server.stop(None)


async def _serve_until_stopped(worker: Worker, options: WorkerOptions, on_ready: Callable[[], None]) -> None:
    stop = stop_event()
    async with serving(worker, options):
        on_ready()
        await stop.wait()


def _advertised_host(options: WorkerOptions) -> str:
    return options.advertise_host or (socket.getfqdn() if options.host in ("0.0.0.0", "::") else options.host)
