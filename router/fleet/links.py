"""The router's connection to one worker."""

import asyncio
from collections.abc import AsyncIterator, Set
from itertools import count
from typing import Protocol

import grpc

from ekiden.core.sampling import TokenLogprobs
from ekiden.protos.internal_pb2 import Commands, Outputs, Submit, WorkerStatus
from ekiden.protos.internal_pb2_grpc import DecodeStub, EncoderStub, WorkerStub

# Submissions are split over messages at this size, which keeps each far below gRPC's limit.
_MESSAGE_BYTES = 2**22
_LEAVE_BITS_ALONE = "protocol", "snapshots"


class Listener(Protocol):
    """Hears about one submitted sequence, until its end."""

    def on_start(self, start: Outputs.Start) -> None: ...
    def on_token(self, token: int, logprobs: TokenLogprobs | None) -> None: ...
    def on_end(self, reason: str) -> None: ...


class WorkerLink:
    def __init__(self, channel: grpc.aio.Channel, status: WorkerStatus) -> None:
        self.stub = WorkerStub(channel)
        self.id, self.died = status.id, False
        self.numerics = repr(sorted(item for item in status.fingerprint.items() if item[0] not in _LEAVE_BITS_ALONE))
        self.weights = status.fingerprint["weights"]
        self.update(status)

    def update(self, status: WorkerStatus) -> None:
        self.status = status
        self.peers: Set[str] = {link.peer for link in status.links if not link.refusal}

    def takes(self, length: int = 0) -> bool:
        return not (self.status.draining or self.status.reserved) and length <= self.status.max_model_len

    def abandon(self) -> None:
        """The worker is gone."""
        self.died = not self.status.draining


class EncoderLink(WorkerLink):
    def __init__(self, channel: grpc.aio.Channel, status: WorkerStatus) -> None:
        super().__init__(channel, status)
        self.encoder = EncoderStub(channel)
        self.image_settings = int(status.fingerprint["max image tokens"]), status.fingerprint["image processor"]
        self.load = 0  # This router's images that are being encoded there.


class DecodeLink(WorkerLink):
    """All sequences share one stream, as a stream for each would cost 20 times as much per token."""

    def __init__(self, channel: grpc.aio.Channel, status: WorkerStatus) -> None:
        super().__init__(channel, status)
        self._decode = DecodeStub(channel)
        self._ids = count(1)
        self._listeners: dict[int, Listener] = {}
        self._submits: dict[int, Submit] = {}
        self._cancels: list[int] = []
        self._acknowledged = self._gone = False
        self._unsent = asyncio.Event()

    def submit(self, submit: Submit, listener: Listener) -> int:
        submit.id = next(self._ids)
        self._listeners[submit.id], self._submits[submit.id] = listener, submit
        self._unsent.set()
        if self._gone:  # Since it was chosen.
            asyncio.get_running_loop().call_soon(self.abandon)
        return submit.id

    def cancel(self, id_: int) -> None:
        if self._listeners.pop(id_, None) and not self._submits.pop(id_, None):
            self._cancels.append(id_)
            self._unsent.set()

    async def run(self) -> None:
        async for outputs in self._decode.Generate(self._commands()):
            self._dispatch(outputs)
            self._acknowledged = True
            self._unsent.set()

    def abandon(self) -> None:
        super().abandon()
        self._gone = True
        self._unsent.set()
        listeners, self._listeners = self._listeners, {}
        for id_, listener in listeners.items():
            listener.on_end("worker_lost" if self.died and id_ not in self._submits else "handed_over")

    async def _commands(self) -> AsyncIterator[Commands]:
        # gRPC does not cancel the task that reads these when the call fails.
        while await self._unsent.wait() and not self._gone:
            commands, size = Commands(cancels=self._cancels, acknowledged=self._acknowledged), 0
            self._cancels, self._acknowledged = [], False
            while self._submits and size < _MESSAGE_BYTES:
                commands.submits.append(self._submits.pop(next(iter(self._submits))))
                size += commands.submits[-1].ByteSize()
            if not self._submits:
                self._unsent.clear()
            yield commands

    def _dispatch(self, outputs: Outputs) -> None:
        listeners = self._listeners
        for start in outputs.starts:
            if listener := listeners.get(start.id):
                listener.on_start(start)
        logprobs = {index: read_logprobs(entry) for index, entry in outputs.logprobs.items()}
        for index, (id_, token) in enumerate(zip(outputs.ids, outputs.tokens, strict=True)):
            if listener := listeners.get(id_):
                listener.on_token(token, logprobs.get(index))
        for end in outputs.ends:
            if listener := listeners.pop(end.id, None):
                listener.on_end(end.reason)


def read_logprobs(entry: Outputs.Logprobs) -> TokenLogprobs:
    return TokenLogprobs(entry.logprob, dict(zip(entry.top_ids, entry.top_logprobs, strict=True)))
