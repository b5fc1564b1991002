"""The real clients of each API, against a real cluster."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
import torch

from ekiden.client import AsyncClient, Client
from tests.checkpoints import load_reference, random_prompt
from tests.servers import ekiden

MODEL = "org/thinker"
ASK = [{"role": "user", "content": "What is the weather like today in the city where the next relay race starts?"}]
# The bias ends the reasoning after some tokens.
SEEDED = {"seed": 1, "logit_bias": {258: 6}}


class Weather(pydantic.BaseModel):
    city: Literal["Hakone", "東京"]
    windy: bool


SCHEMA = Weather.model_json_schema()
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA}


@pytest.fixture
def gpt(thinker):
    options = {"base_url": f"{thinker.url}/v1", "api_key": "none", "max_retries": 0}
    with openai.OpenAI(**options, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def claude(thinker):
    with anthropic.Anthropic(
        base_url=thinker.url, api_key="none", max_retries=0, _strict_response_validation=True
    ) as started:
        yield started


@pytest.fixture
def rpc(thinker):
    with Client(f"127.0.0.1:{thinker.grpc_port}") as client:
        yield client


def test_one_seeded_request_gives_the_same_answer_over_every_front_end(thinker, gpt, claude, rpc, program):
    extra = {"extra_body": SEEDED | {"return_token_ids": True}, "model": MODEL}
    (wanted,) = rpc.generate(ASK, max_tokens=80, **SEEDED)
    answer = wanted.reasoning, wanted.text, list(wanted.token_ids)
    assert all(answer)
    assert wanted.usage.reasoning_tokens == answer[2].index(258)

    chat = {"messages": ASK, "max_tokens": 80, **extra}
    (choice,) = (whole := gpt.chat.completions.create(**chat)).choices
    assert (choice.message.reasoning_content, choice.message.content, choice.token_ids) == answer
    assert whole.system_fingerprint == wanted.system_fingerprint
    chunks = [chunk.choices[0] for chunk in gpt.chat.completions.create(**chat, stream=True)]
    texts = ("".join(getattr(chunk.delta, name, "") for chunk in chunks) for name in ("reasoning", "content"))
    assert (*texts, [token for chunk in chunks for token in chunk.token_ids]) == answer

    with claude.messages.stream(**chat) as stream:
        (ending,) = (event.delta for event in stream if event.type == "message_delta")
        streamed = stream.get_final_message()
    for message, ids in (streamed, ending.token_ids), (whole := claude.messages.create(**chat), whole.token_ids):
        assert (message.content[0].thinking, message.content[1].text, ids) == answer
        counted = claude.messages.count_tokens(model=MODEL, messages=ASK).input_tokens
        assert (
            message.usage.input_tokens + message.usage.cache_read_input_tokens == counted == wanted.usage.prompt_tokens
        )

    request = {"input": ASK[0]["content"], "max_output_tokens": 80, **extra}
    events = list(gpt.responses.create(**request, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == wanted.text
    for response in gpt.responses.create(**request), events[-1].response:
        assert (response.output[0].content[0].text, response.output_text, response.token_ids) == answer

    prompt = thinker.http.post("/tokenize", json={"messages": ASK}).json()["tokens"]
    assert thinker.complete(prompt, max_tokens=80, ignore_eos=False, **SEEDED)["choices"][0]["token_ids"] == answer[2]
    body = json.dumps({"messages": ASK, "sampling": SEEDED | {"max_tokens": 80}})
    target = f"127.0.0.1:{thinker.grpc_port}", "ekiden.v1.Inference/Generate"
    output = subprocess.check_output([program("grpcurl"), "-plaintext", "-d", body, *target], text=True)
    pieces = json.loads("[" + output.replace("\n}\n{", "},{") + "]")
    assert [token for piece in pieces for token in piece.get("tokenIds", piece.get("token_ids", ()))] == answer[2]


def test_a_tool_round_trip_makes_the_same_prompt_over_every_front_end(gpt, claude, rpc):
    common, lengths = {"model": MODEL, "extra_body": SEEDED}, []
    (wanted,) = rpc.generate(ASK, tools=[FUNCTION], tool_choice={"name": "weather"}, **SEEDED)
    arguments = Weather.model_validate_json(wanted.tool_calls[0].arguments).model_dump()
    said = {"role": "assistant", "reasoning": wanted.reasoning, "tool_calls": wanted.tool_calls}
    result = {"role": "tool", "content": "Sunny", "tool_call_id": wanted.tool_calls[0].id}
    prompt = rpc.tokenize([*ASK, said, result], tools=[FUNCTION])
    assert "<tool_response>\nSunny" in rpc.detokenize(prompt)

    chat = common | {"tools": [{"type": "function", "function": FUNCTION}]}
    named = {"messages": ASK, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in gpt.chat.completions.create(**chat, **named, stream=True):
        state.handle_chunk(chunk)
    for reply in state.get_final_completion(), gpt.chat.completions.create(**chat, **named):
        (call,) = reply.choices[0].message.tool_calls
        assert (reply.choices[0].finish_reason, json.loads(call.function.arguments)) == ("tool_calls", arguments)
    history = [*ASK, reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    lengths.append(gpt.chat.completions.create(**chat, messages=history, max_tokens=1).usage.prompt_tokens)

    request = common | {"tools": [ANTHROPIC_TOOL], "max_tokens": 300}
    named = {"messages": ASK, "tool_choice": {"type": "tool", "name": "weather"}}
    with claude.messages.stream(**request, **named) as stream:
        streamed = stream.get_final_message()
    for message in streamed, claude.messages.create(**request, **named):
        assert (message.stop_reason, message.content[-1].input) == ("tool_use", arguments)
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "Sunny"}
    history = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    usage = claude.messages.create(**request | {"max_tokens": 1}, messages=history).usage
    lengths.append(usage.input_tokens + usage.cache_read_input_tokens)

    request = common | {"tools": [{"type": "function", **FUNCTION}]}
    named = {"input": ASK, "tool_choice": {"type": "function", "name": "weather"}}
    with gpt.responses.stream(**request, **named) as stream:
        streamed = stream.get_final_response()
    for response in streamed, gpt.responses.create(**request, **named):
        assert json.loads(response.output[-1].arguments) == arguments
    result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Sunny"}
    history = [*ASK, *response.output, result]
    lengths.append(gpt.responses.create(**request, input=history, max_output_tokens=1).usage.input_tokens)
    assert lengths == [len(prompt)] * 3


def test_tool_choice_decides_whether_there_are_calls(gpt):
    def ask(choice, **fields):
        tools = [{"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "now"}}]
        request = {"model": MODEL, "messages": ASK, "max_tokens": 250, "n": 4, "tools": tools, "tool_choice": choice}
        reply = gpt.chat.completions.create(**request, **SEEDED, **fields)
        return [len(choice.message.tool_calls or ()) for choice in reply.choices]

    assert min(counts := ask("required")) >= 1 and max(counts) > 1  # noqa: PT018
    assert ask("required", parallel_tool_calls=False) == [1] * 4
    assert ask("none") == ask("auto") == [0] * 4


def test_answers_parse_into_a_pydantic_model(gpt, claude):
    common = {"model": MODEL, "extra_body": SEEDED}
    message = gpt.chat.completions.parse(**common, messages=ASK, response_format=Weather).choices[0].message
    assert isinstance(message.parsed, Weather)
    assert message.reasoning
    assert gpt.responses.parse(**common, input=ASK, text_format=Weather).output_parsed == message.parsed
    assert (
        claude.messages.parse(**common, messages=ASK, max_tokens=300, output_format=Weather).parsed_output
        == message.parsed
    )
    plain = gpt.chat.completions.parse(**common, messages=ASK, response_format=Weather, reasoning_effort="none")
    assert not hasattr(plain.choices[0].message, "reasoning")
    as_object = {"type": "json_object"}
    reply = gpt.chat.completions.create(**common, messages=ASK, response_format=as_object, max_tokens=80)
    assert reply.choices[0].message.content.startswith("{")


def test_anthropics_stops_begun_answers_and_errors(claude, rpc):
    request = {"model": MODEL, "max_tokens": 30, "thinking": {"type": "disabled"}}
    guided = {"structured_outputs": {"choice": ["one. two"]}}
    message = claude.messages.create(**request, messages=ASK, stop_sequences=["?", "."], extra_body=guided)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", ".")
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    assert rpc.detokenize(prompt := rpc.tokenize(begun, continue_final_message=True)).endswith("assistant\nIt is")
    assert claude.messages.count_tokens(model=MODEL, messages=begun).input_tokens == len(prompt)
    with pytest.raises(anthropic.BadRequestError, match="stop_sequences: ") as caught:
        claude.messages.create(**request, messages=ASK, stop_sequences=[""])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.NotFoundError):
        claude.messages.create(**request | {"model": "another"}, messages=ASK)


def test_responses_refuse_stored_state_and_name_their_own_fields(gpt):
    for field, value in ("previous_response_id", "a"), ("store", True), ("max_output_tokens", 0), ("input", "a" * 3000):
        with pytest.raises(openai.BadRequestError) as caught:
            gpt.responses.create(**{"model": MODEL, "input": "a", field: value})
        assert caught.value.param == field
    assert gpt.models.retrieve(MODEL).id == MODEL


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_scores_the_prompt_as_transformers_does_whatever_is_cached(thinker, rpc, tiny, max_tokens):
    prompts = [random_prompt(length, seed="echo") for length in (1, 2, 700)]
    thinker.complete(prompts[-1])
    fields = {"echo": True, "logprobs": 2, "prompt_logprobs": 1, "max_tokens": max_tokens, "seed": 0, "n": 2}
    choices = thinker.complete(prompts, **fields)["choices"]
    for choice in choices:
        tokens = prompts[choice["index"] // 2] + choice["token_ids"]
        with torch.no_grad():
            wanted = load_reference(tiny)(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (first, len(choice["token_ids"])) == (None, max_tokens)
        assert scores == pytest.approx(wanted[range(len(scores)), tokens[1:]].tolist(), abs=1e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert best == pytest.approx(wanted.amax(1).tolist(), abs=1e-3)
    assert [
        entry[str(token)]["logprob"] for entry, token in zip(choice["prompt_logprobs"][1:], tokens[1:], strict=False)
    ] == scores[:699]
    (over_grpc,) = rpc.generate(tokens, prompt_logprobs=0, max_tokens=0)
    assert [entry.logprob for entry in over_grpc.prompt_logprobs] == scores, "also as when they were generated"

    body = fields | {"prompt": "駅伝", "stream": True, "n": 1, "ignore_eos": True}
    *lines, _ = filter(None, thinker.http.post("/v1/completions", json=body).text.split("data: "))
    text = "".join(json.loads(line)["choices"][0]["text"] for line in lines)
    assert text == thinker.complete("駅伝", **fields)["choices"][0]["text"]
    assert text.startswith("駅伝")


def test_text_goes_to_tokens_and_back(thinker):
    reply = thinker.http.post("/tokenize", json={"prompt": "駅 a<|end|>", "return_token_strs": True}).json()
    assert (reply["count"], reply["max_model_len"], reply["token_strs"][-2:]) == (6, 2048, ["a", "<|end|>"])
    assert thinker.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": "駅 a<|end|>"}
    for route, body in ("/tokenize", {}), ("/detokenize", {"tokens": [259]}), ("/detokenize", {"tokens": [-1]}):
        assert thinker.http.post(route, json=body).status_code == 400


async def test_the_async_client_gives_what_the_other_does(thinker, rpc):
    options = {"n": 2, "max_tokens": 99, "logprobs": 1, "structured_outputs": {"json": SCHEMA}, "seed": 0, "stop": "?"}
    async with AsyncClient(f"127.0.0.1:{thinker.grpc_port}") as client:
        assert await client.generate("a", **options) == rpc.generate("a", **options)
        assert await client.detokenize(await client.tokenize("駅伝")) == "駅伝"
        async for _ in client.stream("a", ignore_eos=True, n=8):
            break
    thinker.assert_idle()
    script = "import sys, ekiden.client; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"  # noqa: ASYNC221


def test_the_terminal_chat_keeps_its_history_and_shows_no_control_characters(thinker, rpc):
    def chat(typed):
        command = ekiden("chat", "--port", thinker.port, "--seed", 4, "--max-tokens", 60)
        return subprocess.run(command, input=typed, capture_output=True, text=True, check=False)

    once = chat("Hello\n").stdout
    assert len(once) > 20
    assert not any(character < " " and character not in "\n\t" for character in once)
    assert chat("\ufeffHello\r\n\n/new\nHello\n/quit\nHello\n").stdout == once * 2
    assert once * 2 != (twice := chat("Hello\nHello\n").stdout) and twice.startswith(once)  # noqa: PT018
    assert "must be a file" in chat("/image missing.png\n").stderr


def test_hostile_grammars_and_bodies_are_refused_while_streams_go_on(thinker, rpc):
    chain = "start: a0\n" + "".join(f"a{index}: a{index + 1}\n" for index in range(60_000)) + 'a60000: "x"'
    deep = {}
    for _ in range(500):
        deep = {"items": deep}
    hostile = [{"grammar": chain}, {"regex": "a?" * 200_000 + "b"}, {"json": deep}, {"choice": ["a" * 2**19] * 3}]

    def refusals():
        yield thinker.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(100))).status_code
        for structure in hostile:
            yield thinker.http.post(
                "/v1/completions", json={"prompt": "a", "structured_outputs": structure}
            ).status_code

    def rounds():  # One alone may end too soon to serve anything beside it.
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            yield tuple(refusals())

    with ThreadPoolExecutor(1) as other:
        refusing, served = other.submit(set, rounds()), 0
        while not refusing.done():
            served += len(rpc.generate("a", max_tokens=2, deadline_seconds=30))
            time.sleep(0.1)
    assert (refusing.result(), served > 5) == ({(413, 400, 400, 400, 400)}, True)
    assert rpc.generate("a", structured_outputs={"regex": "a|a"})[0].text == "a"


def test_a_seeded_schemathesis_run_finds_no_server_error(thinker, tmp_path):
    flags = "--checks", "not_a_server_error", "--seed", "1", "--max-examples", "15", "--phases", "examples,fuzzing"
    flags += "--request-timeout", "120"  # A valid request may ask for a whole context of tokens.
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as run; run()", "run", *flags]
    accepted = thinker.metrics()("ekiden_requests_total")
    done = subprocess.run(
        [*command, f"{thinker.url}/openapi.json"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout
    assert thinker.metrics()("ekiden_requests_total") > accepted
    assert thinker.complete("a")["usage"]["completion_tokens"] == 16


def test_each_example_of_the_openapi_document_is_answered(thinker):
    paths = (document := thinker.http.get("/openapi.json").json())["paths"]
    for path in "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages":
        body = paths[path]["post"]["requestBody"]["content"]["application/json"]
        jsonschema.validate(body["example"], body["schema"] | {"components": document["components"]})
        reply = thinker.http.post(path, json=body["example"])
        assert reply.status_code == 200, reply.text
