"""The public gRPC API, with health and reflection."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ekiden.core.errors import (
    DeadlineError,
    EkidenError,
    FatalRequestError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2_grpc import add_InferenceServicer_to_server
from ekiden.router.generation import Delta
from ekiden.router.image_files import ImageSource
from ekiden.router.prompts import Conversation, Prompt
from ekiden.router.router import Request, Router, UnauthorizedError, UnknownModelError

_SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_CODES = {
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnauthorizedError: grpc.StatusCode.UNAUTHENTICATED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    FatalRequestError: grpc.StatusCode.INTERNAL,
}
_REASONS = {None: api.FINISH_REASON_UNSPECIFIED, "stop": api.FINISH_REASON_STOP, "length": api.FINISH_REASON_LENGTH}


class GrpcGateway:
    def __init__(self, router: Router, server: grpc.aio.Server) -> None:
        self._router = router
        self._health = health.aio.HealthServicer()
        add_InferenceServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def set_health(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in "", _SERVICE:
            await self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    async def Generate(self, request: api.GenerateRequest, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        try:
            self._router.authorize(str(dict(context.invocation_metadata() or ()).get("authorization", "")))
            async with self._router.generate(_to_request(request, context.time_remaining())) as generation:
                while not generation.finished:
                    responses = [_to_response(delta) for delta in await generation.next()]
                    if generation.finished:
                        responses[-1].usage.CopyFrom(api.Usage(**generation.usage._asdict()))
                    for response in responses:
                        await context.write(response)
        except EkidenError as error:
            await context.abort(_CODES[type(error)], str(error))


def _to_request(request: api.GenerateRequest, deadline: float | None) -> Request:
    messages = [
        (message.role, _to_parts(message, f"messages.{index}")) for index, message in enumerate(request.messages)
    ]
    forms: list[Prompt | None] = [
        request.prompt,
        list(request.prompt_token_ids),
        Conversation(messages) if messages else None,
    ]
    prompts = list(filter(None, forms))
    if len(prompts) != 1:
        raise InvalidRequestError("prompt", "give exactly one of prompt, prompt_token_ids and messages")
    sampling = {
        field.name: tuple(value) if field.is_repeated else value for field, value in request.sampling.ListFields()
    }
    return Request(
        request.model,
        prompts,
        {"max_tokens": None} | sampling,
        request.cache_salt,
        priority=request.priority,
        deadline=deadline,
    )


def _to_parts(message: api.Message, place: str) -> list[str | ImageSource]:
    parts: list[str | ImageSource] = [message.content] if message.content else []
    for index, part in enumerate(message.parts):
        if not (kind := part.WhichOneof("kind")):
            raise InvalidRequestError(f"{place}.parts.{index}", "must have text, an image or an image_url")
        parts.append(part.text if kind == "text" else ImageSource(f"{place}.parts.{index}.{kind}", getattr(part, kind)))
    return parts


def _to_response(delta: Delta) -> api.GenerateResponse:
    return api.GenerateResponse(
        index=delta.index,
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=[
            api.TokenLogprobs(logprob=logprob, top_token_ids=top.keys(), top_logprobs=top.values())
            for logprob, top in delta.logprobs
        ],
        finish_reason=_REASONS[delta.finish_reason],
    )
