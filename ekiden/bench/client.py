"""Sends a workload, and times every chunk."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import orjson

from ekiden.bench.figures import Figures, Limits, Timing, summarize
from ekiden.bench.workloads import Conversation, Workload, random_tokens
from ekiden.core.errors import EkidenError

_SILENCE_SECONDS = 600
_LONGEST_EVENT_BYTES = 2**24  # Asked for token ids, vLLM repeats the prompt in its first event.
_WARM_UP = Workload(concurrency=4, requests=4, prompt_tokens=64, output_tokens=4)
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class LoadClient:
    def __init__(self, http: aiohttp.ClientSession, model: str, vocab: int, seed: int | None) -> None:
        self._http, self._vocab, self._rng = http, vocab, random.Random(seed)
        self._common = {"model": model, "temperature": 0.7, "ignore_eos": True}

    async def measure(self, workload: Workload, limits: Limits) -> Figures:
        conversations = workload.conversations(self._vocab, self._rng)
        clients = asyncio.Semaphore(len(conversations) if workload.rate else workload.concurrency)
        timings: list[Timing] = []

        async def converse(conversation: Conversation) -> None:
            body = dict(conversation.body)
            if conversation.later_turns and "prompt" in body:
                body["return_token_ids"] = True
            async with clients:
                for added in conversation.later_turns:
                    timing, answer = await self._stream(body)
                    timings.append(timing)
                    history, added = ("prompt", answer + added) if "prompt" in body else ("messages", added)
                    body[history] = body[history] + added
                timing, _ = await self._stream(body)
                timings.append(timing._replace(is_last_turn=bool(conversation.later_turns)))

        start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for conversation in conversations:
                if workload.rate:
                    await asyncio.sleep(start + conversation.arrival - time.perf_counter())
                group.create_task(converse(conversation))
        return summarize(timings, time.perf_counter() - start, limits)

    async def count_distinct_answers(self, scale: float) -> Figures:
        """Send one seeded request cold, cached, and in four ever larger batches. A batch-invariant server gives 1."""
        output_tokens = max(8, int(48 * scale))

        def request(prompt_tokens: float) -> dict[str, Any]:
            prompt = random_tokens(max(2, int(prompt_tokens * scale)), self._vocab, self._rng)
            return {"prompt": prompt, "max_tokens": output_tokens}

        probe = orjson.dumps(self._common | request(700) | {"seed": 7, "logprobs": 5})
        answers = []
        for others in (0, 0, *(int(count * scale) + 1 for count in (3, 17, 40, 100))):
            async with asyncio.TaskGroup() as group:
                for _ in range(others):
                    group.create_task(self._stream(request(self._rng.randint(2, 900))))
                answers.append(group.create_task(self._text_and_logprobs(probe)))
        return {"runs": len(answers), "distinct": len({answer.result() for answer in answers})}

    async def _text_and_logprobs(self, body: bytes) -> tuple[str, tuple[float, ...]]:
        async with self._http.post("/v1/completions", data=body) as reply:
            await _check(reply)
            choice = (await reply.json())["choices"][0]
        if not (logprobs := (choice.get("logprobs") or {}).get("token_logprobs")):
            raise EkidenError("the server gave no token_logprobs, so its answers cannot be compared")
        return choice["text"], tuple(logprobs)

    async def _stream(self, body: dict[str, Any]) -> tuple[Timing, list[int]]:
        """Send one request. Return its timing, and the answer's token ids if the body asks for them."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        data = orjson.dumps(self._common | _STREAMED | body)
        chunks: list[float] = []
        token_ids: list[int] = []
        usage: dict[str, int] = {}
        sent = time.perf_counter()
        async with self._http.post(route, data=data) as reply:
            await _check(reply)
            async for line in reply.content:
                if not line.startswith(b"data: {"):
                    continue
                event = orjson.loads(line[6:])
                if event.get("error"):
                    raise EkidenError(f"a stream broke off: {event['error']}")
                if (choices := event.get("choices")) and _has_tokens(choices[0]):
                    chunks.append(time.perf_counter())
                    token_ids += choices[0].get("token_ids") or ()
                usage = event.get("usage") or usage
        max_tokens, counted = body["max_tokens"], usage.get("completion_tokens")
        if counted != max_tokens:
            raise EkidenError(f"{max_tokens} tokens were asked for, and the server counted {counted}")
        if not chunks:
            raise EkidenError(f"the server counted {counted} tokens, and streamed no text")
        if body.get("return_token_ids") and len(token_ids) != max_tokens:
            raise EkidenError(f"several turns need return_token_ids, which gave {len(token_ids)} of {max_tokens} ids")
        return Timing(sent, chunks, usage.get("prompt_tokens", 0), max_tokens), token_ids


@asynccontextmanager
async def connect(
    url: str, vocab: int, seed: int | None = None, api_key: str | None = None
) -> AsyncIterator[LoadClient]:
    """Yield a client for the server's first model, warmed up. Any failed request ends it with an EkidenError."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS)
    # Some servers close a connection after a stream without saying so, and its next request would fail.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(
            url, headers=headers, timeout=timeout, connector=connector, read_bufsize=_LONGEST_EVENT_BYTES
        ) as http:
            async with http.get("/v1/models") as reply:
                await _check(reply)
                client = LoadClient(http, (await reply.json())["data"][0]["id"], vocab, seed)
            await client.measure(_WARM_UP, Limits())
            yield client
    except* (EkidenError, aiohttp.ClientError) as failures:
        raise EkidenError(f"{url}: {failures.exceptions[0]}") from None


def _has_tokens(choice: dict[str, Any]) -> bool:
    """Whether a chunk brings tokens. A chat stream may open with only the role, before any is computed."""
    return "delta" not in choice or any(map(choice["delta"].get, ("content", "reasoning", "reasoning_content")))


async def _check(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        raise EkidenError(f"the server answered {reply.status}: {(await reply.text())[:500]}")
