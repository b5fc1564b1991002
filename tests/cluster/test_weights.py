"""One set of weights makes an answer, and the reply says which. The workers here all have one config."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import UnavailableError
from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service.service import EncoderService
from ekiden.prefill_service.service import PrefillService
from ekiden.router.request import Request
from tests.checkpoints import edit_checkpoint, overflow_at, random_prompt, write_tokenizer
from tests.in_one_loop import client_of, joined, load_worker, until, whole_answer
from tests.servers import bits
from tests.vision import data_url, picture

FIELDS = {"max_tokens": 300, "seed": 0, "ignore_eos": True}
BODY = {"prompt": [1, 2, 3], "max_tokens": 8, "seed": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}


def negate(pattern):
    def edit(tensors):
        next(tensor for name, tensor in sorted(tensors.items()) if pattern in name and tensor.dim() == 2).neg_()

    return edit


@pytest.fixture
def load(request):
    def loaded(service, model, **settings):
        if hasattr(worker := load_worker(service, model, **settings), "engine"):
            request.addfinalizer(worker.engine.close)
        return worker

    return loaded


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    return edit_checkpoint(tiny, tmp_path_factory.mktemp("other") / "model", negate("down_proj"))


@asynccontextmanager
async def cluster_of(model, *workers):
    async with joined(Checkpoint(str(model)), workers) as (router, members), client_of(router) as client:
        await until(lambda: len(router.fleet.workers) == len(workers))
        yield router, members, client


async def complete(client, **fields):
    reply = await client.post("/v1/completions", json=BODY | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["system_fingerprint"], repr(bits(reply.json()["choices"][0]))


async def begin_stream(router, worker):
    async def ask():
        return (await whole_answer(router, Request("", [[1, 2, 3]], FIELDS)))[0]

    stream = asyncio.create_task(ask())
    await until(lambda: any(len(sequence.tokens) > 10 for sequence in worker.engine.scheduler.running))
    return stream


async def test_each_reply_has_the_fingerprint_of_the_weights_that_made_it(tiny, other, load):
    first, second = load(DecodeService, tiny), load(DecodeService, other)
    async with cluster_of(tiny, first, second) as (router, members, client):
        answers = set(await asyncio.gather(*(complete(client) for _ in range(12))))
        assert len(answers) == len(dict(answers)) == len({answer for _, answer in answers}) == 2
        assert len({worker["weights"] for worker in (await client.get("/v1/cluster")).json()["workers"]}) == 2
        await members.remove(second)
        await until(lambda: len(router.fleet.decodes) == 1)
        assert await complete(client) in answers, "a fingerprint does not depend on the rest of the fleet"


async def test_weights_are_known_by_their_tensors_and_not_by_files_or_memory(checkpoint, tmp_path, load):
    sharded = checkpoint("qwen2-sharded")
    whole = edit_checkpoint(sharded, tmp_path / "whole")
    changed = edit_checkpoint(sharded, tmp_path / "changed", lambda tensors: tensors["model.norm.weight"][-1].neg_())
    workers = load(DecodeService, sharded), load(PrefillService, whole, dtype="bfloat16"), load(DecodeService, changed)
    first, same, another = (worker.fingerprint["weights"] for worker in workers)
    assert first == same != another


async def test_a_stream_waits_for_its_own_weights_or_ends_with_a_true_error(tiny, other, load, monkeypatch):
    first, stranger, again = load(DecodeService, tiny), load(DecodeService, other), load(DecodeService, tiny)
    async with cluster_of(tiny, first) as (router, members, _):
        expected = await (await begin_stream(router, first))
        stream = await begin_stream(router, first)
        await members.add(stranger)
        await members.remove(first)
        await until(lambda: list(router.fleet.decodes) == [stranger.id])
        await asyncio.sleep(0.3)
        assert not stranger.engine.counts["eager_steps"]
        await members.add(again)
        assert await stream == expected

        monkeypatch.setattr("ekiden.router.router.WORKER_WAIT_SECONDS", 0.5)
        await members.remove(stranger)
        await until(lambda: list(router.fleet.decodes) == [again.id])
        stream = await begin_stream(router, again)
        await members.add(load(DecodeService, other))
        await members.remove(again)
        with pytest.raises(UnavailableError, match="no decode worker with the weights that began this answer"):
            await stream


async def test_the_same_weights_under_other_numerics_resume_and_are_counted(tiny, load):
    first, second = load(DecodeService, tiny), load(DecodeService, tiny, dtype="bfloat16")
    async with cluster_of(tiny, first) as (router, members, client):
        before, _ = await complete(client)
        stream = await begin_stream(router, first)
        await members.add(second)
        await members.remove(first)
        answer = await stream
        assert len(answer.token_ids) == FIELDS["max_tokens"]
        assert router.metrics.registry.get_sample_value("ekiden_foreign_resumptions_total") == 1
        assert len({before, answer.system_fingerprint, (await complete(client))[0]}) == 3


async def test_logits_that_overflow_fail_that_request_alone(tiny, tmp_path, load, caplog):
    model = edit_checkpoint(tiny, tmp_path / "model", overflow_at(255, "v_proj"))
    prefix, clean = random_prompt(128, seed=0, vocab=255), {"logit_bias": {255: -100}, "max_tokens": 30}
    workers = [load(service, model, dtype="float16") for service in (PrefillService, DecodeService)]
    async with cluster_of(model, *workers) as (router, _, client):
        expected = await complete(client, prompt=[*prefix, 1], cache_salt="cold", **clean)
        beside = asyncio.create_task(complete(client, prompt=[*prefix, 1], cache_salt="beside", **clean))
        for fields in {}, {"stream": True}, {"echo": True, "max_tokens": 0}:
            reply = await client.post("/v1/completions", json=BODY | {"prompt": [*prefix, 255, 1]} | fields)
            assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
            assert "NaN or infinite" in reply.json()["error"]["message"]
        assert await beside == await complete(client, prompt=[*prefix, 1], **clean) == expected

        late = await client.post("/v1/completions", json=BODY | {"logit_bias": {255: 100}, "stream": True})
        assert "NaN or infinite" in json.loads(late.text.split("data: ")[-1])["error"]["message"]
        assert workers[1].status().counts["non_finite_sequences"] == 4
        assert router.metrics.registry.get_sample_value("ekiden_errors_total", {"cause": "non_finite"}) == 4
    assert [record.levelno for record in caplog.records if "not finite" in record.message] == [logging.ERROR] * 4


async def ask_about(client, seed):
    content = [{"type": "image_url", "image_url": {"url": data_url(picture(300, 200, seed))}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, "seed": 0}
    return await client.post("/v1/chat/completions", json=body)


@pytest.mark.parametrize("difference", ["weights", "image processor"])
async def test_an_encoder_that_differs_is_refused(checkpoint, tmp_path, load, monkeypatch, caplog, difference):
    model = checkpoint("qwen3-vl")
    unlike = edit_checkpoint(model, tmp_path / "model", negate("visual") if difference == "weights" else lambda _: None)
    if difference == "image processor":
        settings = {"image_processor": Checkpoint(str(model)).image_settings | {"resample": 2}}
        (unlike / "processor_config.json").write_text(json.dumps(settings))
    workers = load(PrefillService, model), load(DecodeService, model), load(EncoderService, unlike)
    monkeypatch.setattr("ekiden.router.router.WORKER_WAIT_SECONDS", 0.5)
    async with cluster_of(model, *workers) as (_, _, client):
        reply = await ask_about(client, 0)
        assert reply.status_code == 503
        assert "no encoder with fitting weights and settings" in reply.text
    assert f"not pairing with {workers[2].id}: {difference} is" in caplog.text


async def test_encoders_with_different_limits_give_one_answer(checkpoint, load, caplog):
    model = checkpoint("qwen3-vl")
    encoders = [load(EncoderService, model, max_image_tokens=tokens) for tokens in (40, 12)]
    async with cluster_of(model, load(PrefillService, model), load(DecodeService, model), *encoders) as (
        router,
        _,
        client,
    ):
        await until(lambda: len(router.fleet.encoders) == 2)
        replies = [reply.json() for reply in await asyncio.gather(*(ask_about(client, seed) for seed in range(8)))]
        assert len({(reply["usage"]["prompt_tokens"], reply["system_fingerprint"]) for reply in replies}) == 1
    assert "max image tokens is" in caplog.text


@pytest.fixture(scope="module")
def always_thinks(tiny, tmp_path_factory):
    """Its template has no switch for reasoning."""
    model = edit_checkpoint(tiny, tmp_path_factory.mktemp("thinks") / "model")
    write_tokenizer(
        model, "{# </think> #}{% for m in messages %}{{ m.content }}{% endfor %}<think>", added=["</think>"]
    )
    return model


THINKING = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True, "logit_bias": {258: -100}, "seed": 0}


async def test_a_draining_worker_keeps_a_stream_whose_reasoning_is_closed(always_thinks, load):
    worker = load(DecodeService, always_thinks)
    async with cluster_of(always_thinks, worker) as (_, _, client):
        body = THINKING | {"max_tokens": 150, "thinking_token_budget": 100, "deadline_seconds": 30}
        asking = asyncio.create_task(client.post("/v1/chat/completions", json=body))
        await until(lambda: worker.engine.scheduler.running)
        draining = asyncio.create_task(worker.gate.drain(60))
        assert (await asking).json()["usage"]["completion_tokens"] == 150
        await draining


async def test_reasoning_that_is_turned_off_is_off_whatever_the_template(always_thinks, load):
    async with cluster_of(always_thinks, load(DecodeService, always_thinks)) as (_, _, client):
        reply = await client.post(
            "/v1/chat/completions", json=THINKING | {"max_tokens": 20, "reasoning_effort": "none"}
        )
        message = reply.json()["choices"][0]["message"]
        assert message["content"]
        assert "reasoning" not in message
