"""What can go wrong between an upload and prefill's use of the embedding."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import grpc
import httpx
import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import FatalRequestError, InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.settings import EngineSettings
from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service import cache, service
from ekiden.encoder_service.plan import plan_encoder
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.encoder_service.service import EncoderService
from ekiden.engine.engine import Engine
from ekiden.prefill_service.service import PrefillService
from ekiden.router.chat.conversation import Conversation, Turn
from ekiden.router.inputs.image_files import ImageFiles, ImageSource
from ekiden.router.request import Request
from ekiden.router.router import Router
from ekiden.worker.monitoring import monitored
from tests.in_one_loop import WEIGHTS, Members, joined, until, whole_answer
from tests.plans import memory_for, plan_for
from tests.servers import free_port
from tests.vision import file_of, picture

ENCODER_BLOCKS = 9
SMALL_FILES = [file_of(picture(200, 150, seed)) for seed in range(2)]  # A page each.
FILES = [file_of(picture(500, 400, seed)) for seed in range(9)]  # Each fills three blocks.


@dataclass
class Trio:
    router: Router
    members: Members
    prefill: PrefillService
    decode: DecodeService
    encoder: EncoderService

    async def ask(self, *files, max_tokens=5):
        """Each call has its own salt, so it is never served from a cache."""
        prompt = Conversation([Turn("user", [*(ImageSource("image", file) for file in files), "And?"])])
        fields = {"max_tokens": max_tokens, "seed": 0, "logprobs": 1, "ignore_eos": True}
        return await whole_answer(self.router, Request("", [prompt], fields, secrets.token_hex()))

    def is_idle(self):
        statuses = [worker.status() for worker in (self.prefill, self.decode, self.encoder)]
        return not any(
            one.blocks["held"] or one.running or one.waiting or one.counts["embedding_pages_held"] for one in statuses
        )

    def resubmissions(self, reason):
        return self.router.metrics.registry.get_sample_value("ekiden_resubmissions_total", {"reason": reason}) or 0


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def started(request, checkpoint):
    folder, settings = checkpoint("qwen3-vl"), {"device": request.param, "max_step_tokens": 100}
    model = Checkpoint(str(folder))
    engines = [
        Engine(model, plan_for(folder, samples, memory=memory_for(folder, 16, samples, **settings), **settings))
        for samples in (False, True)
    ]
    plan = plan_encoder(model, EngineSettings(**settings), neighbours=2)
    budget = replace(plan.budget, memory_bytes=plan.budget.memory_for(ENCODER_BLOCKS * 64))
    runner = EncoderRunner(model, replace(plan, budget=budget))

    @asynccontextmanager
    async def start():
        workers = (
            PrefillService(model, engines[0], WEIGHTS),
            DecodeService(model, engines[1], WEIGHTS),
            EncoderService(model, runner, WEIGHTS),
        )
        async with joined(model, workers) as (router, members):
            yield (trio := Trio(router, members, *workers))
            await until(trio.is_idle)

    start.model = model
    yield start
    for engine in engines:
        engine.close()


async def test_stale_nan_in_every_pool_changes_nothing(started):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
    async with started() as trio:
        pools = trio.encoder.runner.storage.pools[0], trio.prefill.engine.runner.embeddings.pools[0]
        for pool in pools:
            pool.fill_(0xFF)
            assert pool.all()
        assert await trio.ask(FILES[0]) == expected
        assert not trio.prefill.engine.runner.embeddings.rows.isnan().any()


async def test_a_burst_beyond_the_encoders_pool_is_served_without_a_retry(started):
    async with started() as trio:
        alone = [await trio.ask(file) for file in FILES]
        assert await asyncio.gather(*map(trio.ask, FILES)) == alone
        assert trio.resubmissions("handoff_failed") == 0


async def test_requests_whose_images_fill_the_encoders_pool_all_end(started, monkeypatch):
    monkeypatch.setattr(cache, "GRACE_SECONDS", 2)  # Longer than a step on a busy machine.
    async with started() as trio:
        groups = FILES[:3], FILES[3:6], FILES[6:]
        alone = [await trio.ask(*files) for files in groups]
        encode = trio.encoder._encode

        async def interleaved(digest, file, demand):
            """So each prompt has its first image in the pool before any has its second."""
            await asyncio.sleep(0.1 * (FILES.index(file) % 3))
            return await encode(digest, file, demand)

        monkeypatch.setattr(trio.encoder, "_encode", interleaved)
        assert await asyncio.gather(*(trio.ask(*files) for files in groups)) == alone
        assert trio.resubmissions("handoff_failed") <= 3


async def test_images_that_no_encoder_could_hold_together_are_refused(started, monkeypatch):
    monkeypatch.setattr(cache, "GRACE_SECONDS", 0.1)
    async with started() as trio:
        with pytest.raises(InvalidRequestError, match="have 768 tokens, and an encoder holds 576"):
            await trio.ask(*FILES[:4])


@pytest.mark.parametrize("stage", ["decoding", "encoding", "prefilling"])
async def test_a_cancel_at_any_stage_leaves_nothing_held(started, hold_up, stage):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
        gate, reached = {
            "decoding": lambda: (hold_up(service, "decode_picture"), lambda: trio.encoder.status().waiting),
            "encoding": lambda: (hold_up(trio.encoder.runner.graphs, "run"), lambda: trio.encoder.status().running),
            "prefilling": lambda: (
                hold_up(trio.prefill.engine.runner, "launch"),
                lambda: trio.prefill.status().counts["embedding_pages_held"],
            ),
        }[stage]()
        asking = asyncio.create_task(trio.ask(FILES[1]))
        await until(reached)
        asking.cancel()
        await asyncio.wait([asking])
        following = asyncio.create_task(trio.ask(FILES[0]))
        await asyncio.sleep(0.05)
        gate.set()
        assert await following == expected


@pytest.mark.parametrize("queue_is_full", [False, True])
async def test_an_embedding_that_was_evicted_is_uploaded_again(started, monkeypatch, queue_is_full):
    async with started() as trio:
        expected, lend = await trio.ask(FILES[0]), trio.encoder.lend

        def evict_first(opening, offer):
            if opening.first_blocks[0] and not trio.resubmissions("handoff_failed"):  # In the middle of the image.
                trio.encoder.cache._free += trio.encoder.cache._entries.pop(opening.image).blocks
                if queue_is_full:
                    monkeypatch.setattr(service, "MAX_QUEUED_IMAGES", 0)
                    asyncio.get_running_loop().call_later(1, setattr, service, "MAX_QUEUED_IMAGES", 1)
            return lend(opening, offer)

        monkeypatch.setattr(trio.encoder, "lend", evict_first)
        assert await trio.ask(FILES[0]) == expected
        assert (trio.resubmissions("handoff_failed"), trio.encoder.status().counts["images_encoded"]) == (1, 3)


@pytest.mark.parametrize("stage", ["decoding", "prefilling"])
async def test_another_encoder_takes_over_from_one_that_is_gone(started, hold_up, stage):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
        decoding = stage == "decoding"
        gate = hold_up(service, "decode_picture") if decoding else hold_up(trio.prefill.engine.runner, "launch")
        asking = asyncio.create_task(trio.ask(FILES[0]))
        await until(lambda: trio.encoder.status().waiting if decoding else trio.prefill.status().running)
        await trio.members.remove(trio.encoder)
        trio.encoder = EncoderService(started.model, trio.encoder.runner, WEIGHTS)
        await trio.members.add(trio.encoder)
        gate.set()
        assert await asking == expected
        assert trio.resubmissions("encoder_lost" if decoding else "handoff_failed") == 1


async def test_a_call_whose_channel_closes_is_tried_again(started, hold_up):
    async with started() as trio:
        expected, gate = await trio.ask(FILES[0]), hold_up(service, "decode_picture")
        (link,), calls = trio.router.fleet.encoders.values(), []
        encode = link.encoder.Encode
        link.encoder.Encode = lambda *arguments, **options: calls.append(encode(*arguments, **options)) or calls[-1]
        asking = asyncio.create_task(trio.ask(FILES[0]))
        await until(lambda: trio.encoder.status().waiting)
        calls[0].cancel()  # As closing its channel does.
        gate.set()
        assert await asking == expected
        assert (trio.resubmissions("handed_over"), trio.resubmissions("encoder_lost")) == (1, 0), "nobody has died"


async def test_an_exception_on_one_image_is_no_death_and_harms_no_other(started, monkeypatch):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
        with monkeypatch.context() as patch:
            patch.setattr(service, "decode_picture", lambda *_: 1 / 0)
            with pytest.raises(UnavailableError, match="an encoder failed on it"):
                await trio.ask(FILES[1])
        assert (await trio.ask(FILES[0]), trio.resubmissions("encoder_lost")) == (expected, 0)


async def test_an_image_waits_for_a_prefill_worker_as_decode_never_computes_it(started):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
        await trio.members.remove(trio.prefill)
        await until(lambda: not trio.router.fleet.prefills)
        asking = asyncio.create_task(trio.ask(FILES[0]))
        await until(lambda: trio.resubmissions("needs_prefill"))
        trio.prefill = PrefillService(started.model, trio.prefill.engine, WEIGHTS)
        await trio.members.add(trio.prefill)
        assert await asking == expected
        assert not any(trio.decode.status().local_prefills.values())


async def test_a_full_queue_is_refused_and_a_missing_encoder_is_not_awaited_for_ever(started, hold_up, monkeypatch):
    monkeypatch.setattr(service, "MAX_QUEUED_IMAGES", 1)
    async with started() as trio:
        gate, asking = hold_up(service, "decode_picture"), asyncio.create_task(trio.ask(FILES[0]))
        await until(lambda: trio.encoder.status().waiting)
        with pytest.raises(OverloadedError, match="too many images"):
            await trio.ask(FILES[1])
        gate.set()
        await asking
        await trio.members.remove(trio.encoder)
        await until(lambda: not trio.router.fleet.encoders)
        monkeypatch.setattr("ekiden.router.router.WORKER_WAIT_SECONDS", 0.3)
        with pytest.raises(UnavailableError, match="no encoder worker has been up for"):
            await trio.ask(FILES[0])


async def test_a_new_router_allows_a_while_for_its_first_encoder(started, monkeypatch):
    def without_an_encoder(expected):
        return joined(
            started.model,
            [type(one)(started.model, one.engine, WEIGHTS) for one in (trio.prefill, trio.decode)],
            expected,
        )

    async with started() as trio:
        answer = await trio.ask(FILES[0])
    async with without_an_encoder(expected=False) as (trio.router, members):
        asking = asyncio.create_task(trio.ask(FILES[0]))
        await asyncio.sleep(0.3)
        await members.add(EncoderService(started.model, trio.encoder.runner, WEIGHTS))
        assert await asking == answer
    for expected, seconds in (True, 600), (False, 0.2):
        monkeypatch.setattr("ekiden.router.fleet.fleet.WORKER_WAIT_SECONDS", seconds)
        async with without_an_encoder(expected) as (trio.router, _):
            with pytest.raises(UnavailableError, match="no encoder is up"):
                await trio.ask(FILES[0])


async def test_calls_that_a_living_encoder_drops_are_no_deaths(started, monkeypatch):
    monkeypatch.setattr("ekiden.router.inputs.encoders._NEWS_POLLS", 1)
    async with started() as trio:
        expected, answer, drops = await trio.ask(FILES[0]), trio.encoder._answer, [1, 2, 3]

        async def drop(image, context):
            if drops and drops.pop():
                await context.abort(grpc.StatusCode.CANCELLED, "")
            return await answer(image, context)

        monkeypatch.setattr(trio.encoder, "_answer", drop)
        assert await trio.ask(FILES[0]) == expected
        count = trio.router.metrics.registry.get_sample_value
        assert count("ekiden_resubmissions_total", {"reason": "encoder_lost"}) == count("ekiden_trials_total") == 0
        drops += range(1, 9)
        with pytest.raises(OverloadedError, match="has dropped 5 calls"):
            await trio.ask(FILES[0])


async def test_an_image_that_kills_encoders_is_tried_alone_and_then_refused(started, hold_up):
    async with started() as trio:
        gate, asking = hold_up(service, "decode_picture"), asyncio.create_task(trio.ask(FILES[0]))
        for alone in False, False, True:
            await until(lambda: trio.encoder.status().waiting)
            assert trio.encoder.status().reserved is alone
            await trio.members.remove(trio.encoder)
            trio.encoder = EncoderService(started.model, trio.encoder.runner, WEIGHTS)
            await trio.members.add(trio.encoder)
        with pytest.raises(FatalRequestError):
            await asking
        gate.set()


@pytest.mark.parametrize("role", ["prefill", "decode", "encoder"])
async def test_a_worker_fails_its_probes_only_while_its_device_is_stuck(started, hold_up, monkeypatch, role):
    monkeypatch.setattr("ekiden.worker.worker.STUCK_SECONDS", {"cpu": 0.3, "cuda": 0.3})
    async with started() as trio:
        worker, port = getattr(trio, role), free_port()
        async with monitored(worker, "127.0.0.1", port), httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http:

            async def probes():
                await asyncio.sleep(0.35)
                return [(await http.get(route)).status_code for route in ("/health", "/live")]

            gate = (
                hold_up(worker.runner.graphs, "run") if role == "encoder" else hold_up(worker.engine.runner, "launch")
            )
            asking = asyncio.create_task(trio.ask(FILES[0]))
            await until(lambda: worker.busy_since)
            assert await probes() == [503, 503]
            assert (worker.status().queued_tokens > 192) == (role != "encoder")
            gate.set()
            await asking
            assert await probes() == [200, 200]
            labels = f'{{role="{role}",worker="{worker.id}"}}'
            assert f"ekiden_worker_running{labels} 0.0" in (await http.get("/metrics")).text


async def test_a_prompt_that_cannot_fit_is_refused_before_all_its_images_are_encoded(started, monkeypatch):
    monkeypatch.setattr(cache, "GRACE_SECONDS", 0)
    async with started() as trio:
        with pytest.raises(InvalidRequestError, match=r"max_tokens: at most .* or more"):
            await trio.ask(FILES[0], max_tokens=5000)
        assert trio.encoder.status().counts["images_encoded"] == 0
        with pytest.raises(InvalidRequestError, match="no room is left"):
            await trio.ask(*(file_of(picture(500, 400, seed)) for seed in range(24)))
        await until(trio.is_idle)
        assert trio.encoder.status().counts["images_encoded"] < 16


async def test_files_that_no_queue_could_hold_together_are_a_bad_request(started, monkeypatch):
    monkeypatch.setattr("ekiden.router.inputs.image_loader.MAX_BYTES_OF_ALL_IMAGES", len(FILES[0]) + 1)
    async with started() as trio:
        with pytest.raises(InvalidRequestError, match="bytes in all"):
            await trio.ask(*FILES[:2])


async def test_no_url_is_fetched_until_its_host_is_allowed():
    visits = []
    async with await asyncio.start_server(lambda *ends: visits.append(ends), "127.0.0.1") as site:
        url = f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}/"
        for hosts in (), ("*.test",):
            with pytest.raises(InvalidRequestError, match="--image-hosts"):
                await ImageFiles(hosts).read(ImageSource("image", url))
    assert visits == []
