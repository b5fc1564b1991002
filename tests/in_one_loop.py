"""Services and a router in the test's event loop, where it can hold up any stage. gRPC and NIXL are real."""

import asyncio
import secrets
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace

import httpx

from ekiden.cli.worker_layout import lay_out
from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import FixedMembership
from ekiden.core.rpc import listen
from ekiden.core.settings import EngineSettings
from ekiden.core.tracing import read_trace
from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service.service import EncoderService
from ekiden.prefill_service.service import PrefillService
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.gateways.grpc.service import GrpcGateway
from ekiden.router.gateways.http.app import make_app
from ekiden.router.gateways.http.server import HttpServer
from ekiden.router.options import RouterOptions
from ekiden.router.router import Router
from ekiden.worker.options import WorkerOptions
from ekiden.worker.process import serving

ACCESS = Access("a secret")
POOL_BYTES = 32 * 2**20
WEIGHTS = "one set of weights"  # For services that a test builds around an engine of its own.


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Members:
    def __init__(self, checkpoint):
        self._checkpoint = checkpoint
        self.directory = {"prefill": [], "decode": [], "encoder": []}
        self._running = {}

    async def add(self, worker):
        address = f"unix-abstract:ekiden-test-{secrets.token_hex(8)}"
        self.directory[worker.role].append(address)
        stop = asyncio.Event()

        async def serve():
            options = WorkerOptions(
                self._checkpoint, worker._plan, self.directory, socket_address=address, access=ACCESS
            )
            async with serving(worker, options):
                await stop.wait()

        self._running[worker] = stop, asyncio.create_task(serve()), address

    async def remove(self, worker):
        stop, task, address = self._running.pop(worker)
        self.directory[worker.role].remove(address)
        stop.set()
        await task

    async def close(self):
        for worker in list(self._running)[::-1]:
            await self.remove(worker)


@asynccontextmanager
async def joined(checkpoint, workers, expected=True, always_hand_off=True):
    """Gives the router, and the members to change."""
    roles = {worker.role: 1 for worker in workers if expected}
    members, fleet = Members(checkpoint), Fleet(checkpoint.config_digest, roles, always_hand_off)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(members.close)
        for worker in workers:
            await members.add(worker)
        following = asyncio.create_task(fleet.run(FixedMembership(members.directory, ACCESS)))
        stack.push_async_callback(asyncio.wait, [following])
        stack.callback(following.cancel)
        await until(lambda: fleet.ready)
        router = Router(RouterOptions(checkpoint, members.directory, ACCESS), fleet)
        stack.callback(router.forks.close)
        yield router, members


def load_worker(service, model, **settings):
    """Unless its memory is given, its pool is small: filling one with zeros is much of a start."""
    checkpoint = Checkpoint(str(model))
    settings = EngineSettings(**{"device": "cpu", "max_step_tokens": 100, "max_requests": 8} | settings)
    ((_, plan, _),) = lay_out(checkpoint, settings, [service.role])
    if settings.memory is None:
        memory = plan.budget.memory_bytes - plan.budget.pool_bytes + POOL_BYTES
        ((_, plan, _),) = lay_out(checkpoint, replace(settings, memory=memory), [service.role])
    return service.load(WorkerOptions(checkpoint, plan, {}))


@asynccontextmanager
async def running(model, **settings):
    """One worker of each role. Gives a client of the router's HTTP routes, and each role's worker with its plan."""
    checkpoint, workers = Checkpoint(str(model)), {}
    with ExitStack() as stack:
        for service in (PrefillService, DecodeService, EncoderService)[: 2 + checkpoint.has_vision]:
            workers[service.role] = (worker := load_worker(service, model, **settings)), worker._plan
        for role in "prefill", "decode":
            stack.callback(workers[role][0].engine.close)
        async with (
            joined(checkpoint, [worker for worker, _ in workers.values()]) as (router, _),
            client_of(router) as client,
        ):
            yield client, workers


@asynccontextmanager
async def listening(router, max_connections=100):
    """Serves the router on real sockets. Gives its HTTP port and its gRPC gateway."""
    server, socket = HttpServer(make_app(router), router.metrics, max_connections), listen("127.0.0.1", 0, "")
    serving_http, gateway = asyncio.create_task(server.serve_on(socket)), GrpcGateway(router, "127.0.0.1:0", 100)
    await gateway.server.start()
    try:
        yield socket.getsockname()[1], gateway
    finally:
        server.should_exit = True
        await asyncio.gather(serving_http, gateway.server.stop(None))


async def whole_answer(router, request):
    """Each choice's whole answer to a request that needs no parsing."""
    with router.track("test", read_trace({})) as record:
        prepared, _ = await router.prepare(lambda raw: (request, None), lambda _: asyncio.sleep(0, b""), record)
        async with router.generate(prepared, record) as generation:
            return await generation.whole()


def client_of(router):
    return httpx.AsyncClient(transport=httpx.ASGITransport(make_app(router)), base_url="http://router")
