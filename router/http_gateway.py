"""The HTTP routes."""

import asyncio
import time
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ekiden.core.errors import (
    DeadlineError,
    EkidenError,
    FatalRequestError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from ekiden.protos.internal_pb2 import WorkerStatus
from ekiden.router.fleet_metrics import FleetMetrics
from ekiden.router.generation import Generation
from ekiden.router.openai_replies import ChatReply, CompletionReply, Json, Reply
from ekiden.router.openai_requests import ChatBody, CompletionBody
from ekiden.router.router import Router, UnauthorizedError, UnknownModelError

_BODY_SECONDS = 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_STATUS = {
    UnknownModelError: 404,
    InvalidRequestError: 400,
    UnauthorizedError: 401,
    OverloadedError: 429,
    FatalRequestError: 500,
    UnavailableError: 503,
    DeadlineError: 504,
}
# OpenAI's and Anthropic's clients read the second.
_RETRY, _NO_RETRY = {"retry-after": "1"}, {"x-should-retry": "false"}
_ADVICE = {429: _RETRY, 503: _RETRY, 500: _NO_RETRY, 504: _NO_RETRY}


def make_app(router: Router, worker_metrics: bool = False) -> FastAPI:
    app = FastAPI(title="Ekiden", openapi_url=None)
    started, fleet_metrics = int(time.time()), FleetMetrics(router.fleet, worker_metrics)

    def authorize(request: Request) -> None:
        router.authorize(request.headers.get("authorization", ""))

    async def read(request: Request) -> bytes:
        """A full queue refuses before the body costs anything."""
        authorize(request)
        try:
            router.admission.check()
        except OverloadedError as error:
            router.metrics.count_error(error)
            raise
        return await _read(request, router.max_body_bytes)

    @app.exception_handler(EkidenError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: EkidenError | HTTPException) -> Response:
        status, body = _describe_error(error)
        return _json(body, status, _ADVICE.get(status))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return _Answer(router, CompletionBody.parse(await read(request)), CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _Answer(router, ChatBody.parse(await read(request)), ChatReply)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        longest = router.fleet.max_model_len or None
        model = {
            "id": router.model,
            "object": "model",
            "created": started,
            "owned_by": "ekiden",
            "max_model_len": longest,
        }
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/cluster")
    async def cluster(request: Request) -> Response:
        authorize(request)
        return _json({"workers": [_describe_worker(status) for status in await router.fleet.describe()]})

    @app.get("/health")
    async def health() -> Response:
        return _probe(router.fleet.ready)

    @app.get("/ready")
    async def ready() -> Response:
        return _probe(router.accepts_requests)

    @app.get("/live")
    async def live() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        await fleet_metrics.refresh()
        text = generate_latest(router.metrics.registry) + generate_latest(fleet_metrics)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


class _Answer(Response):
    """Generates while it is being sent, and stops as soon as the client hangs up."""

    def __init__(self, router: Router, body: CompletionBody | ChatBody, shape: type[Reply]) -> None:
        super().__init__()
        self._router, self._body, self._request = router, body, body.request()
        logprobs = self._request.sampling["logprobs"] is not None
        self._reply = shape(
            router.model, router.tokenizer, stream=body.stream, logprobs=logprobs, token_ids=body.return_token_ids
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the disconnection.
        answering, hanging_up = (
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            hanging_up.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._router.generate(self._request) as generation:
            if self._body.stream:
                await self._stream(generation, send)
                return
            deltas = await generation.whole()
        # With logprobs a whole answer can take seconds to build, and other streams must go on meanwhile.
        await _json(await asyncio.to_thread(self._reply.body, deltas, generation.usage))(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        reply = self._reply
        deltas = await generation.next()  # Until there is a token, an error can still have its own status.
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                events = b"".join([_event(reply.body([delta])) for delta in deltas if reply.shows(delta)])
                if generation.finished:
                    break
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                deltas = await generation.next()
            if self._body.stream_options.include_usage:
                events += _event(reply.body([], generation.usage))
            events += b"data: [DONE]\n\n"
        except EkidenError as error:
            self._router.metrics.count_error(error)
            events = _event(_describe_error(error)[1])
        await send({"type": "http.response.body", "body": events})


async def _read(request: Request, limit: int) -> bytes:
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
        raise UnavailableError("no decode worker is up, or the cluster is still starting")
    return _json({"status": "ok"})


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def _describe_error(error: EkidenError | HTTPException) -> tuple[int, Json]:
    status, message = (
        (error.status_code, error.detail) if isinstance(error, HTTPException) else (_STATUS[type(error)], str(error))
    )
    kinds = {401: "authentication_error", 429: "rate_limit_error", 504: "timeout_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    field = error.field if isinstance(error, InvalidRequestError) else None
    # Both may quote the request, lone surrogates and all.
    message, field = (text and text.encode(errors="replace").decode() for text in (message, field))  # type: ignore[assignment]
    code = "model_not_found" if isinstance(error, UnknownModelError) else None
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _describe_worker(status: WorkerStatus) -> Json:
    plain = "id role host pid device transport tp max_model_len weights_bytes reserve_bytes pool_bytes"
    worker: dict[str, Any] = {
        name: getattr(status, name)
        for name in (*plain.split(), "embedding_pool_bytes", "running", "waiting", "draining", "reserved")
    }
    worker |= {"blocks": dict(sorted(status.blocks.items())), **dict(sorted(status.counts.items()))}
    if status.slots:
        worker["slots"] = dict(sorted(status.slots.items()))
    if status.role == "decode":
        worker["handoff_seconds"] = status.handoff_seconds
        worker["local_prefills"] = sum(status.local_prefills.values())
        worker["local_prefill_reasons"] = dict(status.local_prefills)
    if status.role == "encoder":
        worker |= {"graph_budgets": list(status.graph_budgets), "graph_hit_rate": status.graph_hit_rate}
    else:
        worker["links"] = [
            {"peer": link.peer, "bytes_per_second": round(link.bytes_per_second), "refusal": link.refusal or None}
            for link in status.links
        ]
    return worker
