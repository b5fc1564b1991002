"""Converts the public protos to the router's requests, and its deltas to protos."""

from collections.abc import Iterable
from typing import Any, TypeVar

import orjson
from google.protobuf.message import Message
from pydantic import Json, TypeAdapter, ValidationError

from ekiden.core.constraints import JsonArguments
from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import first_problem
from ekiden.core.sampling import TokenLogprobs
from ekiden.protos import inference_pb2 as api
from ekiden.router.chat.conversation import (
    Conversation,
    TemplateVariables,
    Tool,
    ToolCall,
    ToolChoice,
    Turn,
    check_counts,
)
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.processor import Prompt
from ekiden.router.outputs.generation import Delta
from ekiden.router.request import Request

_Value = TypeVar("_Value")
_TOOLS, _ARGUMENTS = TypeAdapter(list[Tool]), TypeAdapter[dict[str, Any]](JsonArguments)
_VARIABLES = TypeAdapter[TemplateVariables](Json[TemplateVariables])
_MODES: dict[int, Any] = {
    api.ToolChoice.MODE_AUTO: "auto", api.ToolChoice.MODE_NONE: "none", api.ToolChoice.MODE_REQUIRED: "required"
}  # fmt: skip
_REASONS = {
    None: api.FINISH_REASON_UNSPECIFIED,
    "stop": api.FINISH_REASON_STOP,
    "length": api.FINISH_REASON_LENGTH,
    "tool_calls": api.FINISH_REASON_TOOL_CALLS,
}


def to_request(message: api.GenerateRequest, deadline: float | None) -> Request:
    return Request(
        message.model,
        [to_prompt(message)],
        {"max_tokens": None} | _set_fields(message.sampling),
        message.cache_salt,
        priority=message.priority,
        deadline=deadline,
        prompt_logprobs=message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
    )


def to_prompt(message: api.GenerateRequest) -> Prompt:
    if sum(map(bool, (message.prompt, message.prompt_token_ids, message.messages))) != 1:
        raise InvalidRequestError("prompt", "give exactly one of prompt, prompt_token_ids and messages")
    if not message.messages:
        asks_for_call = message.tool_choice.name or message.tool_choice.mode == api.ToolChoice.MODE_REQUIRED
        chat_fields = {
            "tools": message.tools,
            "tool_choice": asks_for_call,
            "continue_final_message": message.continue_final_message,
        }
        for name, value in chat_fields.items():
            if value:
                raise InvalidRequestError(name, "can go only with messages")
        return message.prompt or list(message.prompt_token_ids)
    parts = (len(turn.parts) + len(turn.tool_calls) for turn in message.messages)
    check_counts(len(message.messages), parts, len(message.tools))
    if (choice := message.tool_choice).mode not in _MODES:
        raise InvalidRequestError("tool_choice.mode", "is not known")
    return Conversation(
        [_to_turn(turn, f"messages.{index}") for index, turn in enumerate(message.messages)],
        _validate(_VARIABLES, message.chat_template_kwargs or "{}", "chat_template_kwargs"),
        _validate(_TOOLS, list(map(_set_fields, message.tools)), "tools"),
        ToolChoice("required", choice.name, False)
        if choice.name
        else ToolChoice(_MODES[choice.mode], "", not choice.at_most_one),
        "last turn" if message.continue_final_message else "new turn",
    )


def to_response(delta: Delta) -> api.GenerateResponse:
    calls = (
        api.ToolCall(id=id_, name=name, arguments=orjson.dumps(arguments).decode())
        for id_, name, arguments in delta.calls
    )
    return api.GenerateResponse(
        index=delta.index,
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=_to_logprobs(delta.logprobs),
        finish_reason=_REASONS[delta.finish_reason],
        reasoning=delta.reasoning,
        tool_calls=calls,
        prompt_token_ids=delta.echo.token_ids if delta.echo else None,
        prompt_logprobs=_to_logprobs(delta.echo.logprobs) if delta.echo else None,
    )


def _to_turn(message: api.Message, place: str) -> Turn:
    parts: list[str | ImageSource] = [message.content] if message.content else []
    for index, part in enumerate(message.parts):
        if not (kind := part.WhichOneof("kind")):
            raise InvalidRequestError(f"{place}.parts.{index}", "must have text, an image or an image_url")
        parts.append(part.text if kind == "text" else ImageSource(f"{place}.parts.{index}.{kind}", getattr(part, kind)))
    calls = [
        ToolCall(
            call.id, call.name, _validate(_ARGUMENTS, call.arguments or {}, f"{place}.tool_calls.{index}.arguments")
        )
        for index, call in enumerate(message.tool_calls)
    ]
    return Turn(message.role, parts, message.reasoning, calls, message.tool_call_id, message.name, message.is_error)


def _to_logprobs(entries: Iterable[TokenLogprobs]) -> list[api.TokenLogprobs]:
    return [
        api.TokenLogprobs(logprob=logprob, top_token_ids=top.keys(), top_logprobs=top.values())
        for logprob, top in entries
    ]


def _set_fields(message: Message) -> dict[str, Any]:
    def plain(field: Any, value: Any) -> Any:
        if field.is_repeated:
            return dict(value) if field.message_type else list(value)
        return _set_fields(value) if field.message_type else value

    return {field.name: plain(field, value) for field, value in message.ListFields()}


def _validate(kind: TypeAdapter[_Value], value: object, place: str) -> _Value:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        raise first_problem(error, place) from None
