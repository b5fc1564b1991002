"""Converts the public protos to the router's requests."""

from typing import Any, Literal, TypeVar

from google.protobuf.message import DecodeError, Message
from pydantic import Json, TypeAdapter, ValidationError

from ekiden.core.constraints import JsonArguments
from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import first_problem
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
from ekiden.router.gateways.grpc.wire import count_file_bytes
from ekiden.router.inputs import body_limits
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.processor_options import ProcessorOptions, read_level
from ekiden.router.request import LONGEST_DEADLINE, Prompt, Request

_Value = TypeVar("_Value")
_Message = TypeVar("_Message", bound=Message)
_TOOLS, _ARGUMENTS = TypeAdapter(list[Tool]), TypeAdapter[dict[str, Any]](JsonArguments)
_VARIABLES = TypeAdapter[TemplateVariables](Json[TemplateVariables])
_PROCESSING = TypeAdapter[ProcessorOptions](Json[ProcessorOptions])
_MODES: dict[int, Any] = {
    api.ToolChoice.MODE_AUTO: "auto", api.ToolChoice.MODE_NONE: "none", api.ToolChoice.MODE_REQUIRED: "required"
}  # fmt: skip


def read_generate(deadline: float | None, raw: bytes) -> tuple[Request, None]:
    message = _parse(api.GenerateRequest, raw)
    budget = message.thinking_token_budget if message.HasField("thinking_token_budget") else None
    request = Request(
        message.model,
        [to_prompt(message)],
        {"max_tokens": None} | _set_fields(message.sampling),
        message.cache_salt,
        priority=message.priority,
        deadline=deadline and min(deadline, LONGEST_DEADLINE),
        prompt_logprobs=message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
        add_special_tokens=_unless_false(message, "add_special_tokens"),
        reasoning_budget=budget,
        detail=_validate(_PROCESSING, message.mm_processor_kwargs or "{}", "mm_processor_kwargs").detail,
    )
    return request, None


def read_tokenize(raw: bytes) -> tuple[Request, None]:
    return read_generate(None, raw)


def read_tokens(raw: bytes) -> tuple[Request, None]:
    return Request("", [list(_parse(api.Tokens, raw).token_ids)]), None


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
    if message.add_special_tokens:
        raise InvalidRequestError("add_special_tokens", "goes only with prompt, as a chat template writes its own")
    if message.continue_final_message and message.add_generation_prompt:
        raise InvalidRequestError("add_generation_prompt", "cannot go with continue_final_message")
    asks_for_new_turn = _unless_false(message, "add_generation_prompt")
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
        "last turn" if message.continue_final_message else "new turn" if asks_for_new_turn else "none",
    )


def _parse(kind: type[_Message], raw: bytes) -> _Message:
    try:
        if len(raw) > body_limits.MAX_BYTES_BESIDE_FILES:
            body_limits.check_beside_files(len(raw) - (count_file_bytes(raw) if kind is api.GenerateRequest else 0))
        return kind.FromString(raw)
    except DecodeError:
        raise InvalidRequestError("body", f"is not a {kind.__name__}") from None
    finally:
        body_limits.free(raw)


def _unless_false(message: api.GenerateRequest, name: Literal["add_special_tokens", "add_generation_prompt"]) -> bool:
    return getattr(message, name) or not message.HasField(name)


def _to_turn(message: api.Message, place: str) -> Turn:
    parts: list[str | ImageSource] = [message.content] if message.content else []
    for index, part in enumerate(message.parts):
        if not (kind := part.WhichOneof("kind")):
            raise InvalidRequestError(f"{place}.parts.{index}", "must have text, an image, a video or the URL of one")
        detail = read_level("low" if part.low_detail else "auto")
        source = ImageSource(
            f"{place}.parts.{index}.{kind}", getattr(part, kind), detail, "video" if "video" in kind else "image"
        )
        parts.append(part.text if kind == "text" else source)
    calls = [
        ToolCall(
            call.id, call.name, _validate(_ARGUMENTS, call.arguments or {}, f"{place}.tool_calls.{index}.arguments")
        )
        for index, call in enumerate(message.tool_calls)
    ]
    return Turn(message.role, parts, message.reasoning, calls, message.tool_call_id, message.name, message.is_error)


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
