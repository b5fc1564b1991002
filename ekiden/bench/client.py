"""Sends a workload, and times every chunk."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import orjson

from ekiden.bench.workloads import Limits, Timing, Workload, summarize
from ekiden.core.errors import EkidenError

_SILENCE_SECONDS = 600
_WARM_UP = Workload(concurrency=4, requests=4, prompt_tokens=64, output_tokens=4)


class LoadClient:
    def __init__(self, http: aiohttp.ClientSession, model: str, vocab: int, seed: int | None) -> None:
        self._http, self._model, self._vocab, self._rng = http, model, vocab, random.Random(seed)

    async def measure(self, workload: Workload, limits: Limits) -> dict[str, float]:
        common = {
            "model": self._model, "max_tokens": workload.output_tokens, "temperature": 0.7, "ignore_eos": True,
            "stream": True, "stream_options": {"include_usage": True},
        }  # fmt: skip
        bodies = [orjson.dumps(common | {"prompt": prompt}) for prompt in workload.prompts(self._vocab, self._rng)]
        places = asyncio.Semaphore(len(bodies) if workload.rate else workload.concurrency)

        async def send(body: bytes) -> Timing:
            async with places:
                return await self._stream(body, workload.output_tokens)

        start = due = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            requests = []
            for body in bodies:
                if workload.rate:
                    await asyncio.sleep(due - time.perf_counter())
                    due += self._rng.expovariate(workload.rate)
                requests.append(group.create_task(send(body)))
        return summarize(workload, [request.result() for request in requests], time.perf_counter() - start, limits)

    async def _stream(self, body: bytes, tokens: int) -> Timing:
        timing, counted = Timing(time.perf_counter(), []), None
        async with self._http.post("/v1/completions", data=body) as reply:
            await _check(reply)
            async for line in reply.content:
                if not line.startswith(b"data: {"):
                    continue
                event = orjson.loads(line[6:])
                if event.get("error"):
                    raise EkidenError(f"a stream broke off: {event['error']}")
                if event.get("choices"):
                    timing.chunks.append(time.perf_counter())
                if event.get("usage"):
                    counted = event["usage"]["completion_tokens"]
        if counted != tokens or not timing.chunks:
            raise EkidenError(f"{tokens} tokens were asked for, and the server counted {counted}")
        return timing


@asynccontextmanager
async def connect(
    url: str, vocab: int, seed: int | None = None, api_key: str | None = None
) -> AsyncIterator[LoadClient]:
    """A client for the server's first model, warmed up. Any failed request ends it with an EkidenError."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS)
    # Some servers close a connection after a stream without saying so, and its next request would fail.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(url, headers=headers, timeout=timeout, connector=connector) as http:
            async with http.get("/v1/models") as reply:
                await _check(reply)
                client = LoadClient(http, (await reply.json())["data"][0]["id"], vocab, seed)
            await client.measure(_WARM_UP, Limits())
            yield client
    except* (EkidenError, aiohttp.ClientError) as failures:
        raise EkidenError(f"{url}: {failures.exceptions[0]}") from None


async def _check(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        raise EkidenError(f"the server answered {reply.status}: {(await reply.text())[:500]}")
