"""Anthropic's Messages API."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ekiden.core.constraints import JsonArguments, JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.core.unsupported import EMPTY, NULL, Unsupported
from ekiden.router.chat.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
    Turn,
)
from ekiden.router.gateways.http.body import GenerationBody
from ekiden.router.gateways.http.fields import Fields, Many, Text, required, text_as_parts
from ekiden.router.gateways.http.output_format import PLAIN_TEXT, OutputFormat
from ekiden.router.gateways.http.reasoning import ReasoningOptions
from ekiden.router.gateways.http.reply import Json, Pieces, Reply, ReplyOptions, as_text, named_events, new_id
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.outputs.generation import Delta, Usage
from ekiden.router.request import Request
from ekiden.router.router import Router

_ERRORS = {
    401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error",
    403: "permission_error", 503: "overloaded_error", 504: "timeout_error", 500: "api_error",
}  # fmt: skip
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Reasoning that is not displayed travels in its block's signature, so that it still reaches the next prompt.
_SIGNATURE_PREFIX = "ekiden:"
_MAX_INPUT_EXAMPLES = 64


class Source(Fields):
    type: Literal["base64", "url"]
    data: str | None = None
    url: str | None = None


class Content(Fields):
    unsupported: ClassVar[Unsupported] = {
        "toolset_name": EMPTY,
        "transformations": ({"oversized_image": "downsize"}, {}),
    }

    type: Literal["text", "image"]
    text: str | None = None
    source: Source | None = None

    def read(self, place: str) -> str | ImageSource:
        if self.type == "text":
            return required(self.text, f"{place}.text")
        source = required(self.source, place := f"{place}.source")
        if source.type == "url":
            return ImageSource(place, required(source.url, f"{place}.url"))
        return ImageSource(place, "data:;base64," + required(source.data, f"{place}.data"))


Contents = Annotated[Many[Content], text_as_parts()]


class Block(Content):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]  # type: ignore[assignment]
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: Text | None = None
    input: JsonArguments = {}
    tool_use_id: str = ""
    content: Contents = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def read_result(self, place: str) -> Turn:
        parts = [part.read(f"{place}.content.{at}") for at, part in enumerate(self.content)]
        has_failed = self.is_error or self.status == "failed"
        return Turn("tool", parts, answers=self.tool_use_id or self.id, is_error=has_failed)

    def read_reasoning(self, place: str) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE_PREFIX):
            return self.thinking
        try:
            return b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
        except ValueError:
            raise InvalidRequestError(f"{place}.signature", "is not as this server wrote it") from None


class MessageConfig(Fields):
    effort: Text | None = None


class Message(Fields):
    unsupported: ClassVar[Unsupported] = {"images": EMPTY, "tool_calls": EMPTY}

    role: Literal["user", "assistant", "system"]
    name: Text = ""
    content: Annotated[Many[Block] | None, text_as_parts()] = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: MessageConfig = MessageConfig()

    def read(self, place: str) -> Iterator[Turn]:
        """Yield the message's turns. Each result of a tool is a turn of its own."""
        if self.output_config.effort and not self.content:  # It only changes the effort.
            return
        parts, reasoning, calls, has_results = [], [], [], False
        for index, block in enumerate(required(self.content, f"{place}.content")):
            block_place = f"{place}.content.{index}"
            if block.type == "tool_result":
                has_results = True
                yield block.read_result(block_place)
            elif block.type == "tool_use":
                calls.append(ToolCall(block.id, required(block.name, f"{block_place}.name"), block.input))
            elif block.type == "thinking":
                reasoning.append(block.read_reasoning(block_place))
            elif block.type in ("text", "image"):
                parts.append(block.read(block_place))
        if parts or calls or not has_results:
            yield Turn(self.role, parts, "".join(reasoning), calls, name=self.name)


class CustomTool(Fields):
    unsupported: ClassVar[Unsupported] = {"allowed_callers": (["direct"], [])}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: JsonObject
    input_examples: Annotated[Many[JsonObject], Field(max_length=_MAX_INPUT_EXAMPLES)] = []
    strict: bool = False

    def read(self) -> Tool:
        """Convert it to a `Tool`. Templates have no place for the examples but the description."""
        lines = self.description, *(f"Example input: {as_text(example)}" for example in self.input_examples)
        description = "\n".join(filter(None, lines))
        return Tool(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", required(self.name, "tool_choice.name"), parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class OutputConfig(MessageConfig):
    unsupported: ClassVar[Unsupported] = {"task_budget": NULL}

    format: OutputFormat = PLAIN_TEXT


class MessagesBody(GenerationBody, ReasoningOptions):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Contents = []
    tools: Annotated[Many[CustomTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Choice = Choice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat = PLAIN_TEXT

    def conversation(self) -> Conversation:
        system = [part.read(f"system.{index}") for index, part in enumerate(self.system)]
        turns, effort = [Turn("system", system)] if any(system) else [], self.output_config.effort
        last_user = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            effort = message.output_config.effort or effort
            if message.clear_at == "never" or index >= last_user:
                turns += message.read(f"messages.{index}")
        return Conversation(
            turns,
            self.template_variables(effort),
            [tool.read() for tool in self.tools],
            self.tool_choice.read(),
            "last turn" if turns and turns[-1].role == "assistant" else "new turn",
        )

    def request(self) -> Request:
        self._check_one_choice()
        return self.with_budget(self._request([self.conversation()]))

    @classmethod
    def read_to_count(cls, raw: bytes) -> tuple[Request, None]:
        body = cls.parse(raw)
        return body._request([body.conversation()]), None

    def _reply_options(self) -> dict[str, Any]:
        return {"hides_reasoning": self.thinking.display == "omitted"}

    def _output_formats(self) -> dict[str, OutputFormat]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super()._output_formats() | formats


class MessagesReply(Reply):
    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._so_far, self._blocks, self._open = Delta(0), 0, ""
        self._hides_reasoning = options.hides_reasoning

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        (delta,) = deltas
        content = [_thinking(delta.reasoning, self._hides_reasoning)] if delta.reasoning else []
        content += [_text(delta.text)] if delta.text else []
        content += [_tool_use(*call) for call in delta.calls]
        return self._message(usage) | {"content": content} | self._ending(delta)

    def begin(self, usage: Usage) -> Pieces:
        return named_events([{"type": "message_start", "message": self._message(usage._replace(completion_tokens=0))}])

    def chunk(self, delta: Delta) -> Pieces:
        self._so_far.extend(delta)
        events = []
        if delta.reasoning:
            shown = "" if self._hides_reasoning else delta.reasoning
            events += self._add(_thinking(""), {"type": "thinking_delta", "thinking": shown})
        if delta.text:
            events += self._add(_text(""), {"type": "text_delta", "text": delta.text})
        for id_, name, arguments in delta.calls:
            events += self._close()
            events += self._add(
                _tool_use(id_, name, {}), {"type": "input_json_delta", "partial_json": as_text(arguments)}
            )
        return named_events(events)

    def end(self, usage: Usage) -> Pieces:
        ending = {"type": "message_delta", "delta": self._ending(self._so_far), "usage": _usage(usage)}
        return named_events([*self._close(), ending, {"type": "message_stop"}])

    def error_event(self, error: Json) -> Pieces:
        return named_events([error])

    @staticmethod
    def error(status: int, message: str, cause: Exception) -> Json:
        return {"type": "error", "error": {"type": _ERRORS.get(status, "invalid_request_error"), "message": message}}

    def _add(self, empty: Json, delta: Json) -> list[Json]:
        events = []
        if self._open != empty["type"]:
            events = [*self._close(), {"type": "content_block_start", "index": self._blocks, "content_block": empty}]
            self._open, self._blocks = empty["type"], self._blocks + 1
        return [*events, {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}]

    def _close(self) -> list[Json]:
        was_open, self._open, index = self._open, "", self._blocks - 1
        events: list[Json] = []
        if was_open == "thinking" and self._hides_reasoning:
            signature = {"type": "signature_delta", "signature": _signature(self._so_far.reasoning)}
            events.append({"type": "content_block_delta", "index": index, "delta": signature})
        return [*events, {"type": "content_block_stop", "index": index}] if was_open else []

    def _message(self, usage: Usage) -> Json:
        return {
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._router.model, "content": [],
            "stop_reason": None, "stop_sequence": None, "usage": _usage(usage),
        }  # fmt: skip

    def _ending(self, delta: Delta) -> Json:
        stop = delta.stop_string if delta.finish_reason == "stop" else ""
        reason = "stop_sequence" if stop else _STOP_REASONS[str(delta.finish_reason)]
        ending: Json = {"stop_reason": reason, "stop_sequence": stop or None}
        return ending | {"token_ids": delta.token_ids} if self._options.token_ids else ending


def _thinking(text: str, hidden: bool = False) -> Json:
    return {"type": "thinking", "thinking": "" if hidden else text, "signature": _signature(text) if hidden else ""}


def _signature(reasoning: str) -> str:
    return _SIGNATURE_PREFIX + b64encode(reasoning.encode()).decode()


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(id_: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id_, "name": name, "input": arguments}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
