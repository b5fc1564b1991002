"""The base class of each API's reply, and server-sent events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import orjson

from ekiden.core.errors import ContextLengthError, InvalidRequestError, UnknownModelError
from ekiden.router.gateways.http.json_pieces import Lazy, json_pieces
from ekiden.router.outputs.generation import Delta, Usage
from ekiden.router.router import Router

Json = dict[str, Any]
Pieces = Iterable[bytes]
CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.
_OPENAI_CODES: dict[type, str] = {UnknownModelError: "model_not_found", ContextLengthError: "context_length_exceeded"}
_OPENAI_ERRORS = {401: "authentication_error", 429: "rate_limit_error", 504: "timeout_error"}


class ClientTool(NamedTuple):
    """A tool as a client of the Responses API knows it."""

    name: str
    namespace: str
    is_custom: bool


@dataclass(frozen=True)
class ReplyOptions:
    """All that a reply needs of its request's body."""

    stream: bool
    token_ids: bool
    include_usage: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    tokens_as_ids: bool = False
    hides_reasoning: bool = False
    repeated: Mapping[str, bytes] = field(default_factory=dict)  # Fields that the reply gives back, as JSON.
    client_tools: Mapping[str, ClientTool] = field(default_factory=dict)  # By their names in the prompt.


class Reply(ABC):
    """Formats a generation for one API: by `whole`, or as server-sent events by `begin`, `chunk` and `end`."""

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        self._router, self._options = router, options

    @abstractmethod
    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        """Return the body, for `json_pieces`."""

    def begin(self, usage: Usage) -> Pieces:
        return ()

    def keep_alive(self) -> Pieces:
        """Return what an idle stream sends, also before `begin`."""
        return (b": keep-alive\n\n",)

    @abstractmethod
    def chunk(self, delta: Delta) -> Pieces: ...

    @abstractmethod
    def end(self, usage: Usage) -> Pieces: ...

    def error_event(self, error: Json) -> Pieces:
        """Return what ends a failed stream, in place of `end`."""
        return event(error)

    @staticmethod
    def error(status: int, message: str, cause: Exception) -> Json:
        """Return an error's body, as OpenAI has it."""
        kind = _OPENAI_ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        field = printable(cause.field) if isinstance(cause, InvalidRequestError) else None
        return {"error": {"message": message, "type": kind, "param": field, "code": _OPENAI_CODES.get(type(cause))}}

    def _token_ids(self, delta: Delta) -> Json:
        """Return the fields of `return_token_ids`."""
        if not self._options.token_ids:
            return {}
        prompt = {"prompt_token_ids": Lazy(delta.prompt_ids, 4096)} if delta.prompt_ids else {}
        return prompt | {"token_ids": delta.token_ids}


def event(body: Json) -> Pieces:
    try:
        return (b"data: %b\n\n" % orjson.dumps(body),)
    except TypeError:  # It has lazy parts, as few events do.
        return chain([b"data: "], json_pieces(body), [b"\n\n"])


def named_events(bodies: Iterable[Json]) -> Iterator[bytes]:
    for body in bodies:
        yield b"event: %b\n" % body["type"].encode()
        yield from event(body)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_text(value: Json) -> str:
    return orjson.dumps(value).decode()


def printable(text: str) -> str:
    """Replace lone surrogates, which an error may quote from the request."""
    return text.encode(errors="replace").decode()
