"""What agents need of every API: calls that stream, keep-alives, errors that they know, and their own kinds of tool."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from ekiden.client import AsyncClient
from ekiden.core.checkpoint import Checkpoint
from ekiden.decode_service.service import DecodeService
from ekiden.router.gateways import limits
from ekiden.router.outputs import generation
from tests.in_one_loop import WEIGHTS, joined, listening, load_worker
from tests.scripted import call, write_scripted

PAGE = "".join(f'{line}: "駅伝" goes on\n' for line in range(30))
SCRIPTS = {
    "messages[-1].content == 'write'": "Writing." + call("write", path="a.txt", text=PAGE),
    "messages[-1].content == 'patch'": call("files.patch", input=PAGE[:200]),
}
ASK, SCHEMA = [{"role": "user", "content": "write"}], {"type": "object"}
ROUTES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    yield Checkpoint(str(folder)), (engine := load_worker(DecodeService, folder).engine)
    engine.close()


@pytest.fixture
def start(loaded, monkeypatch):
    checkpoint, engine = loaded
    monkeypatch.setattr(generation, "_TOKENS_PER_TURN", 1)  # Or a busy machine would join the deltas.

    @asynccontextmanager
    async def start():
        async with (
            joined(checkpoint, [DecodeService(checkpoint, engine, WEIGHTS)]) as (router, _),
            listening(router) as (port, gateway),
            httpx.AsyncClient(base_url=(url := f"http://127.0.0.1:{port}"), timeout=60) as http,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as gpt,
            anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as claude,
            AsyncClient(f"127.0.0.1:{gateway.port}") as rpc,
        ):
            yield SimpleNamespace(router=router, http=http, gpt=gpt, claude=claude, rpc=rpc, model=router.model)

    return start


async def over_chat(served, max_tokens):
    """Each of these gives the streamed pieces of the call's arguments, and how it ends, streamed and whole."""
    request = {"model": served.model, "messages": ASK, "max_tokens": max_tokens}
    request["tools"] = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
    chunks = [chunk.choices[0] async for chunk in await served.gpt.chat.completions.create(**request, stream=True)]
    pieces = [piece.function.arguments for chunk in chunks for piece in chunk.delta.tool_calls or ()]
    (whole,) = (await served.gpt.chat.completions.create(**request)).choices
    assert (whole.message.content, whole.message.tool_calls[0].function.arguments) == ("Writing.", "".join(pieces))
    return pieces, chunks[-1].finish_reason, whole.finish_reason


async def over_responses(served, max_tokens):
    request = {"model": served.model, "input": ASK, "max_output_tokens": max_tokens}
    request["tools"] = [{"type": "function", "name": "write", "parameters": SCHEMA}]
    events = [event async for event in await served.gpt.responses.create(**request, stream=True)]
    pieces = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    streamed, whole = events[-1].response, await served.gpt.responses.create(**request)
    assert streamed.output[-1].arguments == whole.output[-1].arguments == "".join(pieces)
    assert (streamed.status, whole.status) == (streamed.output[-1].status, whole.output[-1].status)
    return pieces, streamed.status, whole.status


async def over_messages(served, max_tokens):
    request = {"model": served.model, "messages": ASK, "max_tokens": max_tokens}
    request["tools"] = [{"name": "write", "input_schema": SCHEMA}]
    async with served.claude.messages.stream(**request) as stream:
        pieces = [event.partial_json async for event in stream if event.type == "input_json"]
        streamed = await stream.get_final_message()
    whole = await served.claude.messages.create(**request)
    assert streamed.content[-1].input == whole.content[-1].input
    assert whole.content[-1].input.get("text", PAGE) == PAGE, "half of a value is no value"
    return pieces, streamed.stop_reason, whole.stop_reason


async def over_grpc(served, max_tokens):
    request = {"tools": [{"name": "write", "parameters": SCHEMA}], "max_tokens": max_tokens}
    responses = [response async for response in served.rpc.stream(ASK, **request)]
    pieces = [delta.arguments for response in responses for delta in response.tool_call_deltas]
    (streamed,), (whole,) = responses[-1].tool_calls, (await served.rpc.generate(ASK, **request))[0].tool_calls
    assert streamed.arguments == whole.arguments == "".join(pieces)
    return pieces, streamed.incomplete, whole.incomplete


@pytest.mark.parametrize(
    ("ask", "complete", "cut_off"),
    [
        (over_chat, "tool_calls", "length"),
        (over_responses, "completed", "incomplete"),
        (over_messages, "tool_use", "max_tokens"),
        (over_grpc, False, True),
    ],
)
async def test_arguments_come_in_pieces_and_a_call_that_is_cut_off_ends_alike_streamed_or_not(
    start, ask, complete, cut_off
):
    async with start() as served:
        pieces, *endings = await ask(served, 200)
        assert (json.loads("".join(pieces)), endings) == ({"path": "a.txt", "text": PAGE}, [complete] * 2)
        assert len(pieces) > 30
        for max_tokens in 5, 25:  # While the call is still held back, and once it streams.
            begun, *endings = await ask(served, max_tokens)
            assert endings == [cut_off] * 2
            assert "".join(pieces)[:-1].startswith("".join(begun))


@pytest.mark.parametrize("stop", ["txt", "20:"])  # While the call is still held back, and once it streams.
async def test_a_stop_string_cuts_a_call_off(start, stop):
    tools = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
    async with start() as served:
        reply = await served.gpt.chat.completions.create(model=served.model, messages=ASK, tools=tools, stop=stop)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("Writing.", "stop")
    assert choice.message.tool_calls[0].function.arguments.startswith('{"path":"a.')


async def test_a_custom_tool_in_a_namespace_gets_its_text_and_hosted_tools_are_left_out(start):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    tools = [{"type": "namespace", "name": "files", "description": "On disk.", "tools": [patch]}]
    async with start() as served:
        request = {"model": served.model, "input": "patch", "tools": [{"type": "web_search"}, *tools]}
        events = [event async for event in await served.gpt.responses.create(**request, stream=True)]
        pieces = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
        assert ("".join(pieces), len(pieces) > 5) == (PAGE[:200], True)
        plain = await served.gpt.responses.create(**request | {"tools": tools})
        for response in events[-1].response, plain:
            (item,) = response.output
            assert (item.type, item.namespace, item.name) == ("custom_tool_call", "files", "patch")
            assert (item.input, response.to_dict()["tools"]) == (PAGE[:200], tools)
            assert response.usage.input_tokens == plain.usage.input_tokens

        result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done."}
        history = [{"role": "user", "content": "patch"}, {"type": "item_reference", "id": "rs_1"}, item, result]
        response = await served.gpt.responses.create(**request | {"input": history})
        assert response.usage.input_tokens > plain.usage.input_tokens + 200
        assert response.omitted_items == ["rs_1"]

        own, search = {"name": "write", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}
        message = await served.claude.messages.create(model="claude-a", messages=ASK, max_tokens=1, tools=[search, own])
        counted = await served.claude.messages.count_tokens(model="claude-b", messages=ASK, tools=[own])
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted.input_tokens
        assert (message.tools, message.model) == (["write"], served.model)


@pytest.mark.parametrize("route", ROUTES)
async def test_a_stream_that_waits_gets_keep_alives_and_a_quick_error_keeps_its_status(
    start, loaded, hold_up, monkeypatch, route
):
    inputs = {"/v1/completions": "prompt", "/v1/responses": "input"}
    body = {inputs.get(route, "messages"): "a" if route in inputs else ASK, "max_tokens": 1, "stream": True}
    async with start() as served:
        gate = hold_up(loaded[1].runner, "launch")
        assert (await served.http.post(route, json=body | {"deadline_seconds": 0.1})).status_code == 504
        monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
        async with served.http.stream("POST", route, json=body) as reply:
            lines = []
            async for line in reply.aiter_lines():
                if (lines := [*lines, line]).count(": keep-alive") == 3:
                    gate.set()
    events = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    if route == "/v1/messages":
        assert (events[:3], events[-1]) == (["ping"] * 3, "message_stop")
    elif route == "/v1/responses":
        assert events[:4] == ["response.created", *["response.in_progress"] * 3]
        assert events.count("response.created") == 1
    else:
        assert lines[-2] == "data: [DONE]"


async def test_the_official_clients_read_a_stream_that_began_with_keep_alives(start, loaded, hold_up, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    async with start() as served:
        asyncio.get_running_loop().call_later(0.5, hold_up(loaded[1].runner, "launch").set)
        answers = await asyncio.gather(*(ask(served, 200) for ask in (over_chat, over_responses, over_messages)))
    assert [json.loads("".join(pieces))["text"] for pieces, *_ in answers] == [PAGE] * 3


@pytest.mark.parametrize("characters", [3000, 10**5])
async def test_an_overflow_has_the_wording_and_the_code_that_clients_match_on(start, characters):
    long = [{"role": "user", "content": "a" * characters}]
    async with start() as served:
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2047 maximum"):
            await served.claude.messages.create(model="claude-a", messages=long, max_tokens=1)
        with pytest.raises(anthropic.BadRequestError, match=r"`max_tokens` exceed context limit: 24 \+ 2040 > 2048"):
            await served.claude.messages.create(model="claude-a", messages=ASK, max_tokens=2040)
        for call_ in (
            served.gpt.chat.completions.create(model=served.model, messages=long),
            served.gpt.chat.completions.create(model=served.model, messages=ASK, max_tokens=2040),
            served.gpt.responses.create(model=served.model, input=long, stream=True),
            served.gpt.completions.create(model=served.model, prompt="a" * characters),
        ):
            with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 2048") as caught:
                await call_
            assert caught.value.code == "context_length_exceeded"


async def test_claude_codes_attribution_and_references_to_tools_pass(start):
    async with start() as served:

        async def count(**fields):
            fields = {"model": "claude-a", "messages": ASK} | fields
            return (await served.claude.messages.count_tokens(**fields)).input_tokens

        system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=12ab;", "Be brief.")]
        assert await count(system=system) == await count(system="Be brief.")
        found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "b"}]}
        search = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
        said = found | {"content": "The tool b is available."}
        assert await count(messages=[*ASK, search, {"role": "user", "content": [found]}]) == await count(
            messages=[*ASK, search, {"role": "user", "content": [said]}]
        )


async def test_only_the_agents_own_default_models_are_served_under_another_name(start):
    async with start() as served:

        async def status(route, **fields):
            return (await served.http.post(route, json={"max_tokens": 1} | fields)).status_code

        assert await status("/v1/responses", input="a", model="gpt-5", client_metadata={"x-codex-id": "a"}) == 200
        assert await status("/v1/responses", input="a", model="gpt-5") == 404
        assert await status("/v1/chat/completions", messages=ASK, model="claude-a") == 404
        assert (await served.http.get("/v1/responses")).status_code == 426
        (model,) = [model async for model in served.claude.models.list()]
        assert (model.type, model.display_name, model.created_at.year > 2000) == ("model", served.model, True)
        assert (await served.http.get("/tokenizer_info")).json()["eos_token"] == "<|end|>"
