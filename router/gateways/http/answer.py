"""Sends a generation, whole or as a stream."""

import asyncio
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ekiden.core.errors import (
    DeadlineError,
    EkidenError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from ekiden.router.gateways.auth import UnauthorizedError
from ekiden.router.gateways.http.reply import Json, Reply, printable
from ekiden.router.outputs.generation import Delta, Generation
from ekiden.router.request import Request
from ekiden.router.router import Router, UnknownModelError

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
STATUS = {
    UnknownModelError: 404,
    InvalidRequestError: 400,
    UnauthorizedError: 401,
    OverloadedError: 429,
    InternalError: 500,
    UnavailableError: 503,
    DeadlineError: 504,
}


class Answer(Response):
    """A response that generates while it is being sent, and stops as soon as the client hangs up."""

    def __init__(self, router: Router, request: Request, reply: Reply[Any], stream: bool, tenant: str) -> None:
        super().__init__()
        self._router, self._request, self._reply, self._is_stream = router, request, reply, stream
        self._tenant = tenant
        self._has_ended = False  # With an error event.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the disconnection.
        answering, hanging_up = (
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done() and not (isinstance(answering.exception(), EkidenError) and self._has_ended):
                answering.result()
        finally:
            answering.cancel()
            hanging_up.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._router.generate(self._request, scope["trace"], self._tenant) as generation:
            if self._is_stream:
                await self._stream(generation, send)
                return
            deltas = await generation.whole()
        # With logprobs a whole answer can take seconds to build, and other streams must go on meanwhile.
        await json_response(await asyncio.to_thread(self._reply.whole, deltas, generation.usage))(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        reply, echoes = self._reply, self._request.prompt_logprobs is not None
        deltas = await generation.next()  # Until there is a token, an error can still have its own status.
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = reply.begin(generation.usage)
        try:
            while True:
                events += await asyncio.to_thread(self._chunks, deltas) if echoes else self._chunks(deltas)
                if generation.finished:
                    break
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                events, deltas = b"", await generation.next()
            events += reply.end(generation.usage)
        except EkidenError as error:
            await send({"type": "http.response.body", "body": reply.error_event(describe_error(error, type(reply))[1])})
            self._has_ended = True
            raise
        await send({"type": "http.response.body", "body": events})

    def _chunks(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self._reply.chunk, deltas))


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def describe_error(error: EkidenError | HTTPException, reply_type: type[Reply[Any]]) -> tuple[int, Json]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = next(code for kind, code in STATUS.items() if isinstance(error, kind)), str(error)
    return status, reply_type.error(status, printable(message), error)
