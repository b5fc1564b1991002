"""The HTTP server, and its limits on connections: how many, how long idle, and how long unread."""

import asyncio
import logging
import socket
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ekiden.core.access import Identity
from ekiden.core.errors import OverloadedError
from ekiden.router.gateways import limits
from ekiden.router.gateways.http.errors import error_response
from ekiden.router.metrics import Metrics

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 2**16
MAX_PIPELINED = 64
_BUFFER_BYTES = 2**16
_FRESH_SECONDS = 1  # A connection that has been idle for less may be about to send.
_WARNING_SECONDS = 10
# The kernel would take megabytes, and report progress only once a third of them had been read.
_UNSENT_BYTES = 2**17
_TCP_NOTSENT_LOWAT = 25  # Some builds of Python lack the name.


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, metrics: Metrics, max_connections: int, tls: Identity | None = None) -> None:
        protocol: Any = partial(_Connection, _Census(max_connections, metrics))
        config = uvicorn.Config(
            app, http=protocol, ws="none", log_config=None, access_log=False, lifespan="off", backlog=4096,
            proxy_headers=False, timeout_keep_alive=2 * int(limits.IDLE_SECONDS + 1),
            ssl_certfile=tls.certificate if tls else None, ssl_keyfile=tls.key if tls else None,
        )  # fmt: skip
        super().__init__(config)

    async def serve_on(self, listening: socket.socket) -> None:
        listening.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        await self.serve([listening])

    async def drop_connections(self) -> None:
        """Cut off whoever is left, and wait for their requests to notice."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_FRESH_SECONDS)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn's own handling would end the process before the gRPC server has stopped.


@dataclass
class Writes:
    """How one reply's client has kept up. It is in the request's scope."""

    has_stalled: bool = False
    blocked_since: float | None = None
    blocked_before: float = 0.0

    def blocked_seconds(self) -> float:
        return self.blocked_before + (time.monotonic() - self.blocked_since if self.blocked_since else 0.0)


class _Census:
    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.served: set[_Connection] = set()
        self.idle_since: dict[_Connection, float] = {}  # The oldest first.
        self._limit, self._metrics, self._warned = limit, metrics, -float(_WARNING_SECONDS)

    def admit(self, connection: "_Connection") -> bool:
        """At the limit, make room by closing the connection that has been idle longest."""
        if len(self.served) >= self._limit:
            if (now := time.monotonic()) > self._warned + _WARNING_SECONDS:
                self._warned = now
                log.warning("at its limit of %d HTTP connections, it closes idle ones or refuses new ones", self._limit)
            oldest, since = next(iter(self.idle_since.items()), (None, now))
            if not oldest or now - since < _FRESH_SECONDS:
                return False
            oldest.drop()
        self.served.add(connection)
        return True

    async def refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._metrics.count_error(error := OverloadedError(f"this router has its limit of {self._limit} connections"))
        (response := error_response(scope["path"], error)).headers["connection"] = "close"
        await response(scope, receive, send)


class _Connection(HttpToolsProtocol):
    """It is idle whenever no request is under way, also while the head of one trickles in."""

    def __init__(self, census: _Census, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._census, self._writes = census, Writes()
        self._head_bytes = 0  # Since the last head or piece of a body, so trailers count too.
        self._unanswered = deque[Any]()  # uvicorn's cycles. It tells only the newest of a disconnection.
        self._asks_to_upgrade = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(_BUFFER_BYTES)  # With TLS it would be far more.
        if not self._census.admit(self):
            self.app = self._census.refuse
        self._begin_idling()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response(f"This is not HTTP/1, or has over {MAX_PIPELINED} requests in a pipeline.")
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers must be at most {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._asks_to_upgrade = 0, self.parser.should_upgrade()
        if self._asks_to_upgrade:
            return
        if len(self._unanswered) >= MAX_PIPELINED:
            raise httptools.HttpParserError
        self._end_idling()
        self.scope["writes"] = Writes()  # type: ignore[typeddict-unknown-key]
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._writes = self._unanswered[0].scope["writes"]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._asks_to_upgrade:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if self._unanswered and not self.transport.is_closing():
            self._writes = self._unanswered[0].scope["writes"]
        else:
            self._begin_idling()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writes.blocked_since = time.monotonic()
        self._write_timer = self.loop.call_later(limits.WRITE_SECONDS, self._give_up_writing)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._writes.blocked_before, self._writes.blocked_since = self._writes.blocked_seconds(), None
        if self._write_timer:
            self._write_timer.cancel()

    def drop(self) -> None:
        self._forget()
        # To close would wait until the client had read the rest.
        self.transport.abort() if self.transport.get_write_buffer_size() else self.transport.close()

    def _parse(self, data: bytes) -> bytes:
        """Parse the data, and return what has to be parsed again.

        The parser skips the body of a request with `Upgrade`, which Java's client sends. So it gets one without.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if (method := self.parser.get_method()) == b"CONNECT":
                raise httptools.HttpParserError from None
            self.parser = httptools.HttpRequestParser(self)
            lines = (b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            return b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self.url, b"".join(lines), data[upgrade.args[0] :])
        return b""

    def _give_up_writing(self) -> None:
        self._writes.has_stalled = True
        self.transport.abort()

    def _begin_idling(self) -> None:
        self._end_idling()
        if self in self._census.served:
            self._census.idle_since[self] = time.monotonic()
        seconds = limits.IDLE_SECONDS if self in self._census.served else _FRESH_SECONDS
        self._idle_timer, self._head_bytes = self.loop.call_later(seconds, self.drop), 0

    def _end_idling(self) -> None:
        self._census.idle_since.pop(self, None)
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _forget(self) -> None:
        self._end_idling()
        self._census.served.discard(self)
        if self._write_timer:
            self._write_timer.cancel()
