"""The replies of Anthropic's Messages API."""

from base64 import b64encode
from itertools import chain

import orjson
from pydantic_core import from_json, to_json

from ekiden.core.errors import ContextLengthError
from ekiden.router.chat.draft import CallPiece
from ekiden.router.gateways.http.reply import Json, Pieces, Reply, ReplyOptions, named_events, new_id
from ekiden.router.outputs.generation import Delta, Usage
from ekiden.router.router import Router

_ERRORS = {
    401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error",
    403: "permission_error", 503: "overloaded_error", 504: "timeout_error", 500: "api_error",
}  # fmt: skip
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Reasoning that is not displayed travels in its block's signature, so that it still reaches the next prompt.
SIGNATURE_PREFIX = "ekiden:"


class MessagesReply(Reply):
    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._so_far, self._blocks, self._open = Delta(0), 0, ""
        self._hides_reasoning = options.hides_reasoning

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        (delta,) = deltas
        content = [_thinking(delta.reasoning, self._hides_reasoning)] if delta.reasoning else []
        content += [_text(delta.text)] if delta.text else []
        content += [_tool_use(call, _as_input(call)) for call in delta.calls]
        content += [_text(delta.epilogue)] if delta.epilogue else []
        return self._message(usage) | {"content": content} | self._ending(delta)

    def begin(self, usage: Usage) -> Pieces:
        return named_events([{"type": "message_start", "message": self._message(usage._replace(completion_tokens=0))}])

    def keep_alive(self) -> Pieces:
        return chain(super().keep_alive(), named_events([{"type": "ping"}]))

    def chunk(self, delta: Delta) -> Pieces:
        self._so_far.extend(delta)
        events = []
        if delta.reasoning:
            shown = "" if self._hides_reasoning else delta.reasoning
            events += self._add(_thinking(""), {"type": "thinking_delta", "thinking": shown})
        if delta.text:
            events += self._add(_text(""), {"type": "text_delta", "text": delta.text})
        for piece in delta.call_pieces:
            events += self._close() if piece.is_first else []
            events += self._add(_tool_use(piece, {}), {"type": "input_json_delta", "partial_json": piece.arguments})
        if delta.epilogue:
            events += self._add(_text(""), {"type": "text_delta", "text": delta.epilogue})
        return named_events(events)

    def end(self, usage: Usage) -> Pieces:
        ending = {"type": "message_delta", "delta": self._ending(self._so_far), "usage": _usage(usage)}
        return named_events([*self._close(), ending, {"type": "message_stop"}])

    def error_event(self, error: Json) -> Pieces:
        return named_events([error])

    @staticmethod
    def error(status: int, message: str, cause: Exception) -> Json:
        if isinstance(cause, ContextLengthError):
            message = _describe_overflow(cause)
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
            "stop_reason": None, "stop_sequence": None, "usage": _usage(usage), **self._options.repeated,
        }  # fmt: skip

    def _ending(self, delta: Delta) -> Json:
        stop = delta.stop_reason if delta.finish_reason == "stop" and isinstance(delta.stop_reason, str) else ""
        reason = "stop_sequence" if stop else _STOP_REASONS[str(delta.finish_reason)]
        return {"stop_reason": reason, "stop_sequence": stop or None, **self._token_ids(delta)}


def _describe_overflow(error: ContextLengthError) -> str:
    """Word it as Anthropic does. Claude Code retries with less on the first, and compacts on the second."""
    prompt, context = error.prompt_tokens, error.context
    if error.max_tokens:
        return (
            f"input length and `max_tokens` exceed context limit: {prompt} + {error.max_tokens} > {context}, "
            "decrease input length or `max_tokens` and try again"
        )
    return f"prompt is too long: {prompt} tokens > {context - 1} maximum"


def _thinking(text: str, hidden: bool = False) -> Json:
    return {"type": "thinking", "thinking": "" if hidden else text, "signature": _signature(text) if hidden else ""}


def _signature(reasoning: str) -> str:
    return SIGNATURE_PREFIX + b64encode(reasoning.encode()).decode()


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(call: CallPiece, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _as_input(call: CallPiece) -> object:
    """An incomplete call has the values that are whole, as Anthropic's clients find them in a stream."""
    if call.status == "completed":
        return orjson.Fragment(call.arguments)
    return orjson.Fragment(to_json(from_json(call.arguments or "{}", allow_partial=True), inf_nan_mode="null"))


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
