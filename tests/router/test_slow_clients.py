"""Clients that stop reading, sending or asking, over real sockets and with the limits cut short."""

import asyncio
import json
import logging
import re
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import grpc
import httpx
import pytest

from ekiden.client import AsyncClient
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import UnavailableError
from ekiden.core.logs import _is_worth_logging
from ekiden.decode_service.service import DecodeService
from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2_grpc import InferenceStub
from ekiden.router import admission
from ekiden.router.gateways import limits
from ekiden.router.gateways.grpc.service import GrpcGateway
from ekiden.router.outputs import generation
from tests.in_one_loop import WEIGHTS, joined, listening, load_worker, until
from tests.rude import WORDY, choices, connected, events, posted, read_to_end

ENDLESS = WORDY | {"n": 8}
SMALL_WINDOW = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]


@pytest.fixture(scope="module")
def engine(tiny):
    yield (loaded := load_worker(DecodeService, tiny, max_requests=16).engine)
    loaded.close()


@pytest.fixture
def start(tiny, engine, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ekiden")

    @asynccontextmanager
    async def start(max_connections=100, **shorter):
        for name, seconds in shorter.items():
            monkeypatch.setattr(limits, name, seconds)
        checkpoint = Checkpoint(str(tiny))
        async with joined(checkpoint, [DecodeService(checkpoint, engine, WEIGHTS)]) as (router, _):
            async with (
                listening(router, max_connections) as (port, gateway),
                httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
            ):
                yield SimpleNamespace(
                    router=router, port=port, http=http, grpc=f"127.0.0.1:{gateway.port}", gateway=gateway,
                    count=lambda name, **labels: router.metrics.registry.get_sample_value(f"ekiden_{name}", labels),
                    outcomes=lambda: [one.request["outcome"] for one in caplog.records if hasattr(one, "request")],
                )  # fmt: skip
            await until(lambda: not engine.scheduler.sequences and not engine.in_flight)
        errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
        assert not list(filter(_is_worth_logging, errors))

    return start


@asynccontextmanager
async def unread(served, gateway, deadline=None):
    """An endless answer that nobody reads. Gives a function that reads on, and returns the error at its end."""
    if gateway == "http":
        async with posted(served.port, ENDLESS | {"deadline_seconds": deadline}) as connection:

            async def read_on():
                reply = await read_to_end(connection)
                return json.loads(events(reply)[-1])["error"]["type"] if reply.endswith(b"\r\n0\r\n\r\n") else "cut"

            yield read_on
        return
    async with grpc.aio.insecure_channel(served.grpc, SMALL_WINDOW) as channel:
        request = api.GenerateRequest(prompt="a", sampling={"n": 8, "logprobs": 20, "ignore_eos": True})
        call = InferenceStub(channel).Generate(request, timeout=deadline)

        async def read_on():
            with pytest.raises(grpc.RpcError) as caught:
                _ = [response async for response in call]
            return caught.value.code().name

        yield read_on


@pytest.mark.parametrize(
    ("gateway", "limit", "outcome", "error"),
    [
        ("http", "deadline", "deadline", "timeout_error"),
        ("http", "write", "stalled", "cut"),
        ("grpc", "deadline", "deadline", "DEADLINE_EXCEEDED"),
        ("grpc", "write", "stalled", "ABORTED"),
    ],
)
async def test_clients_that_never_read_lose_their_place_and_others_are_served(
    start, monkeypatch, gateway, limit, outcome, error
):
    monkeypatch.setattr(admission, "MAX_SEQUENCES", 16)
    monkeypatch.setattr(generation, "MAX_UNREAD_TOKENS", 80)  # So that the answers cannot end by themselves.
    async with start(WRITE_SECONDS=1.5 if limit == "write" else 60) as served, AsyncExitStack() as stack:
        readers = [
            await stack.enter_async_context(unread(served, gateway, 3 * (limit == "deadline") or None)) for _ in "ab"
        ]
        await until(lambda: served.count("sequences") == 16)
        assert (await served.http.post("/v1/completions", json={"prompt": "a"})).status_code == 429
        await until(lambda: served.count("errors_total", cause=outcome) == 2)
        assert (await served.http.post("/v1/completions", json={"prompt": "a"})).status_code == 200
        assert [await read_on() for read_on in readers] == [error] * 2
        assert served.outcomes() == ["overloaded", outcome, outcome, "ok"]


async def test_at_a_full_router_the_client_that_is_furthest_behind_makes_room(start, monkeypatch):
    monkeypatch.setattr(admission, "MAX_SEQUENCES", 16)
    monkeypatch.setattr(admission, "LAG_SECONDS", 0.2)
    async with start() as served, unread(served, "http") as read_on:
        await until(lambda: served.count("sequences") == 8)
        (first,) = served.router.admission._generations
        await until(lambda: first.unread_since < time.monotonic() - 0.3)
        async with unread(served, "http"):
            await until(lambda: served.count("sequences") == 16)
            assert (await served.http.post("/v1/completions", json={"prompt": "a"})).status_code == 200
            assert (await read_on(), served.count("sequences")) == ("rate_limit_error", 8)


async def test_the_end_of_a_drain_reaches_requests_in_any_phase(start):
    unfinished = b"POST /v1/completions HTTP/1.0\r\nContent-Length: 9\r\n\r\n{"
    async with start() as served, connected(served.port, unfinished) as sending, unread(served, "http") as read_on:
        await until(lambda: served.count("sequences") - served.count("queued") == 8)
        await asyncio.sleep(0.2)
        served.router.interrupt_all(UnavailableError("the router is shutting down"))
        assert ((await read_to_end(sending))[:12], await read_on()) == (b"HTTP/1.1 503", "server_error")


async def test_pipelines_upgrades_and_trailers(start):
    def post(body, *headers):
        lines = "POST /v1/completions HTTP/1.1", f"Content-Length: {len(body)}", *headers, "", body
        return "\r\n".join(lines).encode()

    async def statuses(sending):
        async with connected(served.port, sending) as connection:
            return re.findall(rb"HTTP/1.1 (\d+)", await read_to_end(connection))

    async with start() as served:
        endless = post('{"prompt": "a", "max_tokens": 2000, "ignore_eos": true, "n": 8}')
        async with connected(served.port, endless + b"GET /live HTTP/1.1\r\n\r\n"):
            await until(lambda: served.count("sequences") == 8)
        await until(lambda: served.outcomes() == ["cancelled"])
        as_java_does = post('{"prompt": "a"}', "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c")
        assert await statuses(as_java_does + post("{}", "Connection: close")) == [b"200", b"400"]
        assert await statuses(b"GET /live HTTP/1.1\r\n\r\n" * 100) == [b"400"]
        chunked = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: "
        async with connected(served.port, chunked) as connection:
            await until(lambda: served.router._records)
            await asyncio.get_running_loop().sock_sendall(connection, b"a" * 66_000)
            assert (await read_to_end(connection)).startswith(b"HTTP/1.1 400")


async def test_a_reader_that_pauses_leaves_its_worker_and_then_gets_the_same_bits(start, monkeypatch, engine):
    body = WORDY | {"n": 4, "max_tokens": 200}
    async with start() as served:
        async with posted(served.port, body) as connection:
            expected = choices(await read_to_end(connection))
        assert served.count("resubmissions_total", reason="slow_client") == 0
        monkeypatch.setattr(generation, "MAX_UNREAD_TOKENS", 80)
        async with posted(served.port, body) as connection:
            await until(lambda: served.count("resubmissions_total", reason="slow_client") >= 4)
            await until(lambda: not engine.scheduler.sequences)
            (waiting,) = served.router.admission._generations
            assert sum(len(choice.tokens) for choice in waiting.choices) - waiting.usage.completion_tokens < 2 * 80
            assert choices(await read_to_end(connection)) == expected


async def test_a_backlog_is_rendered_in_slices_between_which_the_event_loop_runs(start, engine, monkeypatch):
    async with start() as served, posted(served.port, WORDY | {"n": 8, "max_tokens": 250}) as connection:
        await until(lambda: engine.scheduler.sequences)
        await until(lambda: not engine.scheduler.sequences)
        spelt, token_bytes = [0], served.router.tokenizer.token_bytes

        def counted(*arguments):
            spelt[-1] += 1
            return token_bytes(*arguments)

        monkeypatch.setattr(served.router.tokenizer, "token_bytes", counted)
        reading = asyncio.create_task(read_to_end(connection))
        while not reading.done():
            spelt.append(0)
            await asyncio.sleep(0)
        assert [len(tokens) for tokens, _ in choices(reading.result()).values()] == [250] * 8
        assert sum(spelt) > 30_000
        assert max(spelt) < 4000


async def test_a_slow_reader_that_keeps_reading_is_not_cut_off(start):
    async with start(WRITE_SECONDS=3) as served, posted(served.port, WORDY | {"n": 8, "max_tokens": 80}) as connection:
        assert len(choices(await read_to_end(connection, pause=0.06))) == 8


async def test_an_answer_with_too_many_logprobs_to_hold_must_be_streamed(start, monkeypatch):
    monkeypatch.setattr(generation, "MAX_WHOLE_LOGPROBS", 20)
    async with start() as served:
        replies = [
            await served.http.post("/v1/chat/completions", json=WORDY | {"stream": stream, "max_tokens": tokens})
            for stream, tokens in ((False, 20), (False, 21), (True, 21))
        ]
        assert [reply.status_code for reply in replies] == [200, 400, 200]
        assert "must be streamed" in replies[1].text


async def test_idle_connections_and_unfinished_requests_are_closed(start):
    sent = {
        b"": b"",
        b"GET /live HTTP/1.1\r\nX-Never: ending": b"",
        b"GET /live HTTP/1.1\r\n\r\n": b"HTTP/1.1 200",
        b"GET /live HTTP/1.1\r\n\r\nGET /li": b"HTTP/1.1 200",
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{": b"HTTP/1.1 408",
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n{": b"HTTP/1.1 413",
        b"GET /live HTTP/1.1\r\nX-Long: " + b"a" * 70_000: b"HTTP/1.1 400",
    }

    async def outcome(port, sending):
        async with connected(port, sending) as connection, asyncio.timeout(20):
            return (await read_to_end(connection))[:12]

    async with start(IDLE_SECONDS=0.7, BODY_SECONDS=0.7) as served:
        assert await asyncio.gather(*(outcome(served.port, one) for one in sent)) == list(sent.values())
        await outcome(int(served.grpc.rpartition(":")[2]), b"")
        async with grpc.aio.insecure_channel(served.grpc) as channel:
            silent = channel.stream_stream("/ekiden.v1.Inference/Generate")()
            assert (await silent.code(), await silent.details()) == (grpc.StatusCode.ABORTED, str(limits.late_body()))
            async with asyncio.timeout(20):
                await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        long_answer = await served.http.post("/v1/chat/completions", json=WORDY | {"max_tokens": 600})
        assert long_answer.text.endswith("[DONE]\n\n"), "a request under way is not idle"


async def test_a_body_that_keeps_its_pace_has_more_time(start):
    async def pieces():
        for piece in b'{"prompt": "a"', *[b" " * 100] * 8, b"}":
            yield piece
            await asyncio.sleep(0.1)

    async with start(BODY_SECONDS=0.7, BODY_BYTES_PER_SECOND=10) as served:
        assert (await served.http.post("/tokenize", content=pieces())).status_code == 200


async def test_at_the_limit_of_connections_idle_ones_make_room_and_busy_ones_do_not(start, caplog):
    async with start(max_connections=2) as served, AsyncExitStack() as stack:
        await stack.enter_async_context(posted(served.port, ENDLESS))
        idle = await stack.enter_async_context(connected(served.port))
        await asyncio.sleep(1.1)
        await stack.enter_async_context(posted(served.port, ENDLESS))
        assert await read_to_end(idle) == b""
        await until(lambda: served.count("sequences") == 16)
        refused = await served.http.get("/live")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "at its limit of 2 HTTP connections" in caplog.text


async def test_large_bodies_on_their_way_in_keep_out_only_large_ones(start, monkeypatch):
    monkeypatch.setattr(admission, "MAX_BODIES_BYTES", 2**20)
    unfinished = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n" + b" " * 2**20
    async with start() as served:
        async with connected(served.port, unfinished):
            await until(lambda: served.router.admission._bodies_bytes == 2**20)
            replies = [
                await served.http.post("/tokenize", json={"prompt": "a", "x": " " * size}) for size in (9, 2**19)
            ]
            assert [reply.status_code for reply in replies] == [200, 429]
        await until(lambda: not served.router.admission._bodies_bytes)


async def test_a_grpc_channel_reaches_a_router_that_was_added_later_and_no_stream_is_cut(start):
    async def forward(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()

    async def balance(reader, writer):
        """As a Kubernetes Service does, it chooses for each connection."""
        with suppress(asyncio.CancelledError, ConnectionError):  # At the end, a last one may find its router gone.
            upstream, downstream = await asyncio.open_connection("127.0.0.1", ports[-1])
            await asyncio.gather(forward(reader, downstream), forward(upstream, writer), return_exceptions=True)

    async with (
        start(GRPC_CONNECTION_SECONDS=0.5) as served,
        await asyncio.start_server(balance, "127.0.0.1") as balancer,
    ):
        ports, later = [served.gateway.port], GrpcGateway(served.router, "127.0.0.1:0", 100)
        await later.server.start()
        async with AsyncClient(f"127.0.0.1:{balancer.sockets[0].getsockname()[1]}") as client:
            first = client.stream("a", max_tokens=800, ignore_eos=True)
            num_tokens = len((await anext(first)).token_ids)
            ports.append(later.port)
            async with asyncio.timeout(20):
                while not later._calls:
                    await anext(probe := client.stream("a", ignore_eos=True))
                    await asyncio.sleep(0) if later._calls else await probe.aclose()
            await probe.aclose()
            assert num_tokens + sum([len(piece.token_ids) async for piece in first]) == 800
        await later.server.stop(None)
