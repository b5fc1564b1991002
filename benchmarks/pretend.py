"""A real router in front of a decode worker that only pretends, so that what is measured is the router."""

import asyncio
import multiprocessing
import os
import random
import secrets
import time
from array import array
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import uvloop
from servers import free_port

from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.rpc import PROTOCOL_VERSION, make_server
from ekiden.core.sampling import Sampling, TokenLogprobs
from ekiden.decode_service.outbox import Outbox
from ekiden.kv_transfer.handoff import Received
from ekiden.protos import internal_pb2_grpc
from ekiden.protos.internal_pb2 import Commands, Empty, Outputs, Submit, WorkerNews, WorkerStatus
from ekiden.router.options import RouterOptions
from ekiden.router.process import run_router
from ekiden.scheduler.sequence import Sequence


class PretendDecode:
    def __init__(self, checkpoint: Checkpoint, step_seconds: float, context: int) -> None:
        self._step_seconds = step_seconds
        fingerprint = {"config": checkpoint.config_digest, "protocol": str(PROTOCOL_VERSION), "weights": "none"}
        self._status = WorkerStatus(
            id="decode-pretend", role="decode", max_model_len=context, vocab_size=checkpoint.config["vocab_size"],
            fingerprint=fingerprint,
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
        outbox, running = Outbox(), dict[int, tuple[Sequence, Received]]()

        async def accept() -> None:
            async for batch in commands:
                if batch.acknowledged:
                    outbox.acknowledged.set()
                running.update((submit.id, _pretend_to_prefill(submit)) for submit in batch.submits)
                for id_ in batch.cancels:
                    running.pop(id_, None)

        async def step() -> None:
            due, vocabulary = time.monotonic(), range(self._status.vocab_size // 32, self._status.vocab_size)
            while True:
                due += self._step_seconds
                await asyncio.sleep(due - time.monotonic())
                tokens = random.choices(vocabulary, k=len(running))
                for (id_, (sequence, received)), token in zip(list(running.items()), tokens, strict=True):
                    sequence.tokens.append(token)
                    if len(sequence.tokens) == 1:
                        outbox.start(id_, sequence, received)
                    outbox.tokens(id_, sequence, len(sequence.tokens) - 1)
                    if not sequence.num_new_tokens:
                        outbox.end(id_, "length")
                        del running[id_]

        work = asyncio.gather(accept(), step())
        while not work.done():
            yield await outbox.take()


def _pretend_to_prefill(submit: Submit) -> tuple[Sequence, Received]:
    def entry(alternatives: int) -> TokenLogprobs:
        return TokenLogprobs(-1.2345, dict.fromkeys(range(100, 100 + alternatives), -2.3456))

    sampling, generated = submit.sampling, len(submit.tokens) // array("I").itemsize - submit.prompt_length
    sequence = Sequence([], 0, Sampling(sampling.max_tokens - generated))
    sequence.logprobs = [entry(sampling.logprobs)] if sampling.HasField("logprobs") else []
    num_scores = (submit.prompt_length - 1) * sampling.HasField("prompt_logprobs")
    return sequence, Received(scores=[entry(sampling.prompt_logprobs).to_bytes()] * num_scores)


class Pretence(NamedTuple):
    url: str
    grpc_address: str
    router_pid: int


@contextmanager
def pretending(checkpoint: Checkpoint, step_seconds: float, context: int, one_core: bool = False) -> Iterator[Pretence]:
    address, port, grpc_port = f"unix-abstract:ekiden-pretend-{secrets.token_hex(8)}", free_port(), free_port()
    options = RouterOptions(checkpoint, {"prefill": [], "decode": [address]}, Access(), "127.0.0.1", port, grpc_port)
    spawn = multiprocessing.get_context("spawn")
    router = spawn.Process(target=_run_router, args=(options, (ready := spawn.Event()), one_core))
    worker = spawn.Process(target=_run_worker, args=(PretendDecode(checkpoint, step_seconds, context), address))
    router.start()
    worker.start()
    try:
        if not ready.wait(120):
            raise SystemExit("the router did not start")
        yield Pretence(f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}", router.pid or 0)
    finally:
        router.kill()
        worker.kill()


def _run_worker(worker: PretendDecode, address: str) -> None:
    async def serve() -> None:
        server, _ = make_server(address)
        internal_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        internal_pb2_grpc.add_DecodeServicer_to_server(worker, server)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


def _run_router(options: RouterOptions, ready: Any, one_core: bool) -> None:
    if one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    run_router(options, ready.set)
