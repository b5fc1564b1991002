"""How requests with images disturb streams of text, with the three services on one GPU."""

import argparse
import asyncio
import base64
import json
import random
import statistics
import time
from pathlib import Path

import aiohttp
import orjson
import uvloop
from servers import ekiden_command, running

from ekiden.bench.client import connect
from ekiden.bench.figures import Limits
from ekiden.bench.photos import photos
from ekiden.bench.workloads import WORKLOADS

_MOST_SECONDS = 60


def question_about(file: bytes) -> bytes:
    url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return orjson.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1})


async def chat_beside_images(url: str, rate: int) -> dict[str, float]:
    """The chat workload, while new images arrive at this Poisson rate."""
    rng, waits = random.Random(rate), []
    questions = [question_about(file) for file in photos(rate * _MOST_SECONDS, WORKLOADS["photos"].image_sides, rng)]

    async def ask(http: aiohttp.ClientSession, question: bytes) -> None:
        start = time.perf_counter()
        async with http.post("/v1/chat/completions", data=question, raise_for_status=True):
            waits.append(time.perf_counter() - start)

    async with connect(url, 32_000, rate) as client, aiohttp.ClientSession(url) as http, asyncio.TaskGroup() as group:
        text = group.create_task(client.measure(WORKLOADS["chat"], Limits()))
        for question in questions:
            await asyncio.wait([text], timeout=rng.expovariate(rate))
            if text.done():
                break
            group.create_task(ask(http, question))
    images = {"images": len(waits), "image_ttft_p50_ms": round(statistics.median(waits) * 1e3)} if waits else {}
    return text.result() | images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rates", type=int, nargs="+", default=[0, 2, 8], help="images per second")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for the log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with running(ekiden_command(arguments.model), arguments.out / "images.log") as server:
        print(f"ready after {server.seconds_until_ready} s")
        for rate in arguments.rates:
            print(f"{rate} images/s:", json.dumps(uvloop.run(chat_beside_images(server.url, rate))), flush=True)
        for worker in server.workers():
            print(json.dumps(worker))


if __name__ == "__main__":
    main()
