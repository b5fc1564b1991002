"""Two workers of each role behind one router. A worker that is removed dies, as far as the others can tell."""

import asyncio
import gc
import json
import math
import secrets
from contextlib import asynccontextmanager, closing

import psutil
import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import FatalRequestError, UnavailableError
from ekiden.core.tracing import Span
from ekiden.decode_service.service import DecodeService
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.transport import Connection, TransferError
from ekiden.prefill_service.service import PrefillService
from ekiden.protos.internal_pb2 import Trace
from ekiden.router.admission import Admission
from ekiden.router.metrics import Metrics
from ekiden.router.record import RequestRecord
from ekiden.router.recovery.quarantine import Quarantine, Trial
from ekiden.router.request import Request
from tests.checkpoints import random_prompt
from tests.in_one_loop import WEIGHTS, client_of, joined, until, whole_answer
from tests.plans import memory_for, plan_for

PROMPT, OTHER = random_prompt(200, seed=0), random_prompt(150, seed=1)
FIELDS = {"max_tokens": 150, "seed": 0, "logprobs": 2, "ignore_eos": True, "n": 2, "frequency_penalty": 0.5}


class Cluster:
    def __init__(self, router, members, checkpoint, workers):
        self.router, self.members, self._checkpoint, self.workers = router, members, checkpoint, workers

    def role(self, role):
        return [worker for worker in self.workers if worker.role == role]

    def count(self, name, **labels):
        return self.router.metrics.registry.get_sample_value(f"ekiden_{name}", labels)

    async def ask(self, prompt=PROMPT, priority=0, salt=None, **fields):
        request = Request(
            "", [prompt], FIELDS | fields, secrets.token_hex() if salt is None else salt, priority=priority
        )
        return await whole_answer(self.router, request)

    async def holder(self, role, prompt=PROMPT, generated=0):
        """The worker that has this prompt, once it is that far."""

        def find():
            sequences = ((worker, one) for worker in self.role(role) for one in worker.engine.scheduler.running)
            far = len(prompt) - 1 + generated
            return next((w for w, one in sequences if one.tokens[:9] == prompt[:9] and len(one.tokens) >= far), None)

        await until(find)
        return find()

    async def remove(self, worker):
        self.workers.remove(worker)
        await self.members.remove(worker)
        await until(lambda: not worker.engine.scheduler.sequences)

    async def revive(self, dead, wait=True):
        self.workers.append(worker := type(dead)(self._checkpoint, dead.engine, WEIGHTS))
        await self.members.add(worker)
        if wait:
            await self.joined()

    async def joined(self):
        await until(lambda: {link.id for link in self.router.fleet.workers} == {worker.id for worker in self.workers})

    async def restart(self, worker):
        await self.remove(worker)
        await self.revive(worker)


@pytest.fixture(scope="module")
def start(tiny):
    checkpoint, settings = Checkpoint(str(tiny)), {"device": "cpu", "max_step_tokens": 100, "max_requests": 4}
    engines = {
        service: [
            Engine(checkpoint, plan_for(tiny, samples, memory=memory_for(tiny, 80, samples, **settings), **settings))
            for _ in range(2)
        ]
        for service, samples in ((PrefillService, False), (DecodeService, True))
    }

    @asynccontextmanager
    async def started(count=2):
        workers = [service(checkpoint, one, WEIGHTS) for service, own in engines.items() for one in own[:count]]
        async with joined(checkpoint, workers) as (router, members):
            await (cluster := Cluster(router, members, checkpoint, workers)).joined()
            yield cluster
            await until(
                lambda: not any(worker.status().blocks["held"] or worker.status().reserved for worker in workers)
            )
            assert cluster.count("sequences") == cluster.count("queued") == 0

    yield started
    for engine in (engine for own in engines.values() for engine in own):
        engine.close()


async def test_conversations_return_to_the_workers_that_hold_them(start):
    async with start() as cluster:

        async def converse(seed):
            tokens = random_prompt(320, seed)
            for turn in range(4):
                tokens += random_prompt(128, seed=(seed, turn))
                tokens += (await cluster.ask(tokens, salt="", n=1, max_tokens=64))[0].token_ids

        await asyncio.gather(*map(converse, range(4)))
        # A turn's last token is never computed, so its last block stays partial.
        assert cluster.count("cached_tokens_total") >= 0.9 * 4 * sum(320 + 192 * turn - 64 for turn in (1, 2, 3))
        assert all(worker.status().counts["handoffs"] for worker in cluster.role("decode"))


async def test_requests_wait_for_the_only_worker_to_restart_or_for_their_deadline(start, monkeypatch):
    async with start(1) as cluster, client_of(cluster.router) as client:
        expected = await cluster.ask(stop=["zz"])
        under_way = asyncio.create_task(cluster.ask(stop=["zz"]))
        await cluster.remove(dead := await cluster.holder("decode", generated=20))
        await until(lambda: not cluster.router.fleet.ready)
        new = asyncio.create_task(cluster.ask(stop=["zz"]))
        late = await client.post("/v1/completions", json={"prompt": "a", "deadline_seconds": 0.3})
        assert (late.status_code, late.json()["error"]["type"]) == (504, "timeout_error")
        assert [(await client.get(probe)).status_code for probe in ("/health", "/ready")] == [503, 200]
        await cluster.revive(dead)
        assert await under_way == await new == expected

        monkeypatch.setattr("ekiden.router.router.WORKER_WAIT_SECONDS", 0.5)
        await cluster.remove(cluster.role("decode")[0])
        with pytest.raises(UnavailableError, match="no decode worker has been up for"):
            await cluster.ask()
        assert (await client.get("/ready")).status_code == 503


@pytest.mark.parametrize("max_tokens", [None, 1500])
async def test_an_answer_ends_where_a_smaller_replacement_is_full(start, tiny, max_tokens):
    plan = plan_for(tiny, device="cpu", memory="700MiB", max_step_tokens=100, max_model_len=len(PROMPT) + 150)
    with closing(Engine(Checkpoint(str(tiny)), plan)) as smaller:
        async with start(1) as cluster:
            expected, under_way = await cluster.ask(), asyncio.create_task(cluster.ask(max_tokens=max_tokens))
            await cluster.remove(dead := await cluster.holder("decode", generated=5))
            dead.engine = smaller
            await cluster.revive(dead)
            assert await under_way == expected


async def test_a_deadline_ends_a_stream_with_an_error(start, hold_up):
    async with start(1) as cluster, client_of(cluster.router) as client:
        body = {"prompt": PROMPT, "stream": True, "deadline_seconds": 2, "max_tokens": 1500, "ignore_eos": True}
        asking = asyncio.create_task(client.post("/v1/completions", json=body))
        gate = hold_up((await cluster.holder("decode", generated=5)).engine.runner, "launch")
        last = json.loads((await asking).text.split("data: ")[-1])
        gate.set()
        assert last["error"]["message"] == "the deadline of 2 s has passed"


async def test_a_full_queue_refuses_and_lower_priorities_go_first(start, hold_up):
    async with start(1) as cluster, client_of(cluster.router) as client:
        cluster.router.admission = Admission(7, Metrics())
        scheduler, order = cluster.role("decode")[0].engine.scheduler, []
        gate = hold_up(cluster.role("prefill")[0].engine.runner, "launch")
        first = asyncio.create_task(cluster.ask(n=4))
        await until(lambda: scheduler.receiving)

        async def ask(priority):
            await cluster.ask(OTHER, priority, n=1, max_tokens=1)
            order.append(priority)

        scheduler._free_rows, rows = [], scheduler._free_rows  # So that they all wait, and then go one by one.
        waiting = [asyncio.create_task(ask(priority)) for priority in (5, -3, 1)]
        await until(lambda: len(scheduler.waiting) == 6)
        refused = await client.post("/v1/completions", content="not even read")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        gate.set()
        await asyncio.gather(first, *waiting)
        scheduler._free_rows += rows
        assert order == [-3, 1, 5]


async def test_a_stream_that_a_drain_moves_pulls_its_cache_from_the_worker_that_it_left(start):
    async with start() as cluster:
        expected, asking = await cluster.ask(n=1, max_tokens=400), asyncio.create_task(cluster.ask(n=1, max_tokens=400))
        leaving = await cluster.holder("decode", generated=200)
        before = sum(worker.status().counts["prompt_tokens_computed"] for worker in cluster.workers)
        await leaving.gate.drain(0)
        await cluster.remove(leaving)
        assert await asking == expected
        counts = [worker.status().counts for worker in (leaving, *cluster.workers)]
        assert sum(one["prompt_tokens_computed"] for one in counts) - before < 128
        assert [sum(one[name] for one in counts) for name in ("pulls", "pulls_failed")] == [1, 0]


@pytest.mark.parametrize(("seconds", "resubmitted"), [(20, 0), (0, 2)])
async def test_a_draining_decode_worker_finishes_or_hands_over(start, seconds, resubmitted):
    async with start() as cluster:
        expected, asking = await cluster.ask(), asyncio.create_task(cluster.ask())
        worker = await cluster.holder("decode", generated=10)
        handoffs = worker.status().counts["handoffs"]
        await worker.gate.drain(seconds)
        assert await asking == expected
        assert cluster.count("resubmissions_total", reason="handed_over") == resubmitted
        await asyncio.gather(*(cluster.ask(max_tokens=1) for _ in range(4)))
        assert worker.status().counts["handoffs"] == handoffs


async def test_a_draining_prefill_worker_finishes_its_loans_and_turns_others_away(start, hold_up):
    async with start() as cluster:
        expected = await cluster.ask()
        gates = [hold_up(worker.engine.runner, "launch") for worker in cluster.role("prefill")]
        asking = asyncio.create_task(cluster.ask())
        worker = await cluster.holder("prefill")
        link = cluster.router.fleet.prefills[worker.id]
        link.update = lambda status: None  # As if the news were late.
        draining = asyncio.create_task(worker.gate.drain(20))
        others = asyncio.gather(*(cluster.ask(n=1, max_tokens=1) for _ in range(4)))
        await until(lambda: cluster.count("resubmissions_total", reason="handed_over"))
        link.status.draining = True
        for gate in gates:
            gate.set()
        await asyncio.gather(draining, others)
        assert await asking == expected
        assert not any(one.status().counts["handoffs_failed"] for one in cluster.role("decode"))


async def test_hand_offs_that_a_drained_prefill_worker_leaves_open_or_queued_have_not_failed(start, monkeypatch):
    async with start(1) as cluster:
        (prefill, decode), expected = cluster.workers, await cluster.ask(n=1, max_tokens=1)
        monkeypatch.setattr(prefill.engine.scheduler, "schedule", lambda: None)
        asking = asyncio.gather(*(cluster.ask(n=1, max_tokens=1) for _ in range(5)))
        await until(lambda: (prefill.status().waiting, decode.status().waiting) == (4, 1))
        draining = asyncio.create_task(prefill.gate.drain(0))
        await asyncio.sleep(0.3)  # As a process stays for its news to arrive.
        await cluster.remove(prefill)
        draining.cancel()
        assert await asking == [expected] * 5
        assert decode.status().counts["handoffs_failed"] == 0
        assert cluster.count("resubmissions_total", reason="handed_over") == 5


async def kill_whoever_runs(cluster, prompt, request, roles=("decode",)):
    """Until the request has ended. Returns the count of deaths."""

    def victims():
        workers = (worker for worker in cluster.workers if worker.role in roles)
        return [
            worker for worker in workers if any(x.tokens[:9] == prompt[:9] for x in worker.engine.scheduler.running)
        ]

    for deaths in range(20):
        await until(lambda: victims() or request.done())
        if request.done():
            return deaths
        await cluster.remove(victim := victims()[0])
        await cluster.revive(victim, wait=False)
    return math.inf


def ask_poison(client):
    body = {"prompt": PROMPT * 7, "max_tokens": 500, "ignore_eos": True}
    return asyncio.create_task(client.post("/v1/completions", json=body))


@pytest.mark.parametrize("roles", [["prefill", "decode"], ["decode"]])
async def test_a_request_that_kills_workers_fails_with_the_third(start, roles):
    async with start() as cluster, client_of(cluster.router) as client:
        poison = ask_poison(client)
        assert await kill_whoever_runs(cluster, PROMPT, poison, roles) == 3
        reply = await poison
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert reply.json()["error"]["message"] == str(FatalRequestError())


async def test_bisection_finds_it_among_innocent_requests_which_keep_their_bits(start):
    async with start(1) as cluster, client_of(cluster.router) as client:
        expected = await cluster.ask(OTHER, n=1, max_tokens=100)
        innocents = asyncio.gather(*(cluster.ask(OTHER, n=1, max_tokens=100) for _ in range(3)))
        # Two to become suspects, two to halve the four of them twice, and two beside those that were cleared.
        poison = ask_poison(client)
        assert await kill_whoever_runs(cluster, PROMPT, poison) <= 6
        assert (await poison).status_code == 500
        assert await innocents == [expected] * 3


async def test_many_suspects_are_cleared_together_and_others_are_served_meanwhile(start, hold_up):
    async with start(1) as cluster:
        expected, (worker,) = await cluster.ask([1, 2], n=1, max_tokens=12), cluster.role("decode")
        gate = hold_up(worker.engine.runner, "launch")
        suspects = asyncio.gather(*(cluster.ask([1, 2], n=1, max_tokens=12) for _ in range(30)))
        for _ in range(2):
            await until(lambda: len(worker.engine.scheduler.sequences) == 30)
            await cluster.restart(cluster.role("decode")[0])
        await until(lambda: len(worker.engine.scheduler.sequences) == 30)
        newcomer = asyncio.create_task(cluster.ask([1, 2], n=1, max_tokens=12))
        await until(lambda: len(worker.engine.scheduler.sequences) == 31)
        assert cluster.role("decode")[0].status().reserved
        gate.set()
        assert [*await suspects, await newcomer] == [expected] * 31
        assert cluster.count("resubmissions_total", reason="worker_lost") == 60
        assert cluster.count("resubmissions_total", reason="handed_over") == 0


async def test_of_two_routers_one_waits_for_the_quarantine_slot(start):
    async with start(1) as cluster:
        (link,), (worker,) = cluster.router.fleet.decodes.values(), cluster.role("decode")
        contexts = [cluster.router._context("", "", 0, 1, RequestRecord("test", Span(Trace()))) for _ in range(2)]
        with Trial(contexts[0].suspicion) as first, Trial(contexts[1].suspicion) as second:
            assert await Quarantine(Metrics()).enter(first, contexts[0], [link])
            waiting = asyncio.create_task(Quarantine(Metrics()).enter(second, contexts[1], [link]))
            await asyncio.sleep(0.2)
            assert not waiting.done()
            first.close()
            assert await waiting
            await asyncio.sleep(0.2)
            assert worker.status().reserved


async def test_a_request_that_only_saw_two_deaths_is_cleared_by_its_trial(start):
    async with start() as cluster:
        expected, asking = await cluster.ask(max_tokens=400), asyncio.create_task(cluster.ask(max_tokens=400))
        for generated in 10, 30:
            await cluster.restart(await cluster.holder("decode", generated=generated))
        assert await asking == expected
        assert cluster.count("trials_total") >= 1


async def test_a_grammar_a_bias_and_prompt_scores_survive_a_death(start):
    async def ask(cluster):
        fields = FIELDS | {"ignore_eos": False, "max_tokens": 400, "logit_bias": {70: 2}}
        fields["structured_outputs"] = {
            "json": {"type": "array", "items": {"enum": ["駅伝", 12.5]}, "minItems": 30, "maxItems": 30}
        }
        return [
            (one.text, one.logprobs, list(one.echo.logprobs))
            for one in await whole_answer(cluster.router, Request("", [PROMPT], fields, prompt_logprobs=1))
        ]

    async with start() as cluster:
        expected, asking = await ask(cluster), asyncio.create_task(ask(cluster))
        await cluster.restart(await cluster.holder("decode", generated=23))
        assert await asking == expected
        assert cluster.count("resubmissions_total", reason="worker_lost") == 2
        assert [(len(json.loads(text)), len(scores)) for text, _, scores in expected] == [(30, 199)] * 2


async def test_a_worker_that_falls_silent_is_taken_out_though_it_answers_pings(start, monkeypatch, hold_up):
    async with start(1) as cluster:
        expected, asking = await cluster.ask(), asyncio.create_task(cluster.ask())
        gate = hold_up((await cluster.holder("decode", generated=5)).engine.runner, "launch")
        monkeypatch.setattr("ekiden.router.fleet.fleet._TICK_SECONDS", 0.05)
        monkeypatch.setattr("ekiden.worker.worker._QUIET_SECONDS", 999)
        cluster.role("decode")[0].announce()
        await until(lambda: cluster.count("resubmissions_total", reason="worker_lost"))
        monkeypatch.setattr("ekiden.router.fleet.fleet._TICK_SECONDS", 999)
        gate.set()
        assert await asking == expected


async def test_suspects_wait_for_a_worker_side_by_side_and_a_routers_own_fault_ends_a_request(start, monkeypatch):
    monkeypatch.setattr("ekiden.router.recovery.choice.DEATHS_BEFORE_QUARANTINE", 1)
    monkeypatch.setattr("ekiden.router.router.WORKER_WAIT_SECONDS", 0.5)
    async with start(1) as cluster:
        asking = asyncio.gather(*(cluster.ask(n=1) for _ in range(4)), return_exceptions=True)
        await until(lambda: len(cluster.role("decode")[0].engine.scheduler.running) == 4)
        await cluster.remove(dead := cluster.role("decode")[0])
        assert set(map(type, await asking)) == {UnavailableError}

        await cluster.revive(dead)
        asking = asyncio.create_task(cluster.ask())
        monkeypatch.setattr(cluster.router._quarantine, "enter", None)
        monkeypatch.setattr("ekiden.router.recovery.choice.Wait.pause", lambda *_: asyncio.sleep(0.05))
        await cluster.restart(await cluster.holder("decode", generated=5))
        with pytest.raises(UnavailableError, match="could not submit"):
            await asking


async def test_after_two_failed_handoffs_decode_computes_the_prompt(start, monkeypatch):
    def refuse(*_):
        raise TransferError("the link is cut")

    async with start(1) as cluster:
        expected, (decode,) = await cluster.ask(n=1), cluster.role("decode")
        monkeypatch.setattr(Connection, "read", refuse)
        assert await cluster.ask(n=1) == expected
        assert (decode.status().counts["handoffs_failed"], decode.status().local_prefills["handoffs_failed"]) == (2, 1)


async def test_fifty_restarts_of_a_peer_leave_memory_and_descriptors_flat(start, monkeypatch):
    monkeypatch.setattr("ekiden.core.membership._POLL_SECONDS", 0.01)
    async with start(1) as cluster:
        process, samples = psutil.Process(), []
        for _ in range(6):
            for _ in range(10):
                await cluster.restart(dead := cluster.role("prefill")[0])
                dead.transport._lender = None  # It would have gone with its process.
                await cluster.ask(OTHER, max_tokens=1)
            await asyncio.sleep(0.2)
            gc.collect()
            samples.append((process.memory_info().rss, process.num_fds()))
        assert cluster.role("decode")[0].status().counts["handoffs"] == 60
        (memory, descriptors), (later_memory, later_descriptors) = samples[0], samples[-1]
        assert later_descriptors <= descriptors + 5
        assert later_memory - memory < 30 * 2**20
