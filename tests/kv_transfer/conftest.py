"""Both services and a router in one event loop, where a test can hold up any stage. gRPC and NIXL are real."""

import secrets
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.decode_service.service import DecodeService
from ekiden.engine.engine import Engine
from ekiden.prefill_service.service import PrefillService
from ekiden.router.request import Request
from ekiden.router.router import Router
from tests.in_one_loop import WEIGHTS, joined, until, whole_answer
from tests.plans import memory_for, plan_for

BLOCKS = 12


@dataclass
class Pair:
    router: Router
    prefill: PrefillService
    decode: DecodeService

    @staticmethod
    def held(worker):
        return worker.engine.scheduler.kv_cache.groups[0].pool.counts().held

    async def ask(self, prompt, max_tokens=20):
        """Each call has its own salt, so it is never served from a cache."""
        fields = {"max_tokens": max_tokens, "seed": 0, "logprobs": 1, "ignore_eos": True}
        return await whole_answer(self.router, Request("", [prompt], fields, secrets.token_hex()))

    async def idle(self):
        await until(lambda: not any(self.held(w) or w.engine.scheduler.waiting for w in (self.prefill, self.decode)))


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
    async def start(always_hand_off=True):
        checkpoint = Checkpoint(str(tiny))
        workers = PrefillService(checkpoint, engines[0], WEIGHTS), DecodeService(checkpoint, engines[1], WEIGHTS)
        async with joined(checkpoint, workers, always_hand_off=always_hand_off) as (router, _):
            yield (pair := Pair(router, *workers))
            await pair.idle()

    return start
