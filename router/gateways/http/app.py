"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import cache, partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ekiden.core.errors import EkidenError, UnavailableError, UnknownModelError
from ekiden.core.origins import is_cross_origin, is_foreign_host
from ekiden.core.tracing import read_trace
from ekiden.router.fleet.metrics import FleetMetrics
from ekiden.router.gateways.http.anthropic_replies import MessagesReply
from ekiden.router.gateways.http.anthropic_requests import MessagesBody
from ekiden.router.gateways.http.body import Body, GenerationBody
from ekiden.router.gateways.http.cluster import describe_worker
from ekiden.router.gateways.http.document import describe_api
from ekiden.router.gateways.http.errors import error_response, json_response
from ekiden.router.gateways.http.exchange import Exchange
from ekiden.router.gateways.http.json_pieces import Lazy
from ekiden.router.gateways.http.openai_replies import ChatReply, CompletionReply
from ekiden.router.gateways.http.openai_requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ekiden.router.gateways.http.page import add_page
from ekiden.router.gateways.http.reply import Json, Reply
from ekiden.router.gateways.http.responses_replies import ResponsesReply
from ekiden.router.gateways.http.responses_requests import ResponsesBody
from ekiden.router.gateways.http.verify import verify
from ekiden.router.router import NOT_READY, Router
from ekiden.router.verify.order import ROUTE as VERIFY_ROUTE

_GENERATING: dict[str, tuple[type[GenerationBody], type[Reply]]] = {
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
    "/v1/messages": (MessagesBody, MessagesReply),
}
_COUNTING: dict[str, type[Body]] = {
    "/v1/messages/count_tokens": MessagesBody, "/tokenize": TokenizeBody, "/detokenize": DetokenizeBody
}  # fmt: skip


def make_app(router: Router, worker_metrics: bool = False, any_host: bool = True) -> FastAPI:
    """Build the app.

    Without a key it refuses other sites' pages and, unless `any_host`, names that are not this machine's.
    """
    app = FastAPI(title="Ekiden", openapi_url=None)
    if not router.api_keys.required:
        app.add_middleware(_refusing_other_sites, any_host)
    app.add_middleware(_with_request_ids)
    add_page(app)
    started, fleet_metrics = int(time.time()), FleetMetrics(router.fleet, router.model, worker_metrics)

    def authorize(request: Request) -> None:
        router.api_keys.authenticate(request.headers)

    def post(path: str) -> Callable[[Callable[[Exchange], Awaitable[Json | None]]], None]:
        def add(handle: Callable[[Exchange], Awaitable[Json | None]]) -> None:
            @app.post(path, name=getattr(handle, "__name__", "generate"))
            async def exchange() -> Response:
                return Exchange(router, handle)

        return add

    def describe_model(name: str) -> Json:
        limits, created_at = router.describe_limits(), datetime.fromtimestamp(started, UTC)
        as_openai = {"id": name, "object": "model", "created": started, "owned_by": "ekiden"}
        as_anthropic = {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
        return as_openai | as_anthropic | limits | {"max_input_tokens": limits["max_model_len"]}

    @cache
    def document() -> Json:
        return describe_api(app, {path: body_type for path, (body_type, _) in _GENERATING.items()} | _COUNTING)

    @app.exception_handler(EkidenError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: EkidenError | HTTPException) -> Response:
        return error_response(request.scope["path"], error)

    for path, (body_type, reply_type) in _GENERATING.items():
        post(path)(partial(Exchange.generate, body_type=body_type, reply_type=reply_type))

    @post("/v1/messages/count_tokens")
    async def count_tokens(call: Exchange) -> Json:
        tokens, _ = await router.tokenize(MessagesBody.read_to_count, call.receive_body, call.record, call.tenant)
        return {"input_tokens": len(tokens)}

    @post("/tokenize")
    async def tokenize(call: Exchange) -> Json:
        tokens, with_texts = await router.tokenize(TokenizeBody.read, call.receive_body, call.record, call.tenant)
        return {
            "count": len(tokens),
            "max_model_len": router.fleet.max_model_len,
            "tokens": Lazy(tokens, 4096),
            "token_strs": Lazy(map(router.tokenizer.spell, tokens), 64) if with_texts else None,
        }

    @post("/detokenize")
    async def detokenize(call: Exchange) -> Json:
        return {"prompt": await router.detokenize(DetokenizeBody.read, call.receive_body, call.record)}

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        authorize(request)
        template = router.tokenizer.template
        return json_response(dict(template.special_tokens) | {"chat_template": template.source or None})

    @app.get("/v1/responses", include_in_schema=False)
    async def refuse_websocket() -> Response:
        raise HTTPException(426, "there is no WebSocket here: send a POST")  # With this status, Codex does so at once.

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        names = router.model_names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(describe_model, names)), **page})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        authorize(request)
        if name not in router.model_names:
            raise UnknownModelError(router.model_names)
        return json_response(describe_model(name))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(document))

    @app.get("/v1/cluster")
    async def cluster(request: Request) -> Response:
        authorize(request)
        return json_response({"workers": [describe_worker(status) for status in await router.fleet.describe()]})

    @app.get(VERIFY_ROUTE, include_in_schema=False)
    async def verify_challenge(request: Request) -> Response:
        authorize(request)
        return json_response(router.verify_gate.challenge(), headers={"cache-control": "no-store"})

    @app.post(VERIFY_ROUTE, include_in_schema=False)
    async def verify_order() -> Response:
        return Exchange(router, partial(verify, router))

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


def _refusing_other_sites(app: ASGIApp, any_host: bool) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if is_cross_origin(scope.get("method", ""), headers):
            problem = "Origin: a router without --api-key serves no other site's pages"
        elif not any_host and is_foreign_host(headers.get("host", "")):
            problem = "Host: a router without --api-key or --anonymous answers only to localhost, or to an address"
        else:
            return await app(scope, receive, send)
        return await error_response(scope["path"], HTTPException(403, problem))(scope, receive, send)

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


def _probe(passes: bool) -> Response:
    if not passes:
        raise UnavailableError(NOT_READY)
    return json_response({"status": "ok"})
