"""The public gRPC API, with health and reflection."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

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
from ekiden.core.rpc import make_server
from ekiden.core.tracing import read_trace
from ekiden.protos import inference_pb2 as api
from ekiden.router.gateways import limits
from ekiden.router.gateways.auth import UnauthorizedError
from ekiden.router.gateways.grpc.requests import read_generate, read_tokenize, read_tokens
from ekiden.router.gateways.grpc.responses import response_pieces, tokens_pieces
from ekiden.router.inputs.body_limits import TooLargeError
from ekiden.router.record import RequestRecord
from ekiden.router.request import LONGEST_DEADLINE
from ekiden.router.router import Router
from ekiden.router.throttle import CopyPacer, in_slices

_SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_DETAILS_LENGTH = 600  # Escaped, it must fit in the 8 KiB of headers that clients take.
_CODES = {
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    TooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnauthorizedError: grpc.StatusCode.UNAUTHENTICATED,
    StalledError: grpc.StatusCode.ABORTED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    InternalError: grpc.StatusCode.INTERNAL,
}
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class GrpcGateway:
    """Its handlers take each call as a stream of bytes, so gRPC neither waits for a request nor parses one."""

    def __init__(
        self, router: Router, address: str, max_connections: int, credentials: grpc.ServerCredentials | None = None
    ) -> None:
        options = {
            "grpc.max_receive_message_length": router.max_body_bytes,
            "grpc.max_allowed_incoming_connections": max_connections,
            "grpc.server_handshake_timeout_ms": int(limits.IDLE_SECONDS * 1000),
            "grpc.max_connection_idle_ms": int(limits.IDLE_SECONDS * 1000),
            # New calls then go over a new connection, perhaps to a newer router. Those under way finish on the old.
            "grpc.max_connection_age_ms": int(limits.GRPC_CONNECTION_SECONDS * 1000),
            "grpc.max_connection_age_grace_ms": LONGEST_DEADLINE * 1000,
            # After 30 s, gRPC would cancel the calls of a burst that the event loop has yet to take, with no reason.
            "grpc.server_max_unrequested_time_in_server": LONGEST_DEADLINE,
        }
        self.server, self.port = make_server(address, credentials, options=options)
        self._router, self._pacer = router, CopyPacer()
        self._calls, self._idle = 0, asyncio.Event()
        self._idle.set()
        self._health = health.aio.HealthServicer()
        methods = self.Generate, self.Tokenize, self.Detokenize, self.GetModel
        handlers: Any = {method.__name__: grpc.stream_stream_rpc_method_handler(method) for method in methods}
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)

    async def set_health(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in "", _SERVICE:
            await self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    async def wait_until_idle(self) -> None:
        """Wait for the calls of the API. Those that watch the health, or reflect, may stay open for ever."""
        await self._idle.wait()

    async def Generate(self, _: object, context: Context) -> None:
        async with self._guarded("Generate", context) as (record, tenant):
            read = partial(read_generate, context.time_remaining())
            prepared, _ = await self._router.prepare(read, partial(self._receive, context), record)
            # Only now, as clients retry no call that has had its headers.
            await context.send_initial_metadata([("x-request-id", record.span.trace.request_id)])
            async with self._router.generate(prepared, record, tenant) as generation:
                while not generation.finished:
                    deltas = await generation.next()
                    for delta in deltas:
                        usage = generation.usage if generation.finished and delta is deltas[-1] else None
                        await self._write(context, response_pieces(delta, usage), record)

    async def Tokenize(self, _: object, context: Context) -> None:
        async with self._guarded("Tokenize", context) as (record, tenant):
            ids, _ = await self._router.tokenize(read_tokenize, partial(self._receive, context), record, tenant)
            await self._write(context, tokens_pieces(ids), record)

    async def Detokenize(self, _: object, context: Context) -> None:
        async with self._guarded("Detokenize", context) as (record, _):
            text = await self._router.detokenize(read_tokens, partial(self._receive, context), record)
            await self._write(context, [api.Text(text=text).SerializeToString()], record)

    async def GetModel(self, _: object, context: Context) -> None:
        async with self._guarded("GetModel", context) as (record, _):
            model = api.Model(name=self._router.model, **self._router.describe_limits())
            await self._write(context, [model.SerializeToString()], record)

    async def _receive(self, context: Context, add_bytes: Callable[[int], None]) -> bytes:
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                raw = await self._pacer.receive(context.read())
        except TimeoutError:
            raise limits.late_body() from None
        if not isinstance(raw, bytes):
            raise InvalidRequestError("body", "is missing, or larger than this router takes")
        try:
            add_bytes(len(raw))
            return raw
        finally:
            del raw  # Or a refusal's traceback would keep it, uncounted, until a collection.

    async def _write(self, context: Context, pieces: Iterable[bytes], record: RequestRecord) -> None:
        """Send the one message that the pieces add up to."""
        slices: list[bytes] = []
        for data in in_slices(pieces):
            if slices:
                await self._router.throttle.turn()
            slices.append(data)
        try:
            with record.timing("write"):
                async with asyncio.timeout(limits.WRITE_SECONDS):
                    await context.write(b"".join(slices))
        except TimeoutError:
            raise limits.unread_answer() from None
        except grpc.aio.InternalError:  # The call has ended, and the news of that is on its way.
            raise asyncio.CancelledError from None

    @asynccontextmanager
    async def _guarded(self, method: str, context: Context) -> AsyncIterator[tuple[RequestRecord, str]]:
        """Check the key, give the call's record and tenant, and turn an error into its status."""
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        context.set_trailing_metadata([("x-request-id", (trace := read_trace(headers)).request_id)])
        deadline = context.time_remaining()
        self._calls += 1
        self._idle.clear()
        try:
            with self._router.track(method, trace) as record:
                tenant = self._router.api_keys.authenticate(headers)
                try:
                    yield record, tenant
                except asyncio.CancelledError:
                    # At its deadline a client cancels the call. Its clock started earlier, and it rounds up by 1%.
                    if deadline is not None and time.monotonic() - record.arrival > 0.99 * deadline - 0.1:
                        raise DeadlineError(deadline) from None
                    raise
            return
        except EkidenError as error:
            code, details = next(code for kind, code in _CODES.items() if isinstance(error, kind)), str(error)
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()
        with suppress(TimeoutError):  # The status waits behind what the client has not read, and gRPC keeps it.
            async with asyncio.timeout(1):
                await context.abort(code, details.encode(errors="replace").decode()[:_DETAILS_LENGTH])
        raise asyncio.CancelledError
