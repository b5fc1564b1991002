"""How soon a full queue refuses, and what a flood of requests does to the streams that were admitted."""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

import aiohttp
import uvloop
from servers import ekiden_command, running

STREAMS, QUEUE = 8, 8
BODY = {"prompt": "The runners met at dawn", "max_tokens": 2000, "ignore_eos": True, "stream": True, "logprobs": 0}


async def flood(url: str, rate: int, seconds: int) -> None:
    chunks, refusals = 0, list[float]()

    async def ask() -> None:
        nonlocal chunks
        start = time.perf_counter()
        async with http.post("/v1/completions", json=BODY) as reply:
            if reply.status == 429:
                await reply.read()
                refusals.append(time.perf_counter() - start)
                return
            async for line in reply.content:
                chunks += line.startswith(b"data")

    async def pace(rate: int) -> float:
        before, start = chunks, time.perf_counter()
        for index in range(rate * seconds):
            requests.append(asyncio.create_task(ask()))
            await asyncio.sleep(start + index / rate - time.perf_counter())
        await asyncio.sleep(start + seconds - time.perf_counter())
        return (chunks - before) / (time.perf_counter() - start)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        requests = [asyncio.create_task(ask()) for _ in range(STREAMS)]
        await pace(0)
        before, flooded, after = await pace(0), await pace(rate), await pace(0)
        for request in requests:
            request.cancel()
    median, *_, slow = (own * 1e3 for own in statistics.quantiles(refusals, n=100)[49:])
    print(f"{len(refusals)} refusals: median {median:.1f} ms, p99 {slow:.1f} ms, longest {max(refusals) * 1e3:.1f} ms")
    print(f"admitted streams' tokens/s: {before:.0f} before, {flooded:.0f} during, {after:.0f} after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rate", type=int, default=100, help="requests per second")
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for the log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    command = ekiden_command(arguments.model, "--max-requests", str(STREAMS), "--max-queue", str(QUEUE))
    with running(command, arguments.out / "overload.log") as server:
        uvloop.run(flood(server.url, arguments.rate, arguments.seconds))


if __name__ == "__main__":
    main()
