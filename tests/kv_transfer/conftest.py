"""Both services and a router in one event loop, where a test can hold up any stage. gRPC and NIXL are real."""

import asyncio
import secrets
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import FixedMembership
from ekiden.decode_service.service import DecodeService
from ekiden.engine.engine import Engine
from ekiden.prefill_service.service import PrefillService
from ekiden.router.fleet import Fleet
from ekiden.router.router import Request, Router
from ekiden.worker.options import WorkerOptions
from ekiden.worker.process import serving
from tests.plans import memory_for, plan_for

BLOCKS = 12


@dataclass
class Pair:
    router: Router
    prefill: PrefillService
    decode: DecodeService

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(20):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    @staticmethod
    def held(worker):
        return worker.engine.scheduler.pool.counts().held

    async def ask(self, prompt, max_tokens=20):
        """Each call has its own salt, so it is never served from a cache."""
        fields = {"max_tokens": max_tokens, "seed": 0, "logprobs": 1, "ignore_eos": True}
        async with self.router.generate(Request("", [prompt], fields, secrets.token_hex())) as generation:
            return await generation.whole()

    async def idle(self):
        await self.until(
            lambda: not any(self.held(w) or w.engine.scheduler.waiting for w in (self.prefill, self.decode))
        )


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engines(request, tiny):
    settings = {"device": request.param, "max_step_tokens": 100}
    plans = [
        plan_for(tiny, samples, memory=memory_for(tiny, BLOCKS, samples, **settings), **settings)
        for samples in (False, True)
    ]
    made = [Engine(Checkpoint(str(tiny)), plan) for plan in plans]
    yield made
    for engine in made:
        engine.close()


@pytest.fixture
def paired(engines, tiny):
    @asynccontextmanager
    async def start():
        checkpoint = Checkpoint(str(tiny))
        directory = {role: [f"unix-abstract:ekiden-test-{secrets.token_hex(8)}"] for role in ("prefill", "decode")}
        workers = PrefillService(checkpoint, engines[0], True), DecodeService(checkpoint, engines[1], True)
        prefill, decode = (
            serving(
                worker,
                WorkerOptions(checkpoint, worker.engine.plan, directory, socket_address=directory[worker.role][0]),
            )
            for worker in workers
        )
        fleet = Fleet(checkpoint.config_digest, {"prefill": 1, "decode": 1})
        pair = Pair(Router(checkpoint, fleet), *workers)
        async with prefill, decode:
            following = asyncio.create_task(fleet.run(FixedMembership(directory)))
            try:
                await pair.until(lambda: fleet.ready)
                yield pair
                await pair.idle()
            finally:
                following.cancel()
                await asyncio.wait([following])

    return start


@pytest.fixture
def hold_up(monkeypatch):
    """Makes a worker's next steps wait before they run, until the event that it returns is set."""
    gates = []

    def hold(worker):
        gate, launch = threading.Event(), worker.engine.runner.launch
        gates.append(gate)
        monkeypatch.setattr(worker.engine.runner, "launch", lambda step: gate.wait() and launch(step))
        return gate

    yield hold
    for gate in gates:
        gate.set()
