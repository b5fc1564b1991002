"""The router's connection to one worker."""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator, Callable
from itertools import count

import grpc

from ekiden.protos.internal_pb2 import Commands, Outputs, Submit, WorkerStatus
from ekiden.protos.internal_pb2_grpc import DecodeStub, EncoderStub, LenderStub, WorkerStub
from ekiden.router.placement.costs import Pace
from ekiden.router.recovery.reasons import EndReason

# Submissions are split over messages at this size, or once making them has taken this long.
_MESSAGE_BYTES, _MESSAGE_SECONDS = 2**20, 0.004
# The keys of a fingerprint that do not affect the bits of an answer.
_NON_NUMERIC_KEYS = "protocol", "snapshots"


class WorkerLink:
    def __init__(self, channel: grpc.aio.Channel, status: WorkerStatus) -> None:
        self.stub, self.lender = WorkerStub(channel), LenderStub(channel)
        self.id, self.weights = status.id, status.fingerprint["weights"]
        self.numerics = repr(sorted(item for item in status.fingerprint.items() if item[0] not in _NON_NUMERIC_KEYS))
        self.shared_device, self.pace = status.shared_device, Pace()
        # Workers pair if these are equal.
        self._kv_terms, self._embedding_terms = (
            sys.intern(repr(sorted(terms.items()))) for terms in (status.fingerprint, status.embedding_fingerprint)
        )
        self.gone = self.died = False
        self.load_at_death = math.inf  # How many of this router's sequences or prompts it had. Unknown for prefill.
        self.update(status)

    def update(self, status: WorkerStatus) -> None:
        self.status = status
        self._unreachable = {link.peer for link in status.links if link.refusal}
        self._rates = {link.peer: link.bytes_per_second for link in status.links if link.recent}

    def can_borrow_from(self, lender: "WorkerLink") -> bool:
        return self.is_like(lender) and lender.id not in self._unreachable

    def is_like(self, lender: "WorkerLink") -> bool:
        if isinstance(lender, EncoderLink):
            return self._embedding_terms == lender._embedding_terms
        return self._kv_terms == lender._kv_terms

    def block_seconds(self, lender: str) -> float:
        return self.status.block_bytes / self._rates[lender] if lender in self._rates else 0.0

    def takes(self, length: int = 0) -> bool:
        """Whether the worker accepts new work of this many tokens."""
        return not self.status.draining and length <= self.status.max_model_len

    def abandon(self) -> None:
        """Note that the worker is gone. Unless it was draining, it has died."""
        self.gone, self.died = True, not self.status.draining


class EncoderLink(WorkerLink):
    def __init__(self, channel: grpc.aio.Channel, status: WorkerStatus) -> None:
        super().__init__(channel, status)
        self.encoder = EncoderStub(channel)
        processors = f"{status.fingerprint['image processor']}, {status.fingerprint['video processor']}"
        self.image_settings = int(status.fingerprint["max image tokens"]), processors
        self.prompts = self.load = 0  # This router's that are offered there, and their new images.

    def abandon(self) -> None:
        super().abandon()
        self.load_at_death = self.prompts


class TokenStream:
    """Buffers a decode worker's outputs for one submitted sequence until they are read."""

    def __init__(self, id_: int) -> None:
        self.id = id_
        self.start: Outputs.Start | None = None
        self.tokens: list[int] = []
        self.logprobs: list[bytes] = []
        self.end: EndReason | None = None
        self.updated = asyncio.Event()

    async def wait(self) -> None:
        await self.updated.wait()
        self.updated.clear()

    def close(self, reason: EndReason) -> None:
        self.end = reason
        self.updated.set()


class DecodeLink(WorkerLink):
    """Multiplexes all sequences over one gRPC stream, as a call for each would cost 20 times as much per token."""

    def __init__(self, channel: grpc.aio.Channel, status: WorkerStatus) -> None:
        super().__init__(channel, status)
        self._decode = DecodeStub(channel)
        self._ids = count(1)
        self._streams: dict[int, TokenStream] = {}
        self._unsent_submits: dict[int, Callable[[], Submit]] = {}
        self._unsent_cancels: list[int] = []
        self._acknowledged = False
        self._has_commands = asyncio.Event()

    def submit(self, make_message: Callable[[], Submit]) -> TokenStream:
        """Queue a sequence. Its message is made only when it is sent, as each choice's has the whole prompt."""
        stream = TokenStream(next(self._ids))
        if self.gone:  # It has left since placement chose it.
            stream.close(EndReason.HANDED_OVER)
        else:
            self._streams[stream.id], self._unsent_submits[stream.id] = stream, make_message
            self._has_commands.set()
        return stream

    def cancel(self, stream: TokenStream) -> None:
        """Stop the sequence, unless it has ended."""
        if self._streams.pop(stream.id, None) and not self._unsent_submits.pop(stream.id, None):
            self._unsent_cancels.append(stream.id)
            self._has_commands.set()

    async def run(self) -> None:
        async for outputs in self._decode.Generate(self._commands()):
            self._dispatch(outputs)
            self._acknowledged = True
            self._has_commands.set()

    def abandon(self) -> None:
        super().abandon()
        self._has_commands.set()
        streams, self._streams = self._streams, {}
        self.load_at_death = len(streams.keys() - self._unsent_submits.keys())
        for id_, stream in streams.items():
            was_lost = self.died and id_ not in self._unsent_submits
            stream.close(EndReason.WORKER_LOST if was_lost else EndReason.HANDED_OVER)

    async def _commands(self) -> AsyncIterator[Commands]:
        # gRPC does not cancel the task that reads these when the call fails.
        while await self._has_commands.wait() and not self.gone:
            commands, size = Commands(cancels=self._unsent_cancels, acknowledged=self._acknowledged), 0
            self._unsent_cancels, self._acknowledged = [], False
            due = time.monotonic() + _MESSAGE_SECONDS
            while self._unsent_submits and (not size or (size < _MESSAGE_BYTES and time.monotonic() < due)):
                commands.submits.append(self._unsent_submits.pop(id_ := next(iter(self._unsent_submits)))())
                commands.submits[-1].id = id_
                size += commands.submits[-1].ByteSize()
            if not self._unsent_submits:
                self._has_commands.clear()
            yield commands

    def _dispatch(self, outputs: Outputs) -> None:
        streams = self._streams
        for start in outputs.starts:
            if stream := streams.get(start.id):
                stream.start = start
        logprobs = dict(outputs.logprobs)
        for index, (id_, token) in enumerate(zip(outputs.ids, outputs.tokens, strict=True)):
            if stream := streams.get(id_):
                stream.tokens.append(token)
                if index in logprobs:
                    stream.logprobs.append(logprobs[index])
                stream.updated.set()
        for end in outputs.ends:
            if stream := streams.pop(end.id, None):
                stream.close(EndReason(end.reason))
