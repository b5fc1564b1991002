"""The public gRPC API, with health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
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
    UnavailableError,
)
from ekiden.core.tracing import read_trace
from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2_grpc import add_InferenceServicer_to_server
from ekiden.protos.internal_pb2 import Trace
from ekiden.router.gateways.auth import UnauthorizedError
from ekiden.router.gateways.grpc.messages import to_prompt, to_request, to_response
from ekiden.router.router import Router, UnknownModelError

_SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_SMALL_BYTES = 2**14
_DETAILS_LENGTH = 600  # Escaped, it must fit in the 8 KiB of headers that clients take.
_CODES = {
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnauthorizedError: grpc.StatusCode.UNAUTHENTICATED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    InternalError: grpc.StatusCode.INTERNAL,
}
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class GrpcGateway:
    def __init__(self, router: Router, server: grpc.aio.Server) -> None:
        self._router = router
        self._calls, self._idle = 0, asyncio.Event()
        self._idle.set()
        self._health = health.aio.HealthServicer()
        add_InferenceServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def set_health(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in "", _SERVICE:
            await self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    async def wait_until_idle(self) -> None:
        """Wait for the calls of the API. Those that watch the health, or reflect, may stay open for ever."""
        await self._idle.wait()

    async def Generate(self, message: api.GenerateRequest, context: Context) -> None:
        async with self._guarded(context) as (trace, tenant):
            read = partial(to_request, message, context.time_remaining())
            request = read() if message.ByteSize() <= _SMALL_BYTES else await asyncio.to_thread(read)
            async with self._router.generate(request, trace, tenant) as generation:
                while not generation.finished:
                    responses = [
                        await asyncio.to_thread(to_response, delta) if delta.echo else to_response(delta)
                        for delta in await generation.next()
                    ]
                    if generation.finished:
                        responses[-1].usage.CopyFrom(api.Usage(**generation.usage._asdict()))
                        responses[-1].system_fingerprint = generation.system_fingerprint
                    for response in responses:
                        await context.write(response)

    async def Tokenize(self, message: api.GenerateRequest, context: Context) -> api.Tokens:
        async with self._guarded(context) as (_, tenant):
            prompt = await asyncio.to_thread(to_prompt, message)
            if isinstance(prompt, list):
                return api.Tokens(token_ids=prompt)
            return api.Tokens(token_ids=await self._router.tokenize(message.model, prompt, tenant=tenant))

    async def Detokenize(self, message: api.Tokens, context: Context) -> api.Text:
        async with self._guarded(context):
            return api.Text(text=await self._router.detokenize("", list(message.token_ids)))

    @asynccontextmanager
    async def _guarded(self, context: Context) -> AsyncIterator[tuple[Trace, str]]:
        """Check the key, give the call's trace and tenant, and turn an error into its status."""
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        # Once a call has had its headers, clients no longer retry it.
        context.set_trailing_metadata([("x-request-id", (trace := read_trace(headers)).request_id)])
        self._calls += 1
        self._idle.clear()
        try:
            keys = headers.get("authorization", ""), headers.get("x-api-key", "")
            yield trace, self._router.api_keys.authenticate(*keys)
        except EkidenError as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error)[:_DETAILS_LENGTH])
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()
