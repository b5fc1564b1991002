"""The base class of each API's reply, and server-sent events."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import orjson

from ekiden.core.errors import InvalidRequestError
from ekiden.router.gateways.http.body import GenerationBody
from ekiden.router.outputs.generation import Delta, Usage
from ekiden.router.router import Router, UnknownModelError

Json = dict[str, Any]
_Body = TypeVar("_Body", bound=GenerationBody)
_OPENAI_ERRORS = {401: "authentication_error", 429: "rate_limit_error", 504: "timeout_error"}


class Reply(ABC, Generic[_Body]):
    """Formats a generation for one API: by `whole`, or as server-sent events by `begin`, `chunk` and `end`."""

    def __init__(self, router: Router, body: _Body) -> None:
        self._router, self._body = router, body

    @abstractmethod
    def whole(self, deltas: list[Delta], usage: Usage) -> Json: ...

    def begin(self, usage: Usage) -> bytes:
        return b""

    @abstractmethod
    def chunk(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def end(self, usage: Usage) -> bytes: ...

    def error_event(self, error: Json) -> bytes:
        """Return what ends a failed stream, in place of `end`."""
        return event(error)

    @staticmethod
    def error(status: int, message: str, cause: Exception) -> Json:
        """Return an error's body, as OpenAI has it."""
        kind = _OPENAI_ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        field = printable(cause.field) if isinstance(cause, InvalidRequestError) else None
        code = "model_not_found" if isinstance(cause, UnknownModelError) else None
        return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


def named_event(body: Json) -> bytes:
    return b"event: %b\n%b" % (body["type"].encode(), event(body))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_text(value: Json) -> str:
    return orjson.dumps(value).decode()


def printable(text: str) -> str:
    """Replace lone surrogates, which an error may quote from the request."""
    return text.encode(errors="replace").decode()
