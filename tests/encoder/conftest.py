from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service.plan import plan_encoder
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.encoder_service.service import EncoderService
from ekiden.engine.engine import Engine
from ekiden.prefill_service.service import PrefillService
from tests.encoder.trio import ENCODER_BLOCKS, Trio
from tests.in_one_loop import WEIGHTS, joined, until
from tests.plans import memory_for, plan_for


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def started(request, checkpoint):
    folder, settings = checkpoint("qwen3-vl"), {"device": request.param, "max_step_tokens": 100}
    model = Checkpoint(str(folder))
    engines = [
        Engine(model, plan_for(folder, samples, memory=memory_for(folder, 48, samples, **settings), **settings))
        for samples in (False, True)
    ]
    plan = plan_encoder(model, EngineSettings(**settings), neighbours=2)
    budget = replace(plan.budget, memory_bytes=plan.budget.memory_for(ENCODER_BLOCKS * 64))
    tower = EncoderRunner(model, replace(plan, budget=budget))

    @asynccontextmanager
    async def start():
        workers = (
            PrefillService(model, engines[0], WEIGHTS),
            DecodeService(model, engines[1], WEIGHTS),
            EncoderService(model, tower, WEIGHTS),
        )
        async with joined(model, workers) as (router, members):
            yield (trio := Trio(router, members, *workers))
            await until(trio.is_idle)

    start.model = model
    yield start
    for engine in engines:
        engine.close()
