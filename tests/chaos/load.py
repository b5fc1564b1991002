"""Streams that a chaos run asks for again and again, and compares with their undisturbed answers."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle

import aiohttp
from yarl import URL

from tests.rude import WORDY, connected, events, posted, read_to_end
from tests.vision import picture, said

CLIENTS = 12


def catalogue(rng, size):
    for seed in range(size):
        parts = ["".join(rng.choices("abcdefgh ", k=rng.choice([5, 70, 150, 400])))]
        parts += [picture(rng.randint(30, 260), 100, seed + index) for index in range(rng.choice([0, 0, 0, 1, 2]))]
        yield {
            "messages": [said(*parts, "?")], "seed": seed, "max_tokens": rng.choice([1, 8, 30, 30, 120]),
            "n": rng.choice([1, 1, 1, 3]), "top_p": rng.choice([1, 0.9]), "frequency_penalty": rng.choice([0, 0.5]),
            "repetition_penalty": rng.choice([1, 1.2]), "stop": rng.choice([[], [], ["e", "ab"]]),
            "priority": rng.choice([0, 0, -1]), "logprobs": True, "top_logprobs": 2, "return_token_ids": True,
            "stream": True, "deadline_seconds": 240, "guided_regex": rng.choice([None] * 4 + ["([a-h]{1,5} ){9,20}é"]),
        }  # fmt: skip


class LostError(Exception):
    pass


async def ask(session, router, body, times=None, unread_seconds=0):
    """For each choice: its text, tokens, logprobs and end. `times` gets the time of each chunk."""
    choices = {}
    async with session.post(f"{router.url}/v1/chat/completions", json=body) as reply:
        if not reply.ok:
            raise LostError(await reply.text())
        await asyncio.sleep(unread_seconds)
        async for line in reply.content:
            if line.startswith(b"data: [DONE]"):
                return choices
            if line.startswith(b"data: "):
                if "error" in (chunk := json.loads(line[6:])):
                    raise LostError(chunk["error"])
                (piece,) = chunk["choices"]
                text, tokens, logprobs, _ = choices.get(piece["index"], ("", [], [], None))
                text += piece["delta"].get("content") or ""
                logprobs += piece["logprobs"]["content"]
                choices[piece["index"]] = text, tokens + piece["token_ids"], logprobs, piece["finish_reason"]
                if times is not None:
                    times.append(time.monotonic())
    raise LostError("the stream ended early")


class Load:
    def __init__(self, fleet, session, rng, answers):
        self._fleet, self._session, self._rng, self._answers = fleet, session, rng, answers
        self.outcomes = Counter(same=0, different=0, lost=0, cancelled=0, router_killed=0)
        self.problems, self._running = [], False
        self.rude, self._rude_rng = Counter(), random.Random(rng.random())

    @asynccontextmanager
    async def running(self):
        """Clients ask while the `with` lasts, and then finish their requests."""
        self._running = True
        async with asyncio.TaskGroup() as clients:
            for _ in range(CLIENTS):
                clients.create_task(self._client())
            clients.create_task(self._rude_client())
            yield
            self._running = False

    async def _rude_client(self):
        """Each kind in turn, at least once, at the router that no fault ends."""
        router, rng = self._fleet.having("router")[0], self._rude_rng
        kinds = self._read_late, self._never_read, self._stay_idle, self._send_too_much, self._send_a_bad_grammar
        for index, kind in enumerate(cycle(kinds)):
            if index >= len(kinds) and not self._running:
                return
            try:
                await kind(router, rng)
                self.rude[kind.__name__[1:]] += 1
            except (AssertionError, LostError, aiohttp.ClientError) as error:
                self.problems.append(f"{time.strftime('%X')} {kind.__name__}: {error!r:.300}")
            await asyncio.sleep(0.5)

    async def _read_late(self, router, rng):
        body, expected = rng.choice(self._answers)
        assert await ask(self._session, router, body | {"padding": " " * 2**19}, unread_seconds=1) == expected

    async def _never_read(self, router, rng):
        body = WORDY | {"n": 2, "max_tokens": 1500, "deadline_seconds": 2}
        async with posted(URL(router.url).port, body) as connection:
            await asyncio.sleep(2.5)
            reply = await read_to_end(connection)
        assert reply.startswith(b"HTTP/1.1 504") or "timeout_error" in events(reply)[-1]

    async def _stay_idle(self, router, rng):
        async with AsyncExitStack() as stack:
            for sending in [b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"] * 10:
                await stack.enter_async_context(connected(URL(router.url).port, sending))
            await asyncio.sleep(1)

    async def _send_too_much(self, router, rng):
        await self._expect_refusal(router, {"prompt": [7] * 200_000})

    async def _send_a_bad_grammar(self, router, rng):
        await self._expect_refusal(router, {"prompt": "a", "guided_regex": f"({rng.randrange(20)}"})

    async def _expect_refusal(self, router, body):
        async with self._session.post(f"{router.url}/v1/completions", json=body | {"deadline_seconds": 240}) as reply:
            assert reply.status == 400, await reply.text()

    async def _client(self):
        rng = self._rng
        while self._running:
            body, expected = rng.choice(self._answers)
            router = rng.choice([one for one in self._fleet.having("router") if one.healthy])
            process, salt = router.process, rng.choice(["", str(rng.random())])
            try:
                async with asyncio.timeout(rng.expovariate(3) if rng.random() < 0.15 else None):
                    answer = await ask(self._session, router, body | {"cache_salt": salt})
                outcome = "same" if answer == expected else "different"
            except TimeoutError:
                outcome = "cancelled"
            except (LostError, aiohttp.ClientError) as error:
                await asyncio.sleep(0.5)
                outcome, answer = "router_killed" if process.poll() == -9 else "lost", error
            self.outcomes[outcome] += 1
            if outcome in ("different", "lost"):
                self.problems.append(f"{time.strftime('%X')} seed {body['seed']} at {router}: {answer!r:.300}")
