"""HTTP and gRPC take the same fields under the same limits, so a new feature must reach both."""

import dataclasses
import json

import grpc
import pytest

from ekiden.client import Client, Options
from ekiden.core.constraints import Structure
from ekiden.core.sampling import SamplingParams
from ekiden.protos import inference_pb2 as api
from ekiden.router.chat.conversation import Tool, ToolCall
from ekiden.router.gateways.http import body, openai_requests
from ekiden.router.gateways.http.reasoning import ReasoningOptions
from ekiden.router.outputs.generation import Delta, Usage

ASK = [{"role": "user", "content": "a"}]
BOTH_ENDINGS = {"add_generation_prompt": True, "continue_final_message": True}
# For each name over HTTP, what stands for it in the protos.
REQUEST = {
    **dict.fromkeys(body._SYNONYMS.keys() | body._STRUCTURE_SYNONYMS.keys(), "sampling"),
    **dict.fromkeys(("logprobs", "top_logprobs", "response_format"), "sampling"),
    **dict.fromkeys(ReasoningOptions.model_fields.keys() - {"thinking_token_budget"}, "chat_template_kwargs"),
    "extra_key": "cache_salt", "parallel_tool_calls": "tool_choice", "echo": "prompt_logprobs",
    # Every call streams, with ids and usage, and has a deadline of its own.
    **dict.fromkeys(("stream", "stream_options", "return_token_ids", "deadline_seconds"), "prompt_token_ids"),
    "return_tokens_as_token_ids": "prompt_token_ids",
}  # fmt: skip
MESSAGE = {"refusal": "parts", "reasoning_content": "reasoning", "function_call": "tool_calls"}
RESPONSE = {
    "calls": "tool_calls", "call_pieces": "tool_call_deltas", "echo": "prompt_logprobs", "stop_reason": "stop_string",
    "prompt_ids": "prompt_token_ids", **dict.fromkeys(("starts_text", "hidden", "epilogue"), "text"),
}  # fmt: skip
# What OpenAI's and Anthropic's clients expect of a model, beside its limits.
LABELS = "id", "object", "created", "owned_by", "type", "display_name", "created_at", "lifecycle", "max_input_tokens"


def names(message):
    return set(message.DESCRIPTOR.fields_by_name)


def renamed(fields, table):
    return {table.get(name, name) for name in fields}


def test_every_field_is_in_both():
    over_http = openai_requests.CompletionBody.model_fields | openai_requests.ChatBody.model_fields
    assert renamed(over_http, REQUEST) == names(api.GenerateRequest)
    assert {field.name for field in dataclasses.fields(SamplingParams)} == names(api.SamplingParams) | {
        "prompt_logprobs"
    }
    assert {field.alias or name for name, field in Structure.model_fields.items()} == names(api.StructuredOutputs)
    assert renamed(openai_requests.Message.model_fields, MESSAGE) == names(api.Message)
    assert (set(Tool.model_fields), {*ToolCall._fields, "incomplete"}) == (names(api.Tool), names(api.ToolCall))
    deltas = renamed((field.name for field in dataclasses.fields(Delta)), RESPONSE)
    assert deltas | {"usage", "stop_token_id"} == names(api.GenerateResponse)
    assert set(Usage._fields) == names(api.Usage)
    by_client = Options.__annotations__.keys() - {"deadline_seconds", "request_id"}
    prompts = {"prompt", "prompt_token_ids", "messages", "sampling"}
    assert by_client == (names(api.GenerateRequest) - prompts) | names(api.SamplingParams)


@pytest.fixture(scope="module")
def rpc(thinker):
    with Client(f"127.0.0.1:{thinker.grpc_port}") as client:
        yield client


def test_both_tell_the_models_name_and_limits(thinker, rpc):
    (listed,), model = thinker.http.get("/v1/models").json()["data"], rpc.model()
    limits = {name: value for name, value in listed.items() if name not in LABELS}
    assert {name: getattr(model, name) for name in names(api.Model)} == {"name": listed["id"], **limits}
    assert (model.name, model.max_model_len, model.vocab_size, model.max_images) == ("org/thinker", 2048, 259, 0)


def variables(count):
    return {f"v{index}": 1 for index in range(count)}


def tools(count):
    return [{"name": f"f{index}"} for index in range(count)]


@pytest.mark.parametrize(
    ("field", "limit", "make"),
    [
        ("n", 128, lambda size: {"n": size}),
        ("logprobs", 20, lambda size: {"logprobs": size}),
        ("prompt_logprobs", 20, lambda size: {"prompt_logprobs": size}),
        ("max_tokens", 2047, lambda size: {"max_tokens": size, "stop_token_ids": [5], "logit_bias": {5: 100}}),
        ("prompt", 2047, lambda size: {"prompt": [1] * size}),
        ("prompt", 258, lambda size: {"prompt": [size]}),
        ("stop", 32, lambda size: {"stop": ["a"] * size}),
        ("stop", 1024, lambda size: {"stop": ["a" * size]}),
        ("stop_token_ids", 64, lambda size: {"stop_token_ids": list(range(size)), "ignore_eos": True}),
        ("cache_salt", 256, lambda size: {"cache_salt": "a" * size}),
        ("chat_template_kwargs", 32, lambda size: {"prompt": ASK, "chat_template_kwargs": variables(size)}),
        ("messages", None, lambda _: {"prompt": ASK * 4097}),
        ("tools", None, lambda _: {"prompt": ASK, "tools": tools(513)}),
        ("add_special_tokens", None, lambda _: {"prompt": ASK, "add_special_tokens": True}),
        ("add_generation_prompt", None, lambda _: {"prompt": ASK} | BOTH_ENDINGS),
    ],
)  # fmt: skip
def test_both_take_a_request_at_a_limit_and_refuse_one_past_it(thinker, rpc, field, limit, make):
    def refused_fields(options):
        prompt, over_grpc = options.pop("prompt"), None
        try:
            rpc.generate(prompt, **options)
        except grpc.RpcError as error:
            over_grpc = error.code() is grpc.StatusCode.INVALID_ARGUMENT and error.details().partition(":")[0]
        if isinstance(prompt[0], dict):
            wrapped = [{"function": tool} for tool in options.pop("tools", ())]
            reply = thinker.http.post("/v1/chat/completions", json=options | {"messages": prompt, "tools": wrapped})
        else:
            reply = thinker.http.post("/v1/completions", json=options | {"prompt": prompt})
        over_http = None if reply.is_success else reply.status_code == 400 and reply.json()["error"]["param"]
        return [name and name.partition(".")[0] for name in (over_http, over_grpc)]

    least = {"prompt": "a", "max_tokens": 1}
    if limit:
        assert refused_fields(least | make(limit)) == [None, None]
    assert refused_fields(least | make(limit and limit + 1)) == [field, field]


def test_both_take_a_body_of_the_largest_size_and_no_more(thinker, rpc):
    limit = rpc.model().max_request_bytes
    with grpc.insecure_channel(f"127.0.0.1:{thinker.grpc_port}") as channel:
        for size, status, code in (limit, 400, "INVALID_ARGUMENT"), (limit + 1, 413, "RESOURCE_EXHAUSTED"):
            content = json.dumps({"prompt": "a" * (size - 14)}).encode()
            message = api.GenerateRequest(prompt="a" * (size - 5)).SerializeToString()
            assert (len(content), len(message)) == (size, size)
            assert thinker.http.post("/v1/completions", content=content).status_code == status
            with pytest.raises(grpc.RpcError, match=code):
                list(channel.unary_stream("/ekiden.v1.Inference/Generate")(message))
        with pytest.raises(grpc.RpcError, match="is not a GenerateRequest"):
            list(channel.unary_stream("/ekiden.v1.Inference/Generate")(b"\xff"))


def test_the_newer_fields_do_over_grpc_what_they_do_over_http(thinker, rpc):
    fields = {"seed": 1, "max_tokens": 12, "thinking_token_budget": 3, "logit_bias": {258: -100}, "ignore_eos": True}
    (answer,), (choice,) = rpc.generate(ASK, **fields), thinker.chat(*ASK, **fields, logprobs=False)["choices"]
    assert (list(answer.token_ids), answer.usage.reasoning_tokens) == (choice["token_ids"], 3)
    unopened = thinker.http.post("/tokenize", json={"messages": ASK, "add_generation_prompt": False}).json()["tokens"]
    assert rpc.tokenize(ASK, add_generation_prompt=False) == unopened != rpc.tokenize(ASK)
    assert rpc.generate("a", structured_outputs={"regex": "abcd"}, stop="bc")[0].stop_string == "bc"
