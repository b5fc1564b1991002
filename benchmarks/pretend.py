"""A real router in front of workers that only pretend, so that what is measured is the router."""

import asyncio
import json
import math
import multiprocessing
import os
import random
import secrets
import time
from array import array
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import uvloop
from servers import free_port

from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import ROLES, Role
from ekiden.core.rpc import PROTOCOL_VERSION, make_server
from ekiden.core.sampling import Sampling, TokenLogprobs
from ekiden.decode_service.outbox import Outbox
from ekiden.kv_transfer.handoff import Received
from ekiden.protos import internal_pb2_grpc
from ekiden.protos.internal_pb2 import (
    Commands,
    Empty,
    Outputs,
    Submit,
    SupplyEvent,
    SupplyMessage,
    WorkerNews,
    WorkerStatus,
)
from ekiden.router.options import RouterOptions
from ekiden.router.process import run_router
from ekiden.scheduler.sequence import Sequence

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '_pad|>' }}{% endfor %}\n{% endfor %}assistant:"
)
# As Qwen3-VL has them.
_TOKEN_SIDE, _MOST_TOKENS, _MOST_PAIRS = 32, 16_384, 384


class PretendWorker:
    def __init__(self, role: str, checkpoint: Checkpoint, context: int, fingerprint: dict[str, str]) -> None:
        common = {"config": checkpoint.config_digest, "protocol": str(PROTOCOL_VERSION), "weights": "none"}
        self._status = WorkerStatus(
            id=f"{role}-pretend", role=role, max_model_len=context, vocab_size=checkpoint.config["vocab_size"],
            fingerprint=common | fingerprint,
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


class PretendEncoder(PretendWorker):
    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        settings = {"image processor": "none", "video processor": "none", "max image tokens": str(_MOST_TOKENS)}
        super().__init__("encoder", checkpoint, context, settings)

    async def Supply(self, messages: AsyncIterator[SupplyMessage], context: Any) -> AsyncIterator[SupplyEvent]:
        """Ask for every file before any is ready, as the pretend decode worker waits for none."""
        images = (await anext(messages := aiter(messages))).images
        yield SupplyEvent(layouts=map(_pretend_to_fit, images))
        first = (await anext(messages)).image
        for index in range(first, len(images)):
            yield SupplyEvent(image=index, send=True)
            while (await anext(messages)).continues:
                pass
        for index in reversed(range(first, len(images))):
            yield SupplyEvent(image=index, ready=True)
        async for _ in messages:
            pass


def _pretend_to_fit(image: SupplyMessage.Image) -> SupplyEvent.Layout:
    tiles = min(_MOST_PAIRS, math.ceil(image.frames / image.fps)) if image.frames else 1
    text = "".join(f"<{second} seconds>{_VIDEO}" for second in range(tiles)) if image.frames else _IMAGE
    side = min(math.isqrt(image.width * image.height) // _TOKEN_SIDE, math.isqrt(_MOST_TOKENS // tiles))
    return SupplyEvent.Layout(digest=image.key, text=text, rows=side, columns=side)


class PretendDecode(PretendWorker):
    def __init__(self, checkpoint: Checkpoint, step_seconds: float, context: int) -> None:
        super().__init__("decode", checkpoint, context, {})
        self._step_seconds = step_seconds

    async def Generate(self, commands: AsyncIterator[Commands], context: Any) -> AsyncIterator[Outputs]:
        outbox, running = Outbox(), dict[int, Sequence]()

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


def _pretend_to_prefill(submit: Submit) -> Sequence:
    def entry(alternatives: int) -> TokenLogprobs:
        return TokenLogprobs(-1.2345, dict.fromkeys(range(100, 100 + alternatives), -2.3456))

    sampling, generated = submit.sampling, len(submit.tokens) // array("I").itemsize - submit.prompt_length
    sequence = Sequence([], 0, Sampling(sampling.max_tokens - generated))
    sequence.logprobs = [entry(sampling.logprobs)] if sampling.HasField("logprobs") else []
    num_scores = (submit.prompt_length - 1) * sampling.HasField("prompt_logprobs")
    sequence.prompt_logprobs = [entry(sampling.prompt_logprobs).to_bytes()] * num_scores
    return sequence


def with_vision(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Write as much of a model that takes images and videos as a router reads, with this checkpoint's tokenizer."""
    from transformers import PreTrainedTokenizerFast  # It takes seconds, which each spawned process would pay.

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(checkpoint.require("tokenizer.json")), chat_template=_TEMPLATE
    )
    tokenizer.add_tokens([_IMAGE, _VIDEO], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = {f"{kind}_token_id": tokenizer.vocab[token] for kind, token in [("image", _IMAGE), ("video", _VIDEO)]}
    config = {"model_type": "qwen3_vl", "vision_config": {}, "vocab_size": len(tokenizer), **ids}
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(folder))


class Pretence(NamedTuple):
    url: str
    grpc_address: str
    router_pid: int


@contextmanager
def pretending(checkpoint: Checkpoint, step_seconds: float, context: int, one_core: bool = False) -> Iterator[Pretence]:
    workers: dict[Role, PretendWorker] = {"decode": PretendDecode(checkpoint, step_seconds, context)}
    if checkpoint.has_vision:
        workers["encoder"] = PretendEncoder(checkpoint, context)
    prefix, port, grpc_port = f"unix-abstract:ekiden-pretend-{secrets.token_hex(8)}-", free_port(), free_port()
    directory = {role: [prefix + role] * (role in workers) for role in ROLES}
    options = RouterOptions(checkpoint, directory, Access(), "127.0.0.1", port, grpc_port)
    spawn = multiprocessing.get_context("spawn")
    router = spawn.Process(target=_run_router, args=(options, (ready := spawn.Event()), one_core))
    others = [spawn.Process(target=_run_worker, args=(worker, role, prefix + role)) for role, worker in workers.items()]
    for process in router, *others:
        process.start()
    try:
        if not ready.wait(120):
            raise SystemExit("the router did not start")
        yield Pretence(f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}", router.pid or 0)
    finally:
        for process in router, *others:
            process.kill()


def _run_worker(worker: PretendWorker, role: Role, address: str) -> None:
    async def serve() -> None:
        server, _ = make_server(address)
        internal_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        getattr(internal_pb2_grpc, f"add_{role.title()}Servicer_to_server")(worker, server)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


def _run_router(options: RouterOptions, ready: Any, one_core: bool) -> None:
    if one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    run_router(options, ready.set)
