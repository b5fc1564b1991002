"""A client of the public gRPC API. It needs only grpcio and protobuf."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import grpc

from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2 import GenerateResponse, Message, Model, Part, Tool, ToolCall, ToolChoice
from ekiden.protos.inference_pb2_grpc import InferenceStub

__all__ = [
    "AsyncClient",
    "Client",
    "GenerateResponse",
    "Message",
    "Model",
    "Options",
    "Part",
    "Tool",
    "ToolCall",
    "ToolChoice",
]

Prompt = str | Sequence[int] | Sequence[Message | Mapping[str, Any]]
# With a name that has several addresses, such as a headless Service's, calls go to each in turn.
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.lb_policy_name", "round_robin")]


class Options(TypedDict, total=False):
    """The options of a request. docs/api.md describes each."""

    n: int
    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int
    prompt_logprobs: int
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    truncate_prompt_tokens: int
    structured_outputs: Mapping[str, Any]
    tools: Sequence[Tool | Mapping[str, Any]]
    tool_choice: ToolChoice | Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]
    chat_template_kwargs: Mapping[str, bool | int | float | str]
    continue_final_message: bool
    add_generation_prompt: bool
    add_special_tokens: bool
    thinking_token_budget: int
    cache_salt: str
    priority: int
    deadline_seconds: float
    model: str
    request_id: str


class Client:
    """A blocking client. A failed call raises `grpc.RpcError`. For TLS, give `grpc.ssl_channel_credentials()`."""

    def __init__(
        self, address: str = "localhost:50051", *, api_key: str = "", credentials: grpc.ChannelCredentials | None = None
    ) -> None:
        self._channel = _open_channel(grpc, address, credentials)
        self._stub, self._metadata = InferenceStub(self._channel), _metadata(api_key)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[GenerateResponse]:
        """Yield the responses as they come. Leaving the loop stops the work."""
        call = self._stub.Generate(_request(prompt, options), **_call_options(options, self._metadata))
        try:
            yield from call
        finally:
            call.cancel()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> list[GenerateResponse]:
        """Return one whole response for each choice."""
        return _merge_by_choice(self.stream(prompt, **options))

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        return list(self._stub.Tokenize(_request(prompt, options), **_call_options(options, self._metadata)).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._stub.Detokenize(api.Tokens(token_ids=token_ids), metadata=self._metadata).text

    def model(self) -> Model:
        """Return the model's name, and the limits of a request."""
        return self._stub.GetModel(api.GetModelRequest(), metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it in the event loop that will use it."""

    def __init__(
        self, address: str = "localhost:50051", *, api_key: str = "", credentials: grpc.ChannelCredentials | None = None
    ) -> None:
        self._channel = _open_channel(grpc.aio, address, credentials)
        self._stub, self._metadata = InferenceStub(self._channel), _metadata(api_key)

    async def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncIterator[GenerateResponse]:
        call = self._stub.Generate(_request(prompt, options), **_call_options(options, self._metadata))
        try:
            async for response in call:
                yield response
        finally:
            call.cancel()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> list[GenerateResponse]:
        return _merge_by_choice([response async for response in self.stream(prompt, **options)])

    async def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        return list(
            (await self._stub.Tokenize(_request(prompt, options), **_call_options(options, self._metadata))).token_ids
        )

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return (await self._stub.Detokenize(api.Tokens(token_ids=token_ids), metadata=self._metadata)).text

    async def model(self) -> Model:
        return await self._stub.GetModel(api.GetModelRequest(), metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _open_channel(grpc_module: Any, address: str, credentials: grpc.ChannelCredentials | None) -> Any:
    if credentials:
        return grpc_module.secure_channel(address, credentials, _CHANNEL_OPTIONS)
    return grpc_module.insecure_channel(address, _CHANNEL_OPTIONS)


def _metadata(api_key: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {api_key}")] if api_key else []


def _call_options(options: Options, metadata: list[tuple[str, str]]) -> dict[str, Any]:
    request_id = [("x-request-id", options["request_id"])] if options.get("request_id") else []
    return {"timeout": options.get("deadline_seconds"), "metadata": [*metadata, *request_id]}


def _request(prompt: Prompt, options: Options) -> api.GenerateRequest:
    fields: dict[str, Any] = _dump_json_field(_dump_json_field(options, "chat_template_kwargs"), "mm_processor_kwargs")
    fields.pop("deadline_seconds", None)
    fields.pop("request_id", None)
    fields["tools"] = [_dump_json_field(tool, "parameters") for tool in fields.get("tools") or ()]
    fields["structured_outputs"] = _dump_json_field(fields.get("structured_outputs"), "json")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    is_chat = len(prompt) > 0 and isinstance(prompt[0], Message | Mapping)
    fields["prompt" if isinstance(prompt, str) else "messages" if is_chat else "prompt_token_ids"] = prompt
    sampling = {name: fields.pop(name) for name in fields.keys() & api.SamplingParams.DESCRIPTOR.fields_by_name.keys()}
    return api.GenerateRequest(sampling=sampling, **fields)


def _dump_json_field(fields: Any, name: str) -> Any:
    """Serialise the field `name`, as the protos carry JSON as text."""
    if not isinstance(fields, Mapping):
        return fields
    return {
        key: json.dumps(value) if key == name and isinstance(value, Mapping) else value for key, value in fields.items()
    }


def _merge_by_choice(responses: Iterable[GenerateResponse]) -> list[GenerateResponse]:
    choices: dict[int, GenerateResponse] = {}
    for response in responses:
        whole = choices.setdefault(response.index, GenerateResponse())
        text, reasoning = whole.text + response.text, whole.reasoning + response.reasoning
        whole.MergeFrom(response)
        whole.text, whole.reasoning = text, reasoning
        whole.ClearField("tool_call_deltas")
    for whole in choices.values():  # The last response has what is true of the whole call.
        whole.MergeFrom(GenerateResponse(usage=response.usage, system_fingerprint=response.system_fingerprint))
    return [choices[index] for index in sorted(choices)]
