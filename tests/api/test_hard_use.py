"""A real cluster under crowds and large requests, and what its log says of each request."""

import asyncio
import json
import re
import resource
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import grpc
import psutil
import pytest

from ekiden.client import AsyncClient, Client
from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2_grpc import InferenceStub
from tests.rude import SLOW_REGEX, wide_schema
from tests.servers import served, wait_for

KEY, PRIVATE = "key-that-stays-out", "PRIVATE"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def crowded(tiny, tmp_path_factory):
    """It starts with the usual soft limit on files, and OpenMP prints its settings."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    flags = "--memory", "700MiB", "--max-queue", 200, "--api-key", KEY
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_WAIT_POLICY", raising=False)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        try:
            cluster = stack.enter_context(
                served(tiny, tmp_path_factory.mktemp("hard"), *flags, OMP_DISPLAY_ENV="VERBOSE")
            )
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        cluster.http.headers["authorization"], cluster.address = f"Bearer {KEY}", f"127.0.0.1:{cluster.grpc_port}"
        yield cluster
        cluster.assert_idle()
        cluster.assert_no_fallback()
        assert not re.search(f"Traceback|{KEY}|{PRIVATE}", cluster.log.read_text())


def line_of(cluster, id_):
    """The log's one line about a request, and its figures."""
    (line,) = wait_for(lambda: re.findall(rf"INFO +(.*) \[{id_}\]", cluster.log.read_text()))
    return line, dict(re.findall(r"(\w+)=(\S+?)s?(?: |$)", line))


def test_threads_that_wait_do_not_spin(crowded):
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", crowded.log.read_text())) == {"0"}


def test_1500_connections_are_served_under_the_usual_limit_on_files(crowded):
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(HTTPConnection("127.0.0.1", crowded.port))) for _ in range(1500)]
        for client in clients:
            client.request("GET", "/live")
        assert {client.getresponse().status for client in clients} == {200}


async def test_2000_grpc_calls_at_once_are_served_or_told_that_the_queue_is_full(crowded):
    async def outcome():
        try:
            return len(await client.generate("a", max_tokens=1))
        except grpc.RpcError as error:
            return error.code().name

    async with AsyncClient(crowded.address, api_key=KEY) as client:
        outcomes = Counter(await asyncio.gather(*(outcome() for _ in range(2000))))
    assert outcomes.keys() <= {1, "RESOURCE_EXHAUSTED"}
    assert outcomes[1] >= 200


def test_huge_bodies_are_refused_without_the_router_parsing_them(crowded):
    (router,) = (one for one in psutil.Process(crowded.process.pid).children() if "router" in one.cmdline())

    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{router.pid}/status").read_text())[1]) / 2**10

    before = peak_mib()
    ids, biases = b'{"prompt":[%b7]}' % (b"7," * 8_000_000), json.dumps(dict.fromkeys(range(10**6), 1))
    for body, field in (ids, "prompt"), (f'{{"prompt":"a","logit_bias":{biases}}}', "logit_bias"):
        reply = crowded.http.post("/v1/completions", content=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert peak_mib() - before < 70, "parsed, either takes over 100 MiB"


def test_a_large_body_gets_the_answer_and_the_errors_of_a_small_one(crowded):
    ask = [{"role": "user", "content": "a<|end|>"}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": wide_schema(1, True)}}]
    requests = [
        ("/v1/completions", {"prompt": ["ab", "é"], "echo": True, "logprobs": 1, "n": 2}, "choices"),
        ("/v1/chat/completions", {"messages": ask, "logprobs": True, "guided_regex": "[a-c]{3}"}, "choices"),
        ("/v1/chat/completions", {"messages": ask, "tools": tools, "tool_choice": "required"}, "usage"),
        ("/v1/responses", {"input": ask, "metadata": {"a": "b"}}, "metadata"),
        ("/v1/messages", {"messages": ask}, "content"),
        ("/tokenize", {"messages": ask, "return_token_strs": True}, "token_strs"),
        ("/detokenize", {"tokens": [97, 98]}, "prompt"),
        ("/v1/completions", {"prompt": "a", "max_new_tokens": 9}, "error"),
        ("/v1/completions", {"prompt": "a", "model": "another"}, "error"),
    ]
    for index, (route, body, part) in enumerate(requests):
        small, large = (
            crowded.http.post(
                route, json=body | {"seed": 1, "max_tokens": 5, "cache_salt": f"{index} {size}", "x": " " * size}
            )
            for size in (0, 2**19)
        )
        assert (large.status_code, large.json()[part]) == (small.status_code, small.json()[part])


def test_wide_schemas_are_followed(crowded):
    fields = {"ignore_eos": False, "temperature": 0, "max_tokens": 30}
    (required,) = crowded.complete("a", guided_json=wide_schema(2000, required=True), **fields)["choices"]
    assert required["text"].startswith('{"key0": ')
    schema = wide_schema(2000, required=False) | {"additionalProperties": False}
    (optional,) = crowded.complete("a", guided_json=schema, logit_bias={ord('"'): 50}, **fields)["choices"]
    assert re.match(r'\{"key\d+": ', optional["text"])


def test_one_line_says_where_a_request_went_and_what_took_its_time(crowded):
    body = {"prompt": PRIVATE * 30, "max_tokens": 20, "ignore_eos": True, "n": 2}
    crowded.http.post("/v1/completions", json=body, headers={"x-request-id": "order-17"}).raise_for_status()
    line, figures = line_of(crowded, "order-17")
    assert line.startswith("/v1/completions ok in ")
    assert figures["workers"].split(",") == [crowded.workers(role)[0]["id"] for role in ("decode", "prefill")]
    assert [figures[f"{name}_tokens"] for name in ("prompt", "cached", "completion")] == ["210", "0", "40"]
    total, ttft, decode = float(re.search(r"in (\S+) s", line)[1]), float(figures["ttft"]), float(figures["decode"])
    before_first = sum(
        float(figures.get(name, 0))
        for name in ["read", "prepare_queue", "prepare", "queue", "prefill_queue", "prefill", "transfer"]
    )
    assert (ttft + decode, before_first) == pytest.approx((total, ttft), abs=0.01)
    assert float(figures["prefill"]) > 0


@pytest.mark.parametrize(
    ("body", "headers", "start"),
    [
        ({"prompt": "a", "logit_bias": {PRIVATE: 1}}, {}, "invalid (logit_bias)"),
        ({"prompt": "a", "guided_regex": f"({PRIVATE}"}, {}, "invalid (guided_regex)"),
        ({"prompt": "a"}, {"authorization": f"Bearer {PRIVATE}"}, "unauthorized"),
        (
            {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "deadline_seconds": 0.1},
            {},
            "deadline (the deadline of",
        ),
    ],
)
def test_a_failed_request_has_its_line_too(crowded, body, headers, start):
    reply = crowded.http.post("/v1/completions", json=body, headers=headers)
    assert line_of(crowded, reply.headers["x-request-id"])[0].startswith(f"/v1/completions {start}")


def test_the_time_that_a_grammar_takes_counts_as_that(crowded):
    before = crowded.metrics()
    reply = crowded.http.post("/v1/completions", json={"prompt": "a", "guided_regex": SLOW_REGEX[:750] + "a"})
    after, (_, figures) = crowded.metrics(), line_of(crowded, reply.headers["x-request-id"])
    grown = {
        part: after(name := "ekiden_ttft_part_seconds_sum", part=part) - before(name, part=part)
        for part in ("grammar", "encode")
    }
    assert grown == {
        "grammar": pytest.approx(float(figures["grammar"]) + float(figures.get("grammar_queue", 0)), abs=0.002),
        "encode": 0,
    }
    late = crowded.http.post(
        "/v1/completions", json={"prompt": "a", "guided_regex": SLOW_REGEX[:5000], "deadline_seconds": 0.2}
    )
    assert (late.status_code, "grammar" in line_of(crowded, late.headers["x-request-id"])[1]) == (504, True)


def test_grpc_deadlines_count_as_deadlines_and_every_call_learns_its_id(crowded):
    before = crowded.metrics()("ekiden_errors_total", cause="deadline")
    request = api.GenerateRequest(prompt="a", sampling={"ignore_eos": True, "n": 8})
    with grpc.insecure_channel(crowded.address) as channel:
        *timed, cancelled = calls = [
            InferenceStub(channel).Generate(request, timeout=seconds, metadata=[("x-api-key", KEY)])
            for seconds in [2] * 10 + [60]
        ]
        ids = [dict(call.initial_metadata())["x-request-id"] for call in calls]
        cancelled.cancel()
        for call in timed:
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                list(call)
    assert [line_of(crowded, id_)[0].split()[1] for id_ in ids] == ["deadline"] * 10 + ["cancelled"]
    assert crowded.metrics()("ekiden_errors_total", cause="deadline") - before == 10
    with Client(crowded.address, api_key=KEY) as client:
        client.generate("a", max_tokens=1, request_id="own")
    assert line_of(crowded, "own")[0].startswith("Generate ok")


def test_the_benchmark_of_stalls_runs(tiny):
    command = [sys.executable, "stalls.py", tiny, "--context", "4096", "--only", "the most", "too many", "of ids"]
    command += ["images, n=128", "gRPC: 65 videos"]
    done = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 11), done.stdout + done.stderr
