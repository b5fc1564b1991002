"""Each error's status and body."""

from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ekiden.core.errors import (
    DeadlineError,
    EkidenError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    StalledError,
    UnavailableError,
    UnknownModelError,
)
from ekiden.router.gateways.auth import ForbiddenError, UnauthorizedError
from ekiden.router.gateways.http.anthropic_replies import MessagesReply
from ekiden.router.gateways.http.reply import Json, Reply, printable
from ekiden.router.inputs.body_limits import TooLargeError

STATUS = {
    UnknownModelError: 404,
    TooLargeError: 413,
    InvalidRequestError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    StalledError: 408,
    OverloadedError: 429,
    InternalError: 500,
    UnavailableError: 503,
    DeadlineError: 504,
}
# OpenAI's and Anthropic's clients read the second.
_RETRY, _NO_RETRY = {"retry-after": "1"}, {"x-should-retry": "false"}
_RETRY_HEADERS = {429: _RETRY, 503: _RETRY, 500: _NO_RETRY, 504: _NO_RETRY}


def describe_error(path: str, error: EkidenError | HTTPException) -> tuple[int, Json]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = next(code for kind, code in STATUS.items() if isinstance(error, kind)), str(error)
    reply_type = MessagesReply if path.startswith("/v1/messages") else Reply
    return status, reply_type.error(status, printable(message), error)


def error_response(path: str, error: EkidenError | HTTPException) -> Response:
    status, body = describe_error(path, error)
    return json_response(body, status, _RETRY_HEADERS.get(status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")
