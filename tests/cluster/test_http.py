import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.checkpoints import EOS, assert_greedy_agrees, load_reference, random_prompt
from tests.servers import bits, bits_in_process, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as made:
        yield made


@pytest.mark.parametrize("length", [1, 63, 64, 65, 100, 101, 102, 128, 129, 700])
def test_the_hand_off_is_invisible(cluster, llm, tiny, length):
    prompt, before = random_prompt(length, seed="hand-off"), cluster.workers("decode")[0]
    fields = {"max_tokens": 8, "temperature": 0, "logprobs": 1}
    (choice,) = cluster.complete(prompt, **fields)["choices"]
    assert_greedy_agrees(load_reference(tiny), prompt, *bits(choice))
    assert [bits(choice)] == bits_in_process(llm, prompt, **fields)
    after = cluster.workers("decode")[0]
    counted = [after[figure] - before[figure] for figure in ("handoffs", "local_prefills")]
    assert counted == ([1, 0] if length > 64 else [0, 1])


@pytest.mark.parametrize("max_tokens", [1, 70])
def test_choices_share_one_hand_off(cluster, llm, max_tokens):
    prompt, handoffs = random_prompt(150), cluster.total("handoffs")
    fields = {"n": 4, "seed": 1, "max_tokens": max_tokens, "logprobs": 0}
    reply = cluster.complete(prompt, **fields)
    assert list(map(bits, reply["choices"])) == bits_in_process(llm, prompt, **fields)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (150, 4 * max_tokens)
    assert cluster.total("handoffs") == handoffs + 1


def test_the_end_token_may_come_first(cluster, llm):
    fields = {"temperature": 0, "logprobs": 0, "ignore_eos": False}
    prompts = (random_prompt(70, seed=seed) for seed in range(5000))
    prompt = next(prompt for prompt in prompts if bits_in_process(llm, prompt, max_tokens=1, **fields)[0][0] == [EOS])
    (choice,) = cluster.complete(prompt, **fields)["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([EOS], "", "stop")


def test_decode_reads_only_what_it_lacks_and_cached_tokens_are_true(cluster, llm):
    def ask(prompt, **fields):
        received = cluster.total("blocks_received")
        reply = cluster.complete(prompt, seed=0, logprobs=0, **fields)
        assert list(map(bits, reply["choices"])) == bits_in_process(llm, prompt, seed=0, logprobs=0)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], cluster.total("blocks_received") - received

    prompt = random_prompt(256)
    assert ask(prompt) == (0, 4)
    assert ask(prompt) == (192, 0)
    assert ask(prompt + random_prompt(100)) == (256, 2)
    assert ask(prompt, cache_salt="another tenant") == (0, 4)


def test_the_same_bits_under_load(cluster, llm):
    requests = [
        (random_prompt(5 + 23 * seed), {"seed": seed, "max_tokens": 30, "logprobs": 2, "top_p": 0.9})
        for seed in range(24)
    ]
    with ThreadPoolExecutor(24) as clients:
        replies = list(clients.map(lambda request: cluster.complete(request[0], **request[1]), requests))
    for (prompt, fields), reply in zip(requests, replies, strict=True):
        assert list(map(bits, reply["choices"])) == bits_in_process(llm, prompt, **fields)


@pytest.mark.parametrize("stopping", [False, True])
def test_streamed_completions_equal_whole_ones(client, tiny, stopping):
    request = {"model": str(tiny), "prompt": ["駅伝 " * 20, "b"], "n": 2, "seed": 0, "max_tokens": 60, "logprobs": 2}
    if stopping:
        request["stop"] = client.completions.create(**request).choices[0].text[10:13]
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        for key, values in choice.logprobs:
            assert [value for piece in pieces for value in getattr(piece.logprobs, key)] == values
    assert not stopping or (whole.choices[0].finish_reason == "stop" and len(whole.choices[0].text) <= 10)


def test_streamed_chat_equals_whole_chat(client):
    request = {"model": client.models.list().data[0].id, "messages": HELLO, "seed": 0, "max_completion_tokens": 40}
    request |= {"logprobs": True, "top_logprobs": 3}
    (whole,) = client.chat.completions.create(**request).choices
    pieces = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert pieces[0].delta.role == whole.message.role == "assistant"
    assert "".join(piece.delta.content for piece in pieces) == whole.message.content
    assert [entry for piece in pieces for entry in piece.logprobs.content] == whole.logprobs.content
    assert len(whole.logprobs.content[0].top_logprobs) == 3


def test_requests_that_mean_the_same_get_the_same_answer(cluster):
    def ask(messages, encoding="utf-8", **fields):
        body = json.dumps({"messages": messages, "seed": 0, "max_tokens": 8} | fields, indent=1).replace("\n", "\r\n")
        return (
            cluster.http.post("/v1/chat/completions", content=body.encode(encoding))
            .raise_for_status()
            .json()["choices"]
        )

    plain = [{"role": "system", "content": "Hi"}, {"role": "assistant", "content": ""}]
    other = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": None}]
    nulls = dict.fromkeys(["model", "n", "stop", "temperature", "stream", "stream_options", "tools", "logprobs"])
    assert ask(plain) == ask(other) == ask(plain, **nulls) == ask(plain, unheard_of=1, tools=[], top_k=-1)
    assert ask(plain) == ask(plain, chat_template_kwargs={"enable_thinking": None})
    empty = (
        {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": own}}]}
        for own in ("{}", " ", "null", {})
    )
    assert len({str(ask([message])) for message in empty}) == 1
    assert ask([{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '{"cut'}}]}])
    assert cluster.complete("a", logprobs=False)["choices"][0]["logprobs"] is None
    assert ask(plain) == ask(plain, "utf-8-sig") == ask(plain, "utf-16")
    assert ask(plain, temperature=1e-40) == ask(plain, temperature=0) == ask(plain, top_p=0)
    assert ask(plain, seed=-1) == ask(plain, seed=-1) != ask(plain, seed=2**63 - 1)


COMPLETION_FAULTS = [
    *(("prompt", value) for value in (None, "", [], [259], [-1], [2**70], [1.5], [True], {}, 7, "\ud800", "a" * 2048)),
    ("prompt", ["a"] * 129), ("prompt", "a" * 100_000), ("max_tokens", 0), ("max_tokens", 2048), ("max_tokens", "many"),
    ("min_tokens", 17), ("temperature", -1), ("temperature", float("nan")), ("temperature", float("inf")),
    ("top_p", 1.1), ("top_k", -2), ("top_k", 2**40), ("min_p", 2), ("n", 0), ("n", 129),
    ("seed", 2**64), ("logprobs", 21),
    ("repetition_penalty", 0), ("presence_penalty", 3), ("stop", [""]), ("stop", ["a"] * 33), ("stop", "\ud800"),
    ("stop_token_ids", [259]), ("stream", "perhaps"), ("cache_salt", "a" * 257), ("cache_salt", "\ud800"),
    ("model", 5), ("suffix", "a"), ("best_of", 2), ("prompt_logprobs", 21),
    *(("logit_bias", value) for value in ({"259": 5}, {"1": 101}, {"one": 1}, [1], dict.fromkeys(range(1025), 1))),
    *(("structured_outputs", value) for value in ({}, {"regex": "("}, {"choice": []}, {"regex": "a", "json": {}})),
    *(("structured_outputs", {"grammar": value}) for value in ("", "start: b", "root ::= b", "\ud800")),
    ("guided_json", "{"), ("guided_json", {"const": 2**70}), ("guided_json", {"type": "king"}),
]  # fmt: skip
CHAT_FAULTS = [
    *(("messages", value) for value in (None, [], "Hello", ["Hello"], [{"content": "a"}], [{"role": "king"}])),
    *(("messages", [{"role": "user", "content": value}]) for value in (5, "\ud800", "a" * 2048)),
    ("messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    ("top_logprobs", 2), ("chat_template_kwargs", dict.fromkeys(map(str, range(99_999)), ())),
    ("tools", [{"function": {"name": f"a{index}"}} for index in range(513)]),
    ("tools", [{"type": "function"}]), ("response_format", {"type": "json_schema"}),
    ("tools", [{"function": {"name": "a b"}}]), ("tools", [{"function": {"name": "a"}}] * 2),
    ("tool_choice", "required"), ("tool_choice", {"type": "function", "function": {"name": "a"}}), ("tool_choice", 5),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"contains": {}}}}),
    ("messages", [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": 5}}]}]),
    ("chat_template_kwargs", {"chat_template": "x"}), ("chat_template_kwargs", {"a": "\ud800"}),
    ("max_completion_tokens", 0), ("max_completion_tokens", 2048),
    ("messages", [{"role": "user", "content": [{"type": "text", "text": ""}] * 16385}]),
]  # fmt: skip


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_names_the_field(cluster, stream):
    for route, faults in ("completions", COMPLETION_FAULTS), ("chat/completions", CHAT_FAULTS):
        for field, value in faults:
            body = {"prompt": "a", "messages": HELLO, "stream": stream, field: value}
            reply = cluster.http.post(f"/v1/{route}", content=json.dumps(body))
            assert reply.status_code == 400, (field, value)
            error = reply.json()["error"]
            assert error["param"].split(".")[0] == field, error
            assert error["message"].startswith(field)
    assert cluster.complete("a")["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("completions", b"", 400),
        ("completions", b'{"prompt": ', 400),
        ("completions", b"[]", 400),
        ("completions", b'{"prompt": "a", "x": [' + b"[]," * 2**19 + b"0]}", 400),
        ("completions", b"\xff\xfe\xfd", 400),
        ("completions", b"[" * 100_000, 400),
        ("completions", b" " * 2**24 + b"{}", 413),
        ("completions", b'{"prompt": "a", "model": "another"}', 404),
        ("embeddings", b"{}", 404),
        ("models", b"{}", 405),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_every_refusal_has_openais_error_body(cluster, route, body, status):
    reply = cluster.http.post(f"/v1/{route}", content=body)
    assert (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_blocks(cluster, stream):
    body = json.dumps({"prompt": random_prompt(100), "max_tokens": 1900, "n": 8, "ignore_eos": True, "stream": stream})
    steps = cluster.total("eager_steps")
    with socket.create_connection(("127.0.0.1", cluster.port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: cluster.workers("decode")[0]["running"] == 8)
        assert cluster.complete("others are served while it does not read")
    cluster.assert_idle()
    assert cluster.total("eager_steps") - steps < 1000


def test_metrics_count_requests_and_tokens(cluster):
    def read():
        lines = cluster.http.get("/metrics").text.splitlines()
        return {name: float(value) for name, value in (line.split() for line in lines if not line.startswith("#"))}

    before = read()
    cluster.complete("abc", max_tokens=5)
    counted = [
        read()[f"ekiden_{name}_total"] - before[f"ekiden_{name}_total"] for name in ("requests", "generated_tokens")
    ]
    assert counted == [1, 5]
