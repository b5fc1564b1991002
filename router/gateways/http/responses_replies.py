"""The replies of OpenAI's Responses API. A whole reply is what the events of a stream add up to."""

import re
import time
from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import orjson

from ekiden.core.constraints import parse_json
from ekiden.router.chat.draft import CallPiece
from ekiden.router.gateways.http.reply import (
    CUSTOM_INPUT,
    ClientTool,
    Json,
    Pieces,
    Reply,
    ReplyOptions,
    named_events,
    new_id,
)
from ekiden.router.outputs.generation import Delta, Usage
from ekiden.router.router import Router

_INPUT_START = f'{{"{CUSTOM_INPUT}":"'
_WITHIN_QUOTES = re.compile(r'(?:[^"\\]++|\\.)*+')


class _CustomInput:
    """Takes a custom tool's input out of the arguments that the model writes for it."""

    def __init__(self, first: CallPiece) -> None:
        self._is_as_asked = self._is_open = first.arguments.startswith(_INPUT_START)
        self._arguments: list[str] = []

    def add(self, piece: CallPiece) -> str:
        if self._is_open:
            text = piece.arguments.removeprefix(_INPUT_START if piece.is_first else "")
            within = _WITHIN_QUOTES.findall(text)[0]
            self._is_open = within == text
            return orjson.loads(f'"{within}"')
        self._arguments.append(piece.arguments)
        if self._is_as_asked or piece.status == "in_progress":
            return ""
        # The tool gets what the model wrote, and can tell it what was wrong.
        written = "".join(self._arguments)
        given = parse_json(written).get(CUSTOM_INPUT) if piece.status == "completed" else None
        return given if isinstance(given, str) else written


class ResponsesReply(Reply):
    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._id, self._created, self._numbers = new_id("resp_"), int(time.time()), count()
        self._so_far, self._items, self._has_begun = Delta(0), list[Json](), False
        self._open = ""  # The type of the last item's part, while that may grow.
        self._written: list[str] = []  # The last item's text, arguments or input.
        self._custom_input: _CustomInput | None = None

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        self._events_for(deltas[0], deltas[0].calls)
        return self._response(usage)

    def begin(self, usage: Usage) -> Pieces:
        return () if self._has_begun else self._report_progress()

    def keep_alive(self) -> Pieces:
        """Codex times the silence between events, and comments do not count."""
        return chain(super().keep_alive(), self._report_progress())

    def chunk(self, delta: Delta) -> Pieces:
        return self._serialize(self._events_for(delta, delta.call_pieces))

    def end(self, usage: Usage) -> Pieces:
        response = self._response(usage)
        return self._serialize([{"type": response["status"], "response": response}])

    def error_event(self, error: Json) -> Pieces:
        """Return the events of a failure. With the key "error", OpenAI's client raises."""
        cause = {"code": error["error"]["code"] or "server_error", "message": error["error"]["message"]}
        failure = {"status": "failed", "error": cause}
        first = named_events([{**error["error"], **error, "type": "error", "sequence_number": next(self._numbers)}])
        return chain(first, self._serialize([{"type": "failed", "response": self._response() | failure}]))

    def _report_progress(self) -> Pieces:
        kinds, self._has_begun = ["in_progress"] if self._has_begun else ["created", "in_progress"], True
        return self._serialize([{"type": kind, "response": self._response()} for kind in kinds])

    def _serialize(self, events: list[Json]) -> Pieces:
        numbered = (
            {**event, "type": f"response.{event['type']}", "sequence_number": next(self._numbers)} for event in events
        )
        return named_events(numbered)

    def _events_for(self, delta: Delta, calls: Sequence[CallPiece]) -> list[Json]:
        self._so_far.extend(delta)
        events = self._add("reasoning_text", delta.reasoning) if delta.reasoning else []
        if delta.text or (delta.finish_reason and not (self._items or calls)):
            events += self._add("output_text", delta.text)
        for piece in calls:
            events += self._add_to_call(piece)
        if delta.epilogue:
            events += self._add("output_text", delta.epilogue)
        if delta.finish_reason:
            events += self._close("incomplete" if delta.finish_reason == "length" else "completed")
        return events

    def _add(self, kind: str, text: str) -> list[Json]:
        events = []
        if self._open != kind:
            item: Json = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
            if kind == "output_text":
                item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
            events = self._begin_item(item)
            self._open = kind
            events.append(self._item_event("content_part.added", content_index=0, part=self._part("")))
        self._written.append(text)
        return [*events, self._item_event(f"{kind}.delta", content_index=0, delta=text, logprobs=[])]

    def _add_to_call(self, piece: CallPiece) -> list[Json]:
        tool = self._options.client_tools.get(piece.name) or ClientTool(piece.name, "", False)
        kind, key, prefix = (
            ("custom_tool_call", "input", "ctc_") if tool.is_custom else ("function_call", "arguments", "fc_")
        )
        events = []
        if piece.is_first:
            self._custom_input = _CustomInput(piece) if tool.is_custom else None
            item = {"id": new_id(prefix), "type": kind, "call_id": piece.id, "name": tool.name, key: ""}
            events = self._begin_item(item | ({"namespace": tool.namespace} if tool.namespace else {}))
        if text := self._custom_input.add(piece) if self._custom_input else piece.arguments:
            self._written.append(text)
            events.append(self._item_event(f"{kind}_{key}.delta", delta=text))
        if piece.status == "in_progress":
            return events
        whole = {key: "".join(self._written)}
        ending = [self._item_event(f"{kind}_{key}.done", name=tool.name, **whole)]
        ending.append(self._end_item(status=piece.status, **whole))
        # Codex runs every call that is done, and unlike JSON, half of a text does not show that it is half.
        return events if tool.is_custom and piece.status == "incomplete" else events + ending

    def _close(self, status: str) -> list[Json]:
        if not self._open:
            return []
        part = self._part("".join(self._written))
        kind, self._open = self._open, ""
        return [
            self._item_event(f"{kind}.done", content_index=0, text=part["text"], logprobs=[]),
            self._item_event("content_part.done", content_index=0, part=part),
            self._end_item(content=[part], status=status),
        ]

    def _part(self, text: str) -> Json:
        return {"type": self._open, "text": text} | ({"annotations": []} if self._open == "output_text" else {})

    def _begin_item(self, item: Json) -> list[Json]:
        closing, self._written = self._close("completed"), []
        self._items.append(item | {"status": "in_progress"})
        return [*closing, {"type": "output_item.added", "output_index": len(self._items) - 1, "item": self._items[-1]}]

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
            response |= self._token_ids(self._so_far)
        return response
