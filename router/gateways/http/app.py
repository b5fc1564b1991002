"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ekiden.core.errors import EkidenError, OverloadedError, UnavailableError
from ekiden.core.origins import is_cross_origin, is_foreign_host
from ekiden.core.tracing import read_trace
from ekiden.router.fleet.metrics import FleetMetrics
from ekiden.router.gateways.http.answer import Answer, describe_error, json_response
from ekiden.router.gateways.http.anthropic import MessagesBody, MessagesReply
from ekiden.router.gateways.http.body import Body, GenerationBody
from ekiden.router.gateways.http.cluster import describe_worker
from ekiden.router.gateways.http.document import describe_api
from ekiden.router.gateways.http.openai_replies import ChatReply, CompletionReply
from ekiden.router.gateways.http.openai_requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ekiden.router.gateways.http.page import add_page
from ekiden.router.gateways.http.reply import Json, Reply
from ekiden.router.gateways.http.responses import ResponsesBody, ResponsesReply
from ekiden.router.router import NOT_READY, Router, UnknownModelError

_Parsed = TypeVar("_Parsed")
_BODY_SECONDS = 60
_SMALL_BODY_BYTES = 2**16
_GENERATING: dict[str, tuple[type[GenerationBody], type[Reply[Any]]]] = {
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
    "/v1/messages": (MessagesBody, MessagesReply),
}
_COUNTING: dict[str, type[Body]] = {
    "/v1/messages/count_tokens": MessagesBody, "/tokenize": TokenizeBody, "/detokenize": DetokenizeBody
}  # fmt: skip
# OpenAI's and Anthropic's clients read the second.
_RETRY, _NO_RETRY = {"retry-after": "1"}, {"x-should-retry": "false"}
_RETRY_HEADERS = {429: _RETRY, 503: _RETRY, 500: _NO_RETRY, 504: _NO_RETRY}


def make_app(router: Router, worker_metrics: bool = False, any_host: bool = True) -> FastAPI:
    """Build the app.

    Without a key it refuses other sites' pages and, unless `any_host`, names that are not this machine's.
    """
    app = FastAPI(title="Ekiden", openapi_url=None)
    if not router.api_keys.required:
        app.add_middleware(_refusing_other_sites, any_host)
    app.add_middleware(_with_request_ids)
    add_page(app)
    started, fleet_metrics = int(time.time()), FleetMetrics(router.fleet, worker_metrics)

    def authorize(request: Request) -> str:
        """Check the key, and return the client's tenant."""
        headers = request.headers
        return router.api_keys.authenticate(headers.get("authorization", ""), headers.get("x-api-key", ""))

    async def read(request: Request, parse: Callable[[bytes], _Parsed]) -> _Parsed:
        """Read and parse a body. A full queue refuses before the body costs anything."""
        try:
            router.admission.check()
        except OverloadedError as error:
            router.metrics.count_error(error)
            raise
        raw = await _read_body(request, router.max_body_bytes)
        return parse(raw) if len(raw) <= _SMALL_BODY_BYTES else await asyncio.to_thread(parse, raw)

    def add_generating(path: str, body_type: type[GenerationBody], reply_type: type[Reply[Any]]) -> None:
        def parse(tenant: str, raw: bytes) -> Answer:
            body = body_type.parse(raw)
            return Answer(router, body.request(), reply_type(router, body), body.stream, tenant)

        @app.post(path)
        async def generate(request: Request) -> Response:
            return await read(request, partial(parse, authorize(request)))

    def describe_model() -> Json:
        max_model_len = router.fleet.max_model_len or None
        return {
            "id": router.model,
            "object": "model",
            "created": started,
            "owned_by": "ekiden",
            "max_model_len": max_model_len,
        }

    @cache
    def document() -> Json:
        return describe_api(app, {path: body_type for path, (body_type, _) in _GENERATING.items()} | _COUNTING)

    @app.exception_handler(EkidenError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: EkidenError | HTTPException) -> Response:
        return _error_response(request.scope["path"], error)

    for path, types in _GENERATING.items():
        add_generating(path, *types)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        tenant = authorize(request)
        body = await read(request, MessagesBody.parse)
        tokens = await router.tokenize(body.model, await asyncio.to_thread(body.conversation), tenant=tenant)
        return json_response({"input_tokens": len(tokens)})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tenant = authorize(request)
        body = await read(request, TokenizeBody.parse)
        tokens = await router.tokenize(body.model, await asyncio.to_thread(body.read), body.add_special_tokens, tenant)
        texts = await asyncio.to_thread(list, map(router.tokenizer.spell, tokens)) if body.return_token_strs else None
        max_model_len = router.fleet.max_model_len
        return json_response(
            {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": texts}
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        authorize(request)
        body = await read(request, DetokenizeBody.parse)
        return json_response({"prompt": await router.detokenize(body.model, body.tokens)})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        return json_response({"object": "list", "data": [describe_model()]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        authorize(request)
        if name != router.model:
            raise UnknownModelError(router.model)
        return json_response(describe_model())

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(document))

    @app.get("/v1/cluster")
    async def cluster(request: Request) -> Response:
        authorize(request)
        return json_response({"workers": [describe_worker(status) for status in await router.fleet.describe()]})

    @app.get("/health")
    async def health() -> Response:
        return _probe(router.fleet.ready)

    @app.get("/ready")
    async def ready() -> Response:
        return _probe(router.accepts_requests)

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        await fleet_metrics.refresh()
        text = generate_latest(router.metrics.registry) + generate_latest(fleet_metrics)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def _error_response(path: str, error: EkidenError | HTTPException) -> Response:
    status, body = describe_error(error, MessagesReply if path.startswith("/v1/messages") else Reply)
    return json_response(body, status, _RETRY_HEADERS.get(status))


def _refusing_other_sites(app: ASGIApp, any_host: bool) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if is_cross_origin(scope.get("method", ""), headers):
            problem = "Origin: a router without --api-key serves no other site's pages"
        elif not any_host and is_foreign_host(headers.get("host", "")):
            problem = "Host: a router without --api-key or --anonymous answers only to localhost, or to an address"
        else:
            return await app(scope, receive, send)
        return await _error_response(scope["path"], HTTPException(403, problem))(scope, receive, send)

    return serve


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        scope["trace"] = trace = read_trace(Headers(scope=scope))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":  # Under OpenAI's name and Anthropic's.
                ids = ((name, trace.request_id.encode()) for name in (b"x-request-id", b"request-id"))
                message["headers"] = [*message["headers"], *ids]
            return send(message)

        await app(scope, receive, send_with_id)

    return serve


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"body: must be at most {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"body: did not arrive whole within {_BODY_SECONDS} s") from None
    return bytes(body)


def _probe(passes: bool) -> Response:
    if not passes:
        raise UnavailableError(NOT_READY)
    return json_response({"status": "ok"})
