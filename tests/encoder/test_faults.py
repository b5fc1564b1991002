"""What can go wrong between an upload and a worker's use of the embedding."""

import asyncio

import httpx
import pytest

from ekiden.core.errors import FatalRequestError, InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.rpc import listen
from ekiden.encoder_service import runner, service, supply
from ekiden.encoder_service.service import EncoderService
from ekiden.router.inputs.image_files import ImageFiles, ImageSource
from ekiden.router.inputs.supply import SupplyCall
from ekiden.worker.monitoring import WorkerProbe, monitored
from tests.encoder.trio import FILES, SMALL_FILES
from tests.in_one_loop import WEIGHTS, joined, until
from tests.servers import free_port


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


async def test_a_damaged_later_image_is_a_400_and_no_failed_transfer(started):
    async with started() as trio:
        with pytest.raises(InvalidRequestError, match="cut off"):
            await asyncio.create_task(trio.ask(*FILES[:3], FILES[3][:-200]))
        await until(trio.is_idle)
        assert (trio.count("embedding_pulls_failed"), trio.count("handoffs_failed")) == (0, 0)


async def test_a_refusal_that_comes_as_the_first_image_is_ready_ends_the_request(started, monkeypatch):
    def hold_back(call, event):
        if event.refusal and not refusal.done():
            refusal.set_result(event)
        else:
            handle(call, event)

    async def ready_with_the_refusal(call, index):
        seconds = await await_ready(call, index)
        asyncio.get_running_loop().call_soon(handle, call, await refusal)
        return seconds

    handle, await_ready, refusal = SupplyCall._handle, SupplyCall.await_ready, asyncio.Future()
    monkeypatch.setattr(SupplyCall, "_handle", hold_back)
    monkeypatch.setattr(SupplyCall, "await_ready", ready_with_the_refusal)
    async with started() as trio, asyncio.timeout(10):
        with pytest.raises(InvalidRequestError, match="cut off"):
            await asyncio.create_task(trio.ask(FILES[0], FILES[3][:-200]))


async def test_a_router_that_sends_no_file_loses_its_place(started, monkeypatch):
    monkeypatch.setattr(supply, "FILE_SECONDS", 0.2)
    monkeypatch.setattr("ekiden.router.inputs.images._NEWS_POLLS", 1)
    async with started() as trio:
        with monkeypatch.context() as patch:
            patch.setattr(supply.PromptSupply, "receive", lambda *_: None)
            with pytest.raises(OverloadedError, match="has dropped 5 calls"):
                await trio.ask(FILES[0])
        count = trio.router.metrics.registry.get_sample_value
        assert trio.resubmissions("encoder_lost") == count("ekiden_trials_total") == 0, "nobody has died"
        await until(trio.is_idle)


@pytest.mark.parametrize("stage", ["decoding", "encoding", "prefilling"])
async def test_a_cancel_at_any_stage_leaves_nothing_held(started, hold_up, stage):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
        gate, reached = {
            "decoding": lambda: (hold_up(runner, "decode_picture"), lambda: trio.encoder.status().waiting),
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


async def test_an_embedding_that_is_evicted_before_its_pull_is_encoded_again(started, monkeypatch):
    async with started() as trio:
        expected, lend, encoder = await trio.ask(*SMALL_FILES), trio.encoder.lend, trio.encoder.scheduler
        evicted = []

        def evict_once(opening, offer):
            if not evicted:
                evicted.extend(encoder.cache.make_room(len(encoder.cache._free) + 1, [opening.image]))
                encoder.note_pulled(opening.image)
            return lend(opening, offer)

        monkeypatch.setattr(trio.encoder, "lend", evict_once)
        assert await trio.ask(*SMALL_FILES) == expected
        assert (trio.resubmissions("handoff_failed"), trio.count("images_encoded")) == (0, 5)


@pytest.mark.parametrize("stage", ["decoding", "prefilling"])
async def test_another_encoder_takes_over_from_one_that_is_gone(started, hold_up, stage):
    async with started() as trio:
        expected = await trio.ask(FILES[0])
        decoding = stage == "decoding"
        gate = hold_up(runner, "decode_picture") if decoding else hold_up(trio.prefill.engine.runner, "launch")
        asking = asyncio.create_task(trio.ask(FILES[0]))
        await until(lambda: trio.encoder.status().waiting if decoding else trio.prefill.status().running)
        await trio.members.remove(trio.encoder)
        trio.encoder = EncoderService(started.model, trio.encoder.runner, WEIGHTS)
        await trio.members.add(trio.encoder)
        gate.set()
        assert await asking == expected
        assert (trio.resubmissions("encoder_lost"), trio.resubmissions("handoff_failed")) == (1, not decoding)


async def test_a_call_whose_channel_closes_is_tried_again(started, hold_up):
    async with started() as trio:
        expected, gate = await trio.ask(FILES[0]), hold_up(runner, "decode_picture")
        (link,), calls = trio.router.fleet.encoders.values(), []
        encode = link.encoder.Supply
        link.encoder.Supply = lambda *arguments, **options: calls.append(encode(*arguments, **options)) or calls[-1]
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
            patch.setattr(runner, "decode_picture", lambda *_: 1 / 0)
            with pytest.raises(UnavailableError, match="an encoder failed on it"):
                await asyncio.create_task(trio.ask(FILES[1]))
        assert (await trio.ask(FILES[0]), trio.resubmissions("encoder_lost")) == (expected, 0)


async def test_decode_computes_images_itself_with_the_same_bits(started):
    async with started() as trio:
        expected = await trio.ask(*FILES[:2], *SMALL_FILES)
        await trio.members.remove(trio.prefill)
        await until(lambda: not trio.router.fleet.prefills)
        assert await trio.ask(*FILES[:2], *SMALL_FILES) == expected
        status = trio.decode.status()
        assert (status.local_prefills["no_prefill_worker"], status.counts["embedding_pages_received"]) == (1, 8)


async def test_a_full_queue_is_refused_and_a_missing_encoder_is_not_awaited_for_ever(started, hold_up, monkeypatch):
    monkeypatch.setattr(service, "MAX_PROMPTS", 1)
    async with started() as trio:
        gate, asking = hold_up(runner, "decode_picture"), asyncio.create_task(trio.ask(FILES[0]))
        await until(lambda: trio.encoder.status().waiting)
        with pytest.raises(OverloadedError, match="too many prompts"):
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


async def test_an_image_that_kills_encoders_is_tried_alone_and_then_refused(started, hold_up):
    async with started() as trio:
        gate, asking = hold_up(runner, "decode_picture"), asyncio.create_task(trio.ask(FILES[0]))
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
        async with (
            monitored(WorkerProbe(worker), listen("127.0.0.1", port, "")),
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http,
        ):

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


async def test_a_prompt_that_cannot_fit_is_refused_before_an_image_is_encoded(started):
    async with started() as trio:
        with pytest.raises(InvalidRequestError, match=r"max_tokens: .* you requested at least"):
            await trio.ask(FILES[0], max_tokens=5000)
        with pytest.raises(InvalidRequestError, match="no room is left"):
            await trio.ask(*FILES * 3)
        assert trio.count("images_encoded") == 0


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
