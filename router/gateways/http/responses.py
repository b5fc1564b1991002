"""OpenAI's Responses API, without stored state."""

import json
import time
from dataclasses import replace
from itertools import chain, count
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field

from ekiden.core.constraints import JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.core.unsupported import EMPTY, FALSE, NULL, Unsupported
from ekiden.router.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Tool, ToolCall, Turn
from ekiden.router.gateways.http.body import GenerationBody
from ekiden.router.gateways.http.fields import Fields, Many, Text, required, text_as_parts
from ekiden.router.gateways.http.openai_requests import Arguments, ToolOptions
from ekiden.router.gateways.http.output_format import PLAIN_TEXT, OutputFormat
from ekiden.router.gateways.http.reasoning import ReasoningOptions
from ekiden.router.gateways.http.reply import Json, Pieces, Reply, ReplyOptions, as_text, named_events, new_id
from ekiden.router.gateways.http.unsupported_fields import GENERATION_FIELDS
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.outputs.generation import Delta, Usage
from ekiden.router.request import Request
from ekiden.router.router import Router


class Part(Fields):
    unsupported: ClassVar[Unsupported] = {"file_id": EMPTY}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def read(self, place: str) -> str | ImageSource:
        if self.type == "input_image":
            return ImageSource(place := f"{place}.image_url", required(self.image_url, place))
        return required(self.refusal or self.text, f"{place}.text")


Parts = Annotated[Many[Part], text_as_parts("input_text")]


class Item(Fields):
    unsupported: ClassVar[Unsupported] = {"async": FALSE, "images": EMPTY, "namespace": EMPTY, "tool_calls": EMPTY}

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: Text | None = None
    arguments: Arguments = {}
    output: Parts = []
    is_error: bool = False

    def read(self, place: str) -> Turn:
        if self.type == "function_call":
            call = ToolCall(self.call_id, required(self.name, f"{place}.name"), self.arguments)
            return Turn("assistant", [], calls=[call])
        if self.type == "reasoning":
            return Turn("assistant", [], "".join(part.text or "" for part in self.content or self.summary))
        if self.type == "function_call_output":
            parts = [part.read(f"{place}.output.{at}") for at, part in enumerate(self.output)]
            return Turn("tool", parts, answers=self.call_id, name=self.name or "", is_error=self.is_error)
        parts = [part.read(f"{place}.content.{at}") for at, part in enumerate(self.content)]
        return Turn(required(self.role, f"{place}.role"), parts, name=self.name or "")


class FunctionTool(Tool, Fields):
    unsupported: ClassVar[Unsupported] = {"allowed_callers": (["direct"], []), "async": FALSE}

    type: Literal["function"]
    output_schema: JsonObject | None = None

    def read(self) -> Tool:
        """Convert it to a `Tool`. Templates have no place for the output's schema but the description."""
        if not self.output_schema:
            return self
        lines = self.description, f"Output schema: {as_text(self.output_schema)}"
        return self.model_copy(update={"description": "\n".join(filter(None, lines))})


class TextOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",)}

    format: OutputFormat = PLAIN_TEXT


class CacheOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"prewarm": FALSE}


class ImageOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"context_compression": ("auto", "disabled")}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(GenerationBody, ToolOptions, ReasoningOptions):
    unsupported: ClassVar[Unsupported] = GENERATION_FIELDS | {"prompt": NULL, "store": FALSE}

    input: Annotated[Many[Item], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_items)]
    instructions: Text | None = None
    tools: Annotated[Many[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    text: TextOptions = TextOptions()
    prompt_cache_options: CacheOptions = CacheOptions()
    image: ImageOptions = ImageOptions()
    include: Many[str] = []
    metadata: JsonObject = {}

    def request(self) -> Request:
        self._check_one_choice()
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError("include", "logprobs are given only by chat and completions")
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        for index, item in enumerate(self.input):
            turn = item.read(f"input.{index}")
            last = turns[-1] if turns else None
            if last and turn.role == last.role == "assistant" and turn.name in ("", last.name or turn.name):
                turns[-1] = last._replace(  # The items of one answer.
                    parts=[*last.parts, *turn.parts],
                    reasoning=last.reasoning + turn.reasoning,
                    calls=[*last.calls, *turn.calls],
                    name=last.name or turn.name,
                )
            else:
                turns.append(turn)
        tools = [tool.read() for tool in self.tools]
        request = self._request([Conversation(turns, self.template_variables(), tools, self.read_choice())])
        return self.with_budget(replace(request, places={**request.places, "messages": "input"}))

    def _reply_options(self) -> dict[str, Any]:
        choice = self.read_choice()
        repeated = {
            **self.model_dump(include={"instructions", "metadata", "parallel_tool_calls"}),
            "tools": [tool.model_dump(include=set(FunctionTool.model_fields)) for tool in self.tools],
            "tool_choice": {"type": "function", "name": choice.name} if choice.name else choice.mode,
        }
        as_json = {name: orjson.dumps(value) for name, value in repeated.items()}
        return {
            "repeated": as_json | {"max_output_tokens": json.dumps(self.max_output_tokens).encode()}
        }  # Of any size.

    def _output_formats(self) -> dict[str, OutputFormat]:
        return super()._output_formats() | {"text.format": self.text.format}


class ResponsesReply(Reply):
    """Formats a response. A whole reply is what the events of a stream add up to."""

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._id, self._created, self._numbers = new_id("resp_"), int(time.time()), count()
        self._so_far, self._items = Delta(0), list[Json]()
        self._open = ""  # The type of the last item's part, while that may grow.

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        self._events_for(deltas[0])
        return self._response(usage)

    def begin(self, usage: Usage) -> Pieces:
        return self._serialize([{"type": kind, "response": self._response()} for kind in ("created", "in_progress")])

    def chunk(self, delta: Delta) -> Pieces:
        return self._serialize(self._events_for(delta))

    def end(self, usage: Usage) -> Pieces:
        response = self._response(usage)
        return self._serialize([{"type": response["status"], "response": response}])

    def error_event(self, error: Json) -> Pieces:
        """Return the events of a failure. With the key "error", OpenAI's client raises."""
        failure = {"status": "failed", "error": {"code": "server_error", "message": error["error"]["message"]}}
        first = named_events([{**error["error"], **error, "type": "error", "sequence_number": next(self._numbers)}])
        return chain(first, self._serialize([{"type": "failed", "response": self._response() | failure}]))

    def _serialize(self, events: list[Json]) -> Pieces:
        numbered = (
            {**event, "type": f"response.{event['type']}", "sequence_number": next(self._numbers)} for event in events
        )
        return named_events(numbered)

    def _events_for(self, delta: Delta) -> list[Json]:
        self._so_far.extend(delta)
        events = self._add("reasoning_text", delta.reasoning) if delta.reasoning else []
        if delta.text or (delta.finish_reason and not (self._items or delta.calls)):
            events += self._add("output_text", delta.text)
        if delta.finish_reason:
            events += self._close("incomplete" if delta.finish_reason == "length" else "completed")
        for id_, name, arguments in delta.calls:
            text = as_text(arguments)
            events += [
                self._begin_item(
                    {"id": new_id("fc_"), "type": "function_call", "call_id": id_, "name": name, "arguments": ""}
                ),
                self._item_event("function_call_arguments.delta", delta=text),
                self._item_event("function_call_arguments.done", arguments=text, name=name),
                self._end_item(arguments=text, status="completed"),
            ]
        return events

    def _add(self, kind: str, text: str) -> list[Json]:
        events = []
        if self._open != kind:
            item: Json = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
            if kind == "output_text":
                item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
            events = [*self._close("completed"), self._begin_item(item)]
            self._open = kind
            events.append(self._item_event("content_part.added", content_index=0, part=self._part("")))
        return [*events, self._item_event(f"{kind}.delta", content_index=0, delta=text, logprobs=[])]

    def _close(self, status: str) -> list[Json]:
        if not self._open:
            return []
        part = self._part(self._so_far.text if self._open == "output_text" else self._so_far.reasoning)
        kind, self._open = self._open, ""
        return [
            self._item_event(f"{kind}.done", content_index=0, text=part["text"], logprobs=[]),
            self._item_event("content_part.done", content_index=0, part=part),
            self._end_item(content=[part], status=status),
        ]

    def _part(self, text: str) -> Json:
        return {"type": self._open, "text": text} | ({"annotations": []} if self._open == "output_text" else {})

    def _begin_item(self, item: Json) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return {"type": "output_item.added", "output_index": len(self._items) - 1, "item": self._items[-1]}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "output_index": len(self._items) - 1, "item_id": self._items[-1]["id"], **fields}

    def _end_item(self, **fields: Any) -> Json:
        self._items[-1] = self._items[-1] | fields
        return {"type": "output_item.done", "output_index": len(self._items) - 1, "item": self._items[-1]}

    def _response(self, usage: Usage | None = None) -> Json:
        """Return the response object. With `usage` it has ended."""
        response: Json = {
            "id": self._id, "object": "response", "created_at": self._created, "model": self._router.model,
            "status": "in_progress", "output": self._items, "error": None, "incomplete_details": None, "usage": None,
            "store": False, **self._options.repeated,
        }  # fmt: skip
        if usage:
            cut_short = self._so_far.finish_reason == "length"
            response["status"] = "incomplete" if cut_short else "completed"
            response["incomplete_details"] = {"reason": "max_output_tokens"} if cut_short else None
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
            if self._options.token_ids:
                response["token_ids"] = self._so_far.token_ids
        return response
