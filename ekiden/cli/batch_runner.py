"""Sends a batch's requests to a router: as many at once as it takes, and again if it cannot take them now."""

import asyncio
import resource
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
import orjson

from ekiden.cli.batch_cluster import Server
from ekiden.cli.batch_input import BadLine, Line, Request
from ekiden.cli.batch_output import MAX_REPLY_BYTES, BatchOutput
from ekiden.core.errors import EkidenError

_REQUESTS_PER_DECODE_WORKER = 768  # It runs 512 on a GPU, and the rest wait to take their places.
_MAX_DEFAULT_CONCURRENCY = 4096  # All that a router holds.
_MAX_HELD_BYTES = 2**28  # Half of what a router receives at once.
_SPARE_FILES = 64
_ANSWER_SECONDS = 24 * 3600
_PROBE_SECONDS = 10
_TICK_SECONDS = 1.0  # As in a router's Retry-After.
_TRY_LATER = 408, 429, 502, 503, 504
_QUOTED_BYTES = 200


class _Reply(NamedTuple):
    status: int
    request_id: str
    is_final: bool
    content: bytes  # Cut off soon after MAX_REPLY_BYTES.


class _Window:
    """Limits the requests at the router. A refusal shrinks it to those that the router holds, and time widens it."""

    def __init__(self, most: int) -> None:
        self._most = self._size = most
        self.in_flight = 0
        self._waiting: deque[asyncio.Event] = deque()

    async def enter(self) -> None:
        self._waiting.append(turn := asyncio.Event())
        self._admit()
        await turn.wait()

    def leave(self, refused: bool) -> None:
        self.in_flight -= 1
        if refused:
            self._size = min(self._size, self.in_flight)
        self._admit()

    def widen(self) -> None:
        self._size = min(self._size + self._size // 8 + 1, self._most)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self.in_flight < self._size:
            self.in_flight += 1
            self._waiting.popleft().set()


class BatchRunner:
    """Writes a result for each line. If it has to stop, lines with no answer get no result, and run next time."""

    def __init__(self, server: Server, output: BatchOutput, retry_seconds: int) -> None:
        self._server, self._output, self._retry_seconds = server, output, retry_seconds
        self._held_lines = self._held_bytes = 0  # Read, and not yet answered.
        self._line_ended = asyncio.Event()
        self._refused_since: float | None = None
        self._signal: signal.Signals | None = None
        self.output_tokens = 0

    async def run(self, lines: Iterator[Line], model: str | None, concurrency: int | None) -> None:
        key = self._server.api_key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as self._session:
            await self._check_model(model)
            concurrency = _fit_open_files(concurrency or await self._choose_concurrency())
            self._window = _Window(concurrency)
            for number in signal.SIGINT, signal.SIGTERM:
                asyncio.get_running_loop().add_signal_handler(number, setattr, self, "_signal", number)
            try:
                async with asyncio.TaskGroup() as watchers:
                    endless = watchers.create_task(self._tick()), watchers.create_task(self._watch_router())
                    await self._run_lines(lines, concurrency)
                    for task in endless:
                        task.cancel()
            except* EkidenError as errors:
                error: BaseException = errors
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
                raise error from None

    async def _run_lines(self, lines: Iterator[Line], concurrency: int) -> None:
        async with asyncio.TaskGroup() as answers:
            for line in lines:
                if isinstance(content := line.content, BadLine):
                    self._output.write_error(line, content.code, content.problem)
                else:
                    self._held_lines += 1
                    self._held_bytes += len(content.body)
                    answers.create_task(self._answer(line, content))
                await asyncio.sleep(0)
                while self._held_lines >= concurrency or self._held_bytes >= _MAX_HELD_BYTES:
                    self._line_ended.clear()
                    await self._line_ended.wait()

    async def _answer(self, line: Line, request: Request) -> None:
        while not (reply := await self._attempt(request)):
            pass
        if len(reply.content) > MAX_REPLY_BYTES:
            self._output.write_error(line, "reply_too_large", f"the reply has over {MAX_REPLY_BYTES} bytes")
        elif (body := _json_object(reply.content)) is None:
            self._output.write_error(line, "invalid_reply", f"the server {_describe(reply)}")
        else:
            failure = None if reply.status == 200 else _failure(reply.status, body)
            self._output.write_reply(line, reply.status, reply.request_id, reply.content, failure)
            match body.get("usage"):
                case {"completion_tokens": int(tokens)} | {"output_tokens": int(tokens)}:
                    self.output_tokens += tokens
        self._held_lines -= 1
        self._held_bytes -= len(request.body)
        self._line_ended.set()

    async def _attempt(self, request: Request) -> _Reply | None:
        """Send a request in its turn. Returns None if it is to be sent again."""
        await self._window.enter()
        try:
            reply = await self._call(request.route, request.body, _ANSWER_SECONDS)
        except (aiohttp.ClientError, OSError) as error:
            problem = f"does not answer: {_reason(error)}"
        else:
            if reply.is_final:
                self._refused_since = None
                self._window.leave(refused=False)
                return reply
            problem = _describe(reply)
        self._window.leave(refused=True)
        if not self._window.in_flight:  # Otherwise it may be full with this batch's own long answers.
            self._refused_since = self._refused_since or time.monotonic()
            if time.monotonic() - self._refused_since >= self._retry_seconds:
                raise EkidenError(f"{self._server.url} has taken no request for {self._retry_seconds} s. It {problem}")
        return None

    async def _call(self, route: str, body: bytes | None, seconds: float) -> _Reply:
        async with self._session.request(
            "GET" if body is None else "POST",
            self._server.url + route,
            data=body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(seconds, sock_connect=_PROBE_SECONDS),
        ) as response:
            content = bytearray()
            while len(content) <= MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                content += chunk
        is_final = response.status not in _TRY_LATER or response.headers.get("x-should-retry") == "false"
        reply = _Reply(response.status, response.headers.get("x-request-id", ""), is_final, bytes(content))
        if reply.status == 401:
            raise EkidenError(f"{self._server.url} answered 401: give the right --api-key")
        if reply.status == 403 or 300 <= reply.status < 400:  # Every other line would get the same.
            raise EkidenError(f"{self._server.url} {_describe(reply)}")
        return reply

    async def _get(self, route: str) -> _Reply:
        try:
            return await self._call(route, None, _PROBE_SECONDS)
        except (aiohttp.ClientError, OSError) as error:
            raise EkidenError(f"no router answers at {self._server.url}: {_reason(error)}") from None

    async def _check_model(self, model: str | None) -> None:
        """Refuse a router whose model is not the one that was asked for, or that gave the earlier results."""
        reply = await self._get("/v1/models")
        try:
            served = [str(entry["id"]) for entry in orjson.loads(reply.content)["data"]]
        except (ValueError, LookupError, TypeError):
            raise EkidenError(f"{self._server.url}/v1/models lists no models. It {_describe(reply)}") from None
        if model and model not in served:
            raise EkidenError(f"{self._server.url} serves {', '.join(served)}, not {model}")
        if self._output.model and self._output.model not in served:
            raise EkidenError(
                f"{self._output.path} has results of {self._output.model}, and this cluster serves {served[0]}. "
                "Give another -o, or if the model is the same, serve it with that --served-model-name"
            )

    async def _choose_concurrency(self) -> int:
        workers = (_json_object((await self._get("/v1/cluster")).content) or {}).get("workers", ())
        num_decode_workers = max(1, sum(worker["role"] == "decode" for worker in workers))
        return min(num_decode_workers * _REQUESTS_PER_DECODE_WORKER, _MAX_DEFAULT_CONCURRENCY)

    async def _tick(self) -> None:
        while not self._signal:
            if self._server.process and self._server.process.poll() is not None:
                raise EkidenError("the batch's cluster has exited")
            await asyncio.sleep(_TICK_SECONDS)
            self._window.widen()
        raise EkidenError(f"stopped by {self._signal.name}")

    async def _watch_router(self) -> None:
        """Stop if the router is frozen or cut off, which its open requests cannot tell from a long answer."""
        heard = time.monotonic()
        while time.monotonic() - heard <= self._retry_seconds + _TICK_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            with suppress(aiohttp.ClientError, OSError):
                await self._call("/v1/models", None, _PROBE_SECONDS)
                heard = time.monotonic()
        raise EkidenError(f"{self._server.url} has not answered for {self._retry_seconds} s")


def _fit_open_files(concurrency: int) -> int:
    """Raise the limit on open files to a connection for each request. Returns how many fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(concurrency + _SPARE_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(concurrency, soft - _SPARE_FILES))


def _json_object(content: bytes) -> dict[str, Any] | None:
    with suppress(orjson.JSONDecodeError):
        if isinstance(body := orjson.loads(content), dict):
            return body
    return None


def _failure(status: int, body: dict[str, Any]) -> tuple[str, str]:
    """Return the code and message of an error's body, be it OpenAI's or Anthropic's."""
    error = body["error"] if isinstance(body.get("error"), dict) else {}
    code = error.get("code") or error.get("type") or "http_error"
    return str(code), str(error.get("message") or f"the server answered {status}")


def _describe(reply: _Reply) -> str:
    match _json_object(reply.content):
        case {"error": {"message": str(message)}}:
            return f"answered {reply.status}: {message[:_QUOTED_BYTES]}"
    return f"answered {reply.status}: {reply.content[:_QUOTED_BYTES].decode(errors='replace')!r}"


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:_QUOTED_BYTES] or type(error).__name__
