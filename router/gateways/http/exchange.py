"""One POST, from its body to the end of its reply. It stops as soon as the client hangs up."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import cast

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ekiden.core.errors import EkidenError
from ekiden.router.gateways import limits
from ekiden.router.gateways.http.body import GenerationBody
from ekiden.router.gateways.http.errors import describe_error, error_response
from ekiden.router.gateways.http.json_pieces import json_pieces
from ekiden.router.gateways.http.reply import Json, Pieces, Reply
from ekiden.router.gateways.http.server import Writes
from ekiden.router.inputs.body_limits import TooLargeError
from ekiden.router.outputs.generation import Generation
from ekiden.router.record import RequestRecord
from ekiden.router.router import Router
from ekiden.router.throttle import in_slices

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_LINES_HEADERS = [(b"content-type", b"application/x-ndjson"), (b"cache-control", b"no-cache")]
_JSON_TYPE = b"content-type", b"application/json"


class Exchange(Response):
    """Runs `handle` as it is being sent. That returns a body, or None if it has streamed the answer."""

    record: RequestRecord
    tenant: str

    def __init__(self, router: Router, handle: Callable[["Exchange"], Awaitable[Json | None]]) -> None:
        super().__init__()
        self._router, self._handle = router, handle
        self._has_body = asyncio.Event()
        self._has_status = False
        self._stream: Reply | None = None  # What formats the events, once a stream has its status.
        self._writing, self._last_write = asyncio.Lock(), time.monotonic()
        self._unsent: Iterator[bytes] = iter(())  # So that an error event never cuts into another event.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        answering, hanging_up = asyncio.create_task(self._answer()), asyncio.create_task(self._await_hang_up())
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            hanging_up.cancel()
        with suppress(asyncio.CancelledError):
            await answering

    async def receive_body(self, add_bytes: Callable[[int], None]) -> bytes:
        limit, body, loop = self._router.max_body_bytes, bytearray(), asyncio.get_running_loop()
        if int(Headers(scope=self._scope).get("content-length", 0)) > limit:
            raise TooLargeError(limit)
        try:
            async with asyncio.timeout_at(due := loop.time() + limits.BODY_SECONDS) as timeout:
                while not self._has_body.is_set():
                    if (message := await self._receive())["type"] == "http.disconnect":
                        raise asyncio.CancelledError
                    if len(body) + len(chunk := message.get("body", b"")) > limit:
                        raise TooLargeError(limit)
                    add_bytes(len(chunk))
                    body += chunk
                    due = min(due + len(chunk) / limits.BODY_BYTES_PER_SECOND, loop.time() + limits.BODY_SECONDS)
                    if not message.get("more_body"):
                        self._has_body.set()
                    elif not timeout.expired():
                        timeout.reschedule(due)
        except TimeoutError:
            raise limits.late_body() from None
        finally:
            if not self._has_body.is_set():
                body.clear()  # Or the error's traceback would keep it, uncounted, until a collection.
        return cast(bytes, body)  # A copy would hold up the streams.

    async def generate(self, body_type: type[GenerationBody], reply_type: type[Reply]) -> Json | None:
        prepared, options = await self._router.prepare(body_type.read, self.receive_body, self.record)
        reply = reply_type(self._router, options)
        generating = self._router.generate(prepared, self.record, self.tenant)
        if not options.stream:
            async with generating as generation:
                return reply.whole(await generation.whole(), generation.usage)
        self._last_write, keeping_alive = time.monotonic(), asyncio.create_task(self._keep_alive(reply))
        try:
            async with generating as generation:
                await self._send_events(generation, reply)
        finally:
            keeping_alive.cancel()
        return None

    async def stream_lines(self, work: Awaitable[None]) -> None:
        """Reply with the lines that `work` sends, and with empty ones while it is silent."""

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(limits.KEEP_ALIVE_SECONDS)
                async with self._writing:
                    await self._write((b"\n",))

        self._has_status, keeping_alive = True, asyncio.create_task(keep_alive())
        try:
            await self._send({"type": "http.response.start", "status": 200, "headers": _LINES_HEADERS})
            await work
        finally:
            keeping_alive.cancel()

    async def send_line(self, line: Json) -> None:
        async with self._writing:
            await self._write((orjson.dumps(line) + b"\n",))

    async def _await_hang_up(self) -> None:
        await self._has_body.wait()
        await self._receive()  # The only message left is the disconnection.

    async def _answer(self) -> None:
        path, headers = self._scope["path"], Headers(scope=self._scope)
        writes = self._scope.get("writes") or Writes()
        try:
            with self._router.track(path, self._scope["trace"]) as self.record:
                self.tenant = self._router.api_keys.authenticate(headers)
                try:
                    if (body := await self._handle(self)) is not None:
                        await self._send_json(body)
                finally:
                    self.record.seconds["write"] = writes.blocked_seconds()
                    if writes.has_stalled:
                        raise limits.unread_answer() from None
        except EkidenError as error:
            if writes.has_stalled:
                return
            if not self._has_status:
                await error_response(path, error)(self._scope, self._receive, self._send)
                return
            if not self._stream:  # Half of a body has no room for it, and the drain is about to drop the connection.
                await asyncio.Event().wait()
                return
            await self._write(chain(self._unsent, self._stream.error_event(describe_error(path, error)[1])))
        await self._send({"type": "http.response.body"})

    async def _send_json(self, body: Json) -> None:
        slices = in_slices(json_pieces(body))
        first, second = next(slices), next(slices, b"")
        self._has_status = True
        length = [] if second else [(b"content-length", b"%d" % len(first))]
        await self._send({"type": "http.response.start", "status": 200, "headers": [_JSON_TYPE, *length]})
        await self._write(chain([first, second], slices))

    async def _send_events(self, generation: Generation, reply: Reply) -> None:
        deltas = await generation.next()  # Until a token or a keep-alive, an error can still have its own status.
        async with self._writing:
            await self._open_stream(reply)
            await self._write(reply.begin(generation.usage))
        while True:
            async with self._writing:
                chunks = chain.from_iterable(map(reply.chunk, deltas)) if deltas[1:] else reply.chunk(deltas[0])
                await self._write(chunks)
                if generation.finished:
                    return await self._write(reply.end(generation.usage))
            deltas = await generation.next()

    async def _keep_alive(self, reply: Reply) -> None:
        while True:
            await asyncio.sleep(self._last_write + limits.KEEP_ALIVE_SECONDS - time.monotonic())
            async with self._writing:
                if time.monotonic() - self._last_write >= limits.KEEP_ALIVE_SECONDS:
                    await self._open_stream(reply)
                    await self._write(reply.keep_alive())

    async def _open_stream(self, reply: Reply) -> None:
        if not self._has_status:
            self._has_status, self._stream = True, reply
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def _write(self, pieces: Pieces) -> None:
        """Send the pieces, as fast as the client reads them."""
        slices = iter(pieces) if isinstance(pieces, tuple) else in_slices(pieces)
        for index, data in enumerate(slices):
            self._unsent = chain([data], slices)
            if index:
                await self._router.throttle.turn()
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._unsent, self._last_write = slices, time.monotonic() if data else self._last_write
