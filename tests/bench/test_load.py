"""`ekiden bench`: what its workloads send, and what it makes of the answers."""

import io
import json
import random
import statistics
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from PIL import Image
from typer.testing import CliRunner

from ekiden import EkidenError
from ekiden.bench.client import connect
from ekiden.bench.figures import Limits, Timing, summarize
from ekiden.bench.photos import photos
from ekiden.bench.workloads import WORKLOADS, Workload
from ekiden.cli.app import app


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False).stdout


@asynccontextmanager
async def recording_server(events=None):
    """Yields a client, and the bodies that its server gets. Every token is 7, unless `events` is given."""
    bodies = []

    async def models(_):
        return web.json_response({"data": [{"id": "model"}]})

    async def complete(request):
        bodies.append(body := await request.json())
        if not body.get("stream"):
            return web.json_response({"choices": [{"text": "", "logprobs": {"token_logprobs": [len(bodies) > 6]}}]})
        choices = events(body) if events else [{"text": "a", "token_ids": [7]}] * body["max_tokens"]
        sent = [*({"choices": [choice]} for choice in choices), {"usage": {"completion_tokens": body["max_tokens"]}}]
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in sent))

    routes = web.Application()
    routes.add_routes([web.get("/v1/models", models), web.post("/v1/{route:.*}", complete)])
    async with LocalServer(routes) as server, connect(str(server.make_url("")), 1000) as client:
        bodies.clear()
        yield client, bodies


async def test_a_turn_starts_with_the_last_prompt_and_its_answer():
    async with recording_server() as (client, bodies):
        await client.measure(Workload(1, 2, 30, 2, shared_prefix=20, turns=3), Limits())
    prompts = [body["prompt"] for body in bodies]
    assert list(map(len, prompts)) == [30, 42, 54] * 2
    assert prompts[2][:44] == [*prompts[0], 7, 7, *prompts[1][32:], 7, 7]
    assert prompts[0][:20] == prompts[3][:20]
    assert prompts[0][20:] != prompts[3][20:]


async def test_turns_are_refused_by_a_server_that_gives_no_token_ids():
    with pytest.raises(EkidenError, match="return_token_ids"):
        async with recording_server(lambda _: [{"text": "a"}]) as (client, _):
            await client.measure(Workload(1, 1, 30, 2, turns=2), Limits())


async def test_a_chunk_with_only_the_role_is_not_a_first_token():
    def events(body):
        return [{"delta": {"role": "assistant", "content": ""}} if "messages" in body else {"text": "a"}]

    with pytest.raises(EkidenError, match="streamed no text"):
        async with recording_server(events) as (client, _):
            await client.measure(WORKLOADS["picture"].scaled(0.01), Limits())


async def test_each_turn_of_screens_repeats_the_conversation_and_adds_a_new_image():
    async with recording_server() as (client, bodies):
        figures = await client.measure(WORKLOADS["screens"].scaled(0.1), Limits())
    turns = [body["messages"] for body in bodies if "messages" in body]
    assert [len(messages) for messages in turns] == [1, 3, 5, 7] * 2
    assert (turns[3][:5], len({str(messages[-1]) for messages in turns})) == (turns[2], 8)
    assert 0 < figures["last_turn_ttft_p50_ms"] <= figures["ttft_p99_ms"]


async def test_same_bits_sees_logprobs_that_change_under_load():
    async with recording_server() as (client, _):
        assert await client.count_distinct_answers(0.1) == {"runs": 6, "distinct": 2}


def test_mixed_is_the_same_load_in_every_run_with_new_tokens():
    first, second = (WORKLOADS["mixed"].conversations(1000, random.Random(seed)) for seed in (1, 2))
    plans = [
        [(arrival, len(body["prompt"]), body["max_tokens"]) for body, _, arrival in run] for run in (first, second)
    ]
    assert plans[0] == plans[1]
    assert first[0].body["prompt"] != second[0].body["prompt"]
    arrivals, prompts, outputs = zip(*plans[0], strict=True)
    measured = 320 / arrivals[-1], statistics.median(prompts), statistics.median(outputs)
    assert measured == pytest.approx((16, 700, 160), rel=0.15)


def test_photos_have_the_same_sizes_in_every_run_and_new_content():
    first, second = (photos(8, (2, 90), random.Random(seed)) for seed in (1, 2))
    sizes = [[Image.open(io.BytesIO(file)).size for file in files] for files in (first, second)]
    assert sizes[0] == sizes[1]
    assert len({*first, *second}) == 16


def test_figures_use_each_requests_own_length():
    timings = [Timing(0, [1, 1.5, 2], 10, 3), Timing(0, [3, 5], 20, 2)]
    assert summarize(timings, 5, Limits(tpot_ms=600)) == {
        "tokens_per_s": 1, "requests_per_s": 0.4, "ttft_p50_ms": 3000, "ttft_p99_ms": 3000, "tpot_p50_ms": 2000,
        "gap_p99_ms": 2000, "prompt_tokens": 30, "goodput_per_s": 0.2,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["agents"], "no workload 'agents'.*same-bits"),
        (["photos", "--shared-prefix", 8], "without images"),
        (["agent", "--prompt-tokens", 100], r"--shared-prefix \(4096\) exceeds"),
    ],
)
def test_sizes_that_make_no_sense_are_refused(arguments, message):
    with pytest.raises(EkidenError, match=message):
        bench(*arguments)


def test_the_named_text_workloads_run_on_a_cluster(cluster):
    flags = "--port", cluster.port, "--vocab", 256, "--scale", 0.02
    results = json.loads(bench("document", "agent", "recall", "mixed", "same-bits", "--json", *flags))
    assert results.pop("same-bits") == {"runs": 6, "distinct": 1}
    assert all(figures["tokens_per_s"] > 0 for figures in results.values())
    assert results["document"]["prompt_tokens"] == 2 * 640
    assert results["agent"]["prompt_tokens"] == 2 * (112 + 112 + 2 + 31)
    table = bench("single", "same-bits", *flags)
    assert "distinct" in table
    assert "tokens_per_s" in table
