"""Bodies that their files make large: what is taken, what is refused, and that nothing of them is kept."""

import asyncio
import base64
import gc
import json
import tracemalloc
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import grpc
import httpx
import pytest

from ekiden.client import AsyncClient
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import MAX_BYTES_OF_ALL_IMAGES
from ekiden.core.tracing import Span, read_trace
from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service.service import EncoderService
from ekiden.prefill_service.service import PrefillService
from ekiden.protos import inference_pb2 as api
from ekiden.router.gateways.grpc.requests import read_tokenize, read_tokens
from ekiden.router.gateways.http.anthropic_requests import MessagesBody
from ekiden.router.gateways.http.json_body import parse_json
from ekiden.router.gateways.http.openai_requests import ChatBody
from ekiden.router.gateways.http.responses_requests import ResponsesBody
from ekiden.router.inputs import body_limits
from ekiden.router.inputs.body_limits import TooLargeError, read_within_limit
from ekiden.router.inputs.image_files import ImageSource, decode_inline
from ekiden.router.inputs.offload import HeldBody, Offload
from ekiden.router.record import RequestRecord
from tests.in_one_loop import joined, listening, load_worker, until
from tests.vision import file_of, picture, said

TEXT_BYTES = 2**16
FILE = bytes(range(256)) * 256
BASE64 = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{BASE64}"


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_BYTES_BESIDE_FILES", TEXT_BYTES)


def as_json(**fields):
    return bytearray(json.dumps(fields, ensure_ascii=False).encode())


def user(image, text, kind="text"):
    return [{"role": "user", "content": [*[image] * 45, {"type": kind, "text": text}]}]


def chat(text, **fields):
    return as_json(messages=user({"type": "image_url", "image_url": {"url": URL}}, text), **fields)


def responses(text):
    return as_json(input=user({"type": "input_image", "image_url": URL}, text, "input_text"))


def messages(text):
    return as_json(messages=user({"type": "image", "source": {"type": "base64", "data": BASE64}}, text), max_tokens=1)


def message(text, **fields):
    parts = [*[{"image": FILE}, {"image_url": URL}] * 22, {"image": FILE}, {"text": text}]
    request = api.GenerateRequest(messages=[{"role": "user", "parts": parts}], sampling={"top_p": 0.5}, **fields)
    return bytearray(request.SerializeToString())


READERS = {chat: ChatBody.read, responses: ResponsesBody.read, messages: MessagesBody.read, message: read_tokenize}


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_limit_holds_all_of_a_requests_files_beside_its_text():
    needed = MAX_BYTES_OF_ALL_IMAGES * 4 / 3 + body_limits.MAX_BYTES_BESIDE_FILES
    assert needed < body_limits.MAX_BODY_BYTES_WITH_FILES


@pytest.mark.parametrize("make", READERS)
def test_files_may_make_a_body_large_and_text_may_not(low_limit, make):
    request, _ = read_within_limit(READERS[make], raw := make("😀"))
    assert [decode_inline(source).content for source in request.prompts[0].images] == [FILE] * 45
    assert not raw
    with pytest.raises(TooLargeError, match=f"at most {TEXT_BYTES} bytes, apart from files"):
        READERS[make](make("a" * TEXT_BYTES))


@pytest.mark.parametrize("make", READERS)
def test_reading_a_body_takes_one_copy_of_it_even_with_an_emoji(low_limit, make):
    READERS[make](make(""))
    size, bodies = len(make("😀")), [make("😀")]
    copies = 2 if make is messages else 1  # The second comes once the body is freed.
    assert peak_of(lambda: READERS[make](bodies.pop())) < (copies + 0.2) * size


def test_text_that_only_looks_like_a_file_counts_as_text(low_limit):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "data": BASE64}}}
    with pytest.raises(TooLargeError):
        read_within_limit(ChatBody.read, chat("", tools=[tool]))


def test_many_small_values_are_refused_before_they_are_parsed(low_limit):
    def refuse(read, raw):
        with pytest.raises(TooLargeError):
            read(raw)

    ids = list(range(40_000))
    for read, raw in [
        (ChatBody.read, chat("", stop_token_ids=ids)),
        (read_tokenize, message("", prompt_token_ids=ids)),
        (read_tokenize, api.GenerateRequest(messages=[{}] * 40_000).SerializeToString()),
        (read_tokens, api.Tokens(token_ids=ids).SerializeToString()),
    ]:
        assert peak_of(partial(refuse, read, raw)) < 4 * TEXT_BYTES


def test_a_large_body_has_the_values_that_json_gives(low_limit):
    quoting = f'"url": "{"a" * 99}"'
    fields = {"url": URL, "data": "b" * 99 + "\\", "a": [{"url": "é" * 99, "data": quoting}, quoting], '"url': URL}
    fields["b"] = {"image_url": base64.encodebytes(FILE).decode(), "data": 2**70}
    for options in {}, {"indent": 1, "ensure_ascii": False}, {"separators": (",", ":")}:
        assert parse_json(json.dumps(fields, **options).replace("/", "\\/").encode()) == fields


def test_a_large_body_that_is_damaged_says_so(low_limit):
    for raw in chat("")[:-1], chat("")[:-50_000], chat("").replace(b"AAEC", b"\\AEC"):
        with pytest.raises(InvalidRequestError, match="is not valid JSON"):
            ChatBody.read(raw)
    for raw in message("")[:-20_000], message("") + b"\xff", message("") + b"\x0f":
        with pytest.raises(InvalidRequestError, match="is not a GenerateRequest"):
            read_tokenize(raw)


async def test_a_body_counts_until_its_process_is_done_even_if_its_client_has_left():
    job, started, released = asyncio.Future(), [], []
    offload = Offload(None, SimpleNamespace(start=lambda *_, **__: started.append(True) or job))

    async def prepare():
        with ExitStack() as counted:
            counted.callback(released.append, True)
            await offload.run(len, HeldBody(bytes(2**19)), counted, RequestRecord("test", Span(read_trace({}))))

    preparing = asyncio.create_task(prepare())
    await until(lambda: started)
    preparing.cancel()
    await asyncio.wait([preparing])
    assert not released
    job.set_result(None)
    await until(lambda: released)


async def test_both_gateways_take_a_large_body_and_its_files_are_freed_without_a_collection(checkpoint):
    model = checkpoint("qwen3-vl")
    prefill, decode, encoder = (load_worker(kind, model) for kind in (PrefillService, DecodeService, EncoderService))
    small = file_of(picture(64, 64, seed=0))
    files = [small + bytes(12 * 2**20)] * 3

    def held_files():
        names = {"PreparedPrompt", "PromptImages", "ImageFile", ImageSource.__name__}
        return {id(held) for held in gc.get_objects() if type(held).__name__ in names}

    with closing(prefill.engine), closing(decode.engine), ExitStack() as stack:
        async with (
            joined(Checkpoint(str(model)), [prefill, decode, encoder]) as (router, _),
            listening(router) as (port, gateway),
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/v1/chat", timeout=120) as http,
            AsyncClient(f"127.0.0.1:{gateway.port}") as client,
        ):
            gc.collect()
            gc.disable()
            stack.callback(gc.enable)
            await client.generate([{"role": "user", "parts": [{"image": file} for file in files]}], max_tokens=1)
            cut_short = {"n": 2, "max_tokens": 500, "logit_bias": {ord("a"): 100}, "stop": "a"}
            for fields in {"messages": [said(*files)], "max_tokens": 1}, {"messages": [said(small)]} | cut_short:
                (await http.post("/completions", json=fields)).raise_for_status()
            await until(lambda: not held_files())
            assert (router.has_garbage, router.admission._bodies_bytes) == (False, 0)

            refused = await http.post("/completions", json={"messages": [said(small[:-99])]})
            assert (refused.status_code, router.has_garbage) == (400, True)
            assert (await http.post("/completions", content=b" " * (2**25 + 1))).status_code == 413
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                await client.generate("a" * 2**25)
