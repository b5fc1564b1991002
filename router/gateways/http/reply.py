"""What each API's reply must do."""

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
    """Either `whole` is called, or the others in turn, which give server-sent events."""

    def __init__(self, router: Router, body: _Body) -> None:
        self._router, self._body = router, body

    @abstractmethod
    def whole(self, deltas: list[Delta], usage: Usage) -> Json: ...

    def begin(self, usage: Usage) -> bytes:
        return b""

    @abstractmethod
    def piece(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def end(self, usage: Usage) -> bytes: ...

    def broken(self, error: Json) -> bytes:
        """In place of the end."""
        return event(error)

    @staticmethod
    def error(status: int, message: str, cause: Exception) -> Json:
        """As OpenAI has it."""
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
    """An error may quote the request, lone surrogates and all."""
    return text.encode(errors="replace").decode()
