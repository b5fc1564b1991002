"""The longest pause of one stream, while each kind of largest legal and just illegal request is sent beside it.

Unless they are real, the workers only pretend, so a pause is the router's. It exits with 1 if a request gets another
status than it should.
"""

import argparse
import asyncio
import json
import multiprocessing
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import grpc
from large_files import file_cases
from large_requests import Case, cases
from pretend import Pretence, pretending, with_vision
from servers import ekiden_command, free_port, running

from ekiden.core.checkpoint import Checkpoint

STEP_SECONDS = 0.01
_STATUS = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 413}


def watch(url: str, context: int, longest: Any) -> None:
    """Read streams for ever, in a process of its own, and raise `longest` to each pause."""
    body = {"prompt": [7], "max_tokens": context - 1, "ignore_eos": True, "stream": True, "return_token_ids": True}
    while True:
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
            last = time.monotonic()
            for _ in reply:
                longest.value, last = max(longest.value, time.monotonic() - last), time.monotonic()


async def send(server: Pretence, case: Case, body: bytes) -> int:
    if case.route.startswith("/"):
        async with aiohttp.request("POST", server.url + case.route, data=aiohttp.BytesPayload(body)) as reply:
            await asyncio.sleep(case.unread_seconds)
            async for _ in reply.content.iter_any():
                pass
            return reply.status
    async with grpc.aio.insecure_channel(server.grpc_address, [("grpc.max_receive_message_length", -1)]) as channel:
        try:
            async for _ in channel.unary_stream(f"/ekiden.v1.Inference/{case.route}")(body):
                pass
        except grpc.aio.AioRpcError as error:
            return _STATUS.get(error.code(), 500)
        return 200


async def measure(server: Pretence, chosen: list[Case], longest: Any) -> bool:
    as_expected = True
    for case in chosen:
        body = case.make_body()
        longest.value, start = 0, time.monotonic()
        statuses = set(await asyncio.gather(*(send(server, case, body) for _ in range(case.copies))))
        seconds = time.monotonic() - start
        await asyncio.sleep(10 * STEP_SECONDS)  # What it frees may take time too.
        while not longest.value:  # noqa: ASYNC110
            await asyncio.sleep(STEP_SECONDS)
        status = "/".join(map(str, statuses))
        print(
            f"{case.name:<38}{len(body) / 2**20:>6.1f}{status:>8}{seconds:>9.2f}{longest.value * 1e3:>11.0f}",
            flush=True,
        )
        as_expected &= statuses == {case.status}
    return as_expected


@contextmanager
def serving(checkpoint: Checkpoint, context: int) -> Iterator[Pretence]:
    port = free_port()
    command = ekiden_command(checkpoint.name, "--max-model-len", str(context), "--grpc-port", str(port))
    with tempfile.NamedTemporaryFile() as log, running(command, Path(log.name)) as server:
        yield Pretence(server.url, f"127.0.0.1:{port}", 0)


def run(checkpoint: Checkpoint, context: int, chosen: list[Case], is_real: bool) -> bool:
    spawn = multiprocessing.get_context("spawn")
    with serving(checkpoint, context) if is_real else pretending(checkpoint, STEP_SECONDS, context) as server:
        longest = spawn.Value("d", lock=False)
        (watcher := spawn.Process(target=watch, args=(server.url, context, longest))).start()
        try:
            while not longest.value:
                time.sleep(STEP_SECONDS)
            return asyncio.run(measure(server, chosen, longest))
        finally:
            watcher.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="pretend workers use only its config and tokenizer")
    parser.add_argument("--real", action="store_true", help="run `ekiden serve`, whose steps then count as pauses too")
    parser.add_argument("--context", type=int, default=2**17, help="the length that the worker claims to hold")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the requests to send")
    arguments = parser.parse_args()
    checkpoint, context, as_expected = Checkpoint(arguments.model), arguments.context, True
    print(f"{'request':<38}{'MiB':>6}{'status':>8}{'seconds':>9}{'pause, ms':>11}")
    with tempfile.TemporaryDirectory() as folder:
        seeing = checkpoint if arguments.real else with_vision(checkpoint, Path(folder))
        for model, known in [(checkpoint, cases), (seeing, file_cases)][: 1 + seeing.has_vision]:
            if chosen := [case for case in known(context) if any(part in case.name for part in arguments.only)]:
                as_expected &= run(model, context, chosen, arguments.real)
    sys.exit(not as_expected)


if __name__ == "__main__":
    main()
