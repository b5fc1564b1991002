"""The cluster as one KV cache: a block is computed once, wherever it then lies. gRPC and NIXL are real."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import cache, partial

import pytest

from ekiden import LLM
from ekiden.cli.worker_layout import describe
from ekiden.core.checkpoint import Checkpoint
from ekiden.decode_service.service import DecodeService
from ekiden.engine.engine import Engine
from ekiden.engine.plan import add_host_cache
from ekiden.kv_transfer.transport import Connection, TransferError
from ekiden.prefill_service.service import PrefillService
from tests.checkpoints import random_prompt
from tests.in_one_loop import WEIGHTS, client_of, joined, until
from tests.plans import memory_for, plan_for
from tests.servers import bits, bits_in_process

# With its answer, a prompt of 250 tokens has 270: prefill completes three blocks, and decode the fourth.
FIELDS = {"max_tokens": 20, "seed": 0, "logprobs": 1}
SETTINGS = {"max_step_tokens": 100, "max_requests": 4}
every_kind = pytest.mark.parametrize("name", ["qwen3", "mistral-window", "ministral", "nemotron-h"])
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@dataclass
class Cluster:
    router: object
    members: object
    client: object
    workers: list
    undisturbed: object

    def total(self, count):
        return sum(worker.status().counts[count] for worker in self.workers)

    async def post(self, prompt, **fields):
        body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | FIELDS | fields
        return (await self.client.post("/v1/completions", json=body)).raise_for_status().json()

    async def turn(self, prompt, **fields):
        """Gives the prompt with its answer, which must be the undisturbed one, and the prompt tokens computed."""
        before, (choice,) = self.total("prompt_tokens_computed"), (await self.post(prompt, **fields))["choices"]
        assert [bits(choice)] == await asyncio.to_thread(self.undisturbed, tuple(prompt))
        await asyncio.sleep(0.1)  # For the workers' reports.
        return prompt + choice["token_ids"], self.total("prompt_tokens_computed") - before

    async def score(self, prompt, logprobs=2, **fields):
        """Gives the prompt's scores, and the prompt tokens computed."""
        before = self.total("prompt_tokens_computed")
        (choice,) = (await self.post(prompt, echo=True, max_tokens=0, logprobs=logprobs, **fields))["choices"]
        await asyncio.sleep(0.1)  # For the workers' reports.
        return choice["logprobs"], self.total("prompt_tokens_computed") - before

    async def swap(self, worker, new):
        await self.members.remove(worker)
        await self.members.add(new)
        self.workers[self.workers.index(worker)] = new
        await until(lambda: {link.id for link in self.router.fleet.workers} == {one.id for one in self.workers})


@pytest.fixture(scope="module")
def undisturbed(checkpoint):
    """Gives the answer of a model on a device to a prompt, with no cache. Many tests ask for the same."""
    with ExitStack() as stack:

        @cache
        def load(name, device):
            settings = SETTINGS | {"device": device}
            memory = memory_for(checkpoint(name), 40, **settings)
            return stack.enter_context(LLM(checkpoint(name), memory=memory, prefix_cache=False, **settings))

        yield cache(lambda name, device, prompt: bits_in_process(load(name, device), list(prompt), **FIELDS)), load


@pytest.fixture
def start(checkpoint, device, undisturbed):
    answer, load = undisturbed

    @asynccontextmanager
    async def started(name="qwen3", decodes=1, blocks=40, host_cache=0, always_hand_off=True):
        model = checkpoint(name)
        folder, settings = Checkpoint(str(model)), SETTINGS | {"device": device}

        def make(service):
            samples = service is DecodeService
            plan = plan_for(model, samples, memory="8GiB", **settings)
            budget = replace(plan.budget, side_blocks=[blocks] * len(plan.budget.side_blocks))
            budget = replace(budget, memory_bytes=budget.memory_for(0) + blocks * budget.layout.block_bytes)
            plan = replace(plan, budget=budget)
            engine = stack.enter_context(closing(Engine(folder, add_host_cache(plan, host_cache * samples))))
            for pool in *engine.runner.storage.pools, *engine.runner.storage.host_pools:
                pool[1:] = 0xFF
            engine.runner.storage.memory[0].item()  # Waits for a GPU.
            return service(folder, engine, WEIGHTS)

        with ExitStack() as stack:
            load(name, device)  # Not while the workers run, as it may capture graphs.
            workers = [make(PrefillService), *(make(DecodeService) for _ in range(decodes))]
            async with joined(folder, workers, always_hand_off=always_hand_off) as (router, members):
                await until(lambda: len(router.fleet.workers) == len(workers))
                async with client_of(router) as client:
                    cluster = Cluster(router, members, client, workers, partial(answer, name, device))
                    cluster.make = make
                    yield cluster
                await until(lambda: not any(one.status().blocks["held"] for one in cluster.workers))

    return started


@every_kind
async def test_a_second_turn_computes_from_its_last_block_border_even_on_a_new_prefill_worker(start, name):
    async with start(name) as cluster:
        history, computed = await cluster.turn(random_prompt(250, seed=0))
        assert computed == 250
        await cluster.swap(cluster.workers[0], cluster.make(PrefillService))
        assert (await cluster.turn(history + random_prompt(100, seed=1)))[1] == 370 - 256
        assert [cluster.total(name) for name in ("pulls", "pulled_tokens", "pulls_failed", "handoffs")] == [
            1,
            256,
            0,
            2,
        ]


@every_kind
async def test_conversations_come_back_from_the_host_cache_but_not_under_another_salt(start, name):
    async with start(name, blocks=10, host_cache=16 * 2**20) as cluster:
        histories = [(await cluster.turn(random_prompt(250, seed)))[0] for seed in range(4)]
        for history in histories:
            assert (await cluster.turn(history + [1] * 100))[1] == 370 - 256
        assert (await cluster.turn(histories[0], cache_salt="another"))[1] == 270
        assert cluster.total("blocks_restored") > cluster.total("pulls_failed") == 0
        decode = cluster.workers[1]
        assert decode.status().host_cache_bytes == describe(decode.engine.plan)["host_cache_bytes"] > 15 * 2**20


@every_kind
async def test_a_decode_worker_pulls_from_the_host_cache_of_another(start, name):
    async with start(name, decodes=2, blocks=10, host_cache=16 * 2**20) as cluster:
        first, second = (cluster.router.fleet.decodes[worker.id] for worker in cluster.workers[1:])
        second.takes = lambda length=0: False
        history, *_ = [(await cluster.turn(random_prompt(250, seed)))[0] for seed in range(4)]
        first.takes = second.takes
        del second.takes
        assert (await cluster.turn([*history, 1]))[1] == 271 - 256
        assert [cluster.total(name) for name in ("pulls", "pulls_failed", "blocks_restored")] == [1, 0, 0]


@pytest.mark.parametrize("fault", ["no answer", "read fails", "evicted before", "evicted during"])
async def test_a_failed_pull_costs_a_recompute(start, monkeypatch, fault):
    async with start(decodes=2) as cluster:
        _, holder, other = cluster.workers
        links, pool = cluster.router.fleet.decodes, holder.engine.scheduler.kv_cache.groups[0].pool
        links[other.id].takes = lambda length=0: False
        history, _ = await cluster.turn(random_prompt(250, seed=0))
        links[holder.id].takes = links[other.id].__dict__.pop("takes")
        read, match = Connection.read, holder.engine.scheduler.kv_cache.match

        def evict():
            pool.release(pool.allocate(pool.available))
            holder.engine.runner.storage.pools[0][1:] = 0x3F

        def fail(*_):
            monkeypatch.undo()
            raise TransferError("the link is cut")

        if fault == "no answer":
            links[holder.id].status.address += "-gone"
        elif fault == "evicted before":
            monkeypatch.setattr(holder.engine.scheduler.kv_cache, "match", lambda *all: (match(*all), evict())[0])
        else:
            monkeypatch.setattr(
                Connection, "read", fail if fault == "read fails" else lambda *all: evict() or read(*all)
            )
        assert (await cluster.turn([*history, 1]))[1] <= 271 - 192, "prefill has the first prompt"
        counts = [other.status().counts[name] for name in ("pulls", "pulls_failed", "pulls_evicted")]
        assert counts == ([0, 0, 1] if "evicted" in fault else [0, 1, 0])


async def test_a_holder_with_no_more_than_a_waiting_request_had_is_pulled_from_once_that_is_evicted(start, monkeypatch):
    async with start(decodes=2) as cluster:
        _, holder, other = cluster.workers
        links, scheduler = cluster.router.fleet.decodes, other.engine.scheduler
        links[other.id].takes = lambda length=0: False
        history, _ = await cluster.turn(random_prompt(250, seed=0))
        links[holder.id].takes = links[other.id].__dict__.pop("takes")
        await cluster.turn(history[:195] + [2] * 5)
        await until(lambda: not other.status().blocks["held"])
        pool, pulls, add = scheduler.kv_cache.groups[0].pool, cluster.total("pulls"), scheduler.add
        monkeypatch.setattr(holder.engine.scheduler.kv_cache, "match", lambda *_: 3)  # The router thinks 4.
        monkeypatch.setattr(scheduler, "add", lambda *all: pool.release(pool.allocate(pool.available)) or add(*all))
        monkeypatch.setattr(scheduler.kv_cache, "hands_off", lambda *_: False)
        async with asyncio.timeout(20):
            assert (await cluster.turn([*history, 1]))[1] == 271 - 192
        assert cluster.total("pulls") == pulls + 1


@every_kind
async def test_prefill_scores_prompts_and_their_shared_examples_once(start, name):
    # Of the last, decode lacks no block and wants only scores.
    prompts = [random_prompt(330, seed=0) + random_prompt(length, seed=1 + length) for length in (5, 9, 20, 55, 55)]
    async with start(name) as cluster:
        prefill, decode = cluster.workers
        scores = [(await cluster.score(prompt))[0] for prompt in prompts]
        assert decode.status().counts["prompt_tokens_computed"] == len(prompts)
        # A window or a state is kept where the prompts part only once a second has shown where that is.
        again = 2 * 256 if name in ("ministral", "nemotron-h") else 256
        assert prefill.status().counts["prompt_tokens_computed"] <= sum(map(len, prompts)) - 5 * 256 + again

        await cluster.members.remove(prefill)
        await until(lambda: not cluster.router.fleet.prefills)
        for index, (prompt, expected) in enumerate(zip(prompts, scores, strict=True)):
            assert await cluster.score(prompt, cache_salt=f"uncached {index}") == (expected, len(prompt))


@every_kind
async def test_a_prefix_is_pulled_with_its_scores(start, name):
    examples = random_prompt(330, seed=0)
    async with start(name, decodes=2) as cluster:
        await cluster.members.remove(cluster.workers[0])
        await until(lambda: not cluster.router.fleet.prefills)
        first, second = (cluster.router.fleet.decodes[worker.id] for worker in cluster.workers[1:])
        second.takes = lambda length=0: False
        expected, _ = await cluster.score(examples)
        await cluster.score(examples)  # Only now is a window or a state kept before the last block.
        first.takes = second.__dict__.pop("takes")
        assert (await cluster.score(examples[:200], logprobs=1))[1] == 200, "it has no scores with one alternative"
        assert cluster.total("pulls") == 0
        assert await cluster.score(examples) == (expected, 330 - 256)
        assert [cluster.total(name) for name in ("pulls", "pulls_failed", "pulls_evicted")] == [1, 0, 0]


async def test_decode_lends_the_scores_of_a_hand_off_and_their_eviction_costs_a_recompute(start, monkeypatch):
    examples = random_prompt(330, seed=0)
    async with start() as cluster:
        expected, _ = await cluster.score(examples)
        await cluster.swap(cluster.workers[0], cluster.make(PrefillService))
        assert await cluster.score(examples) == (expected, 330 - 256)
        assert cluster.total("pulled_tokens") == 256

        await cluster.swap(cluster.workers[0], cluster.make(PrefillService))
        kv_cache = cluster.workers[1].engine.scheduler.kv_cache
        lend = kv_cache.lend
        monkeypatch.setattr(kv_cache, "lend", lambda keys: kv_cache.scores._blocks.clear() or lend(keys))
        assert await cluster.score(examples) == (expected, 330)
        assert [cluster.total(name) for name in ("pulls", "pulls_failed", "pulls_evicted")] == [0, 0, 1]


async def test_by_cost_an_idle_decode_worker_computes_a_short_prompt_and_hands_off_a_long_one(start):
    async with start(always_hand_off=False) as cluster:
        for worker in cluster.workers:  # As on an H100.
            worker.engine.pace.note = lambda *_: 0.006
            worker.engine.pace.step_seconds, worker.engine.pace.token_seconds = 0.006, 17e-6
            worker.announce()
        await asyncio.sleep(0.1)
        for length in 200, 1500:
            await cluster.turn(random_prompt(length))
        status = cluster.workers[1].status()
        assert (status.local_prefills["cheaper"], status.counts["handoffs"]) == (1, 1)
