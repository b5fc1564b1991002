"""What a router on one core streams to 256 clients, in front of a decode worker that only pretends.

A router that lags sends several tokens in a chunk. Offer few enough to see the cost of a chunk for every token.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import psutil
import uvloop
from servers import Server, free_port, measure

from ekiden.bench.workloads import Workload
from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.rpc import PROTOCOL_VERSION, make_server
from ekiden.core.sampling import Sampling
from ekiden.decode_service.outbox import Outbox
from ekiden.kv_transfer.handoff import Received
from ekiden.protos import internal_pb2_grpc
from ekiden.protos.internal_pb2 import Commands, Empty, Outputs, WorkerNews, WorkerStatus
from ekiden.router.options import RouterOptions
from ekiden.router.process import run_router
from ekiden.scheduler.sequence import Sequence

CLIENTS = 256


class PretendDecode:
    def __init__(self, checkpoint: Checkpoint, offered: int) -> None:
        self._step_seconds = CLIENTS / offered
        self._status = WorkerStatus(
            id="decode-pretend", role="decode", max_model_len=2**20, vocab_size=checkpoint.config["vocab_size"],
            fingerprint={"config": checkpoint.config_digest, "protocol": str(PROTOCOL_VERSION)},
        )  # fmt: skip

    async def Describe(self, request: Empty, context: Any) -> WorkerStatus:
        return self._status

    async def Watch(self, request: Empty, context: Any) -> AsyncIterator[WorkerNews]:
        yield WorkerNews(status=self._status)
        while True:
            await asyncio.sleep(0.5)
            yield WorkerNews()

    async def Quarantine(self, messages: Any, context: Any) -> None:
        """It never dies, so nothing is tried on it."""

    async def Generate(self, commands: AsyncIterator[Commands], context: Any) -> AsyncIterator[Outputs]:
        outbox, running = Outbox(), dict[int, Sequence]()

        async def accept() -> None:
            async for batch in commands:
                if batch.acknowledged:
                    outbox.acknowledged.set()
                for submit in batch.submits:
                    running[submit.id] = Sequence([], 0, Sampling(submit.sampling.max_tokens))

        async def step() -> None:
            due = time.monotonic()
            while True:
                due += self._step_seconds
                await asyncio.sleep(due - time.monotonic())
                tokens = random.choices(range(1000, self._status.vocab_size), k=len(running))
                for (id_, sequence), token in zip(list(running.items()), tokens, strict=True):
                    sequence.tokens.append(token)
                    if len(sequence.tokens) == 1:
                        outbox.start(id_, sequence, Received())
                    outbox.tokens(id_, sequence, len(sequence.tokens) - 1)
                    if not sequence.num_new_tokens:
                        outbox.end(id_, "length")
                        del running[id_]

        work = asyncio.gather(accept(), step())
        while not work.done():
            yield await outbox.take()


def run_worker(worker: PretendDecode, address: str) -> None:
    async def serve() -> None:
        server, _ = make_server(address)
        internal_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        internal_pb2_grpc.add_DecodeServicer_to_server(worker, server)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


def run_on_one_core(options: RouterOptions, ready: Any) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    run_router(options, ready.set)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its config and tokenizer are used")
    parser.add_argument("--offered", type=int, default=80_000, help="tokens that the worker makes per second")
    arguments = parser.parse_args()
    checkpoint, port = Checkpoint(arguments.model), free_port()
    streams = Workload(CLIENTS, CLIENTS, prompt_tokens=128, output_tokens=arguments.offered * 10 // CLIENTS)
    address = f"unix-abstract:ekiden-pretend-{secrets.token_hex(8)}"
    options = RouterOptions(checkpoint, {"prefill": [], "decode": [address]}, Access(), "127.0.0.1", port, 0)

    processes = multiprocessing.get_context("spawn")
    ready = processes.Event()
    router = processes.Process(target=run_on_one_core, args=(options, ready), daemon=True)
    router.start()
    processes.Process(
        target=run_worker, args=(PretendDecode(checkpoint, arguments.offered), address), daemon=True
    ).start()
    if not ready.wait(30):
        raise SystemExit("the router did not start")
    clock = psutil.Process(router.pid).cpu_times
    before = sum(clock()[:2])
    figures = measure(Server(f"http://127.0.0.1:{port}", 0), streams, seed=0)
    seconds = sum(clock()[:2]) - before
    print(f"{streams.requests * streams.output_tokens / seconds:,.0f} tokens per CPU second; the clients saw {figures}")
    router.kill()


if __name__ == "__main__":
    main()
