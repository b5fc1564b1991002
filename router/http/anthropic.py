"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ekiden.core.constraints import JsonObject
from ekiden.router.chat.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    TemplateVariables,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
    Turn,
)
from ekiden.router.generation import Delta, Usage
from ekiden.router.http.body import (
    Fields,
    GenerationBody,
    Many,
    Text,
    Unsupported,
    required,
    text_as_parts,
    thinking,
)
from ekiden.router.http.reply import Json, Reply, as_text, named_event, new_id
from ekiden.router.image_files import ImageSource
from ekiden.router.request import Request
from ekiden.router.router import Router

_ERRORS = {
    401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error",
    503: "overloaded_error", 504: "timeout_error", 500: "api_error",
}  # fmt: skip
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Source(Fields):
    type: Literal["base64", "url"]
    data: str | None = None
    url: str | None = None


class Content(Fields):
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
    id: str = ""
    name: Text | None = None
    input: JsonObject = {}
    tool_use_id: str = ""
    content: Contents = []


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], text_as_parts()]

    def read(self, place: str) -> Iterator[Turn]:
        """Each result of a tool is a turn of its own."""
        parts, reasoning, calls, has_results = [], "", [], False
        for index, block in enumerate(self.content):
            own = f"{place}.content.{index}"
            if block.type == "tool_result":
                has_results, result = True, [one.read(f"{own}.content.{at}") for at, one in enumerate(block.content)]
                yield Turn("tool", result, answers=block.tool_use_id)
            elif block.type == "tool_use":
                calls.append(ToolCall(block.id, required(block.name, f"{own}.name"), block.input))
            elif block.type in ("text", "image"):
                parts.append(block.read(own))
            reasoning += block.thinking
        if parts or calls or not has_results:
            yield Turn(self.role, parts, reasoning, calls)


class CustomTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: JsonObject
    strict: bool = False


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", required(self.name, "tool_choice.name"), parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class Format(Fields):
    type: Literal["json_schema"]
    content: Annotated[JsonObject, Field(alias="schema")]


class OutputConfig(Fields):
    format: Format | None = None


class MessagesBody(GenerationBody):
    unsupported: ClassVar[Unsupported] = {"container": (), "mcp_servers": ([],)}

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Contents = []
    stop_sequences: list[Any] | None = None
    tools: Annotated[Many[CustomTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Choice = Choice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    chat_template_kwargs: TemplateVariables = {}

    def conversation(self) -> Conversation:
        system = [part.read(f"system.{index}") for index, part in enumerate(self.system)]
        turns = [Turn("system", system)] if any(system) else []
        turns += [turn for index, message in enumerate(self.messages) for turn in message.read(f"messages.{index}")]
        variables = thinking(self.thinking.type != "disabled") if self.thinking else {}
        tools = [
            Tool(name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict)
            for tool in self.tools
        ]
        begun = turns[-1].role == "assistant"
        return Conversation(
            turns,
            variables | self.chat_template_kwargs,
            tools,
            self.tool_choice.read(),
            "last turn" if begun else "new turn",
        )

    def request(self) -> Request:
        self._check_one_choice()
        form = self.output_config.format or self.output_format
        renamed: dict[str, tuple[str, Any]] = {
            "stop": ("stop_sequences", self.stop_sequences),
            "structured_outputs": ("output_config.format", form and {"json": form.content}),
        }
        return self._request([self.conversation()], renamed)


class MessagesReply(Reply[MessagesBody]):
    def __init__(self, router: Router, body: MessagesBody) -> None:
        super().__init__(router, body)
        self._so_far, self._blocks, self._open = Delta(0), 0, ""

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        (delta,) = deltas
        content = [_thinking(delta.reasoning)] if delta.reasoning else []
        content += [_text(delta.text)] if delta.text else []
        content += [_tool_use(*call) for call in delta.calls]
        return self._message(usage) | {"content": content} | self._ending(delta)

    def begin(self, usage: Usage) -> bytes:
        return named_event({"type": "message_start", "message": self._message(usage._replace(completion_tokens=0))})

    def piece(self, delta: Delta) -> bytes:
        self._so_far.extend(delta)
        events = []
        if delta.reasoning:
            events += self._add(_thinking(""), {"type": "thinking_delta", "thinking": delta.reasoning})
        if delta.text:
            events += self._add(_text(""), {"type": "text_delta", "text": delta.text})
        for id_, name, arguments in delta.calls:
            events += self._close()
            events += self._add(
                _tool_use(id_, name, {}), {"type": "input_json_delta", "partial_json": as_text(arguments)}
            )
        return b"".join(map(named_event, events))

    def end(self, usage: Usage) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(self._so_far), "usage": _usage(usage)}
        return b"".join(map(named_event, [*self._close(), ending, {"type": "message_stop"}]))

    def broken(self, error: Json) -> bytes:
        return named_event(error)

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
        was_open, self._open = self._open, ""
        return [{"type": "content_block_stop", "index": self._blocks - 1}] if was_open else []

    def _message(self, usage: Usage) -> Json:
        return {
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._router.model, "content": [],
            "stop_reason": None, "stop_sequence": None, "usage": _usage(usage),
        }  # fmt: skip

    def _ending(self, delta: Delta) -> Json:
        stop = delta.stop_string if delta.finish_reason == "stop" else ""
        reason = "stop_sequence" if stop else _STOP_REASONS[str(delta.finish_reason)]
        ending: Json = {"stop_reason": reason, "stop_sequence": stop or None}
        return ending | {"token_ids": delta.token_ids} if self._body.return_token_ids else ending


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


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
