"""Batches the outputs for one router, so that a step costs one message and not one for each token."""

import asyncio
import time

from ekiden.kv_transfer.handoff import Received
from ekiden.protos.internal_pb2 import Outputs
from ekiden.scheduler.sequence import Sequence


class Outbox:
    def __init__(self) -> None:
        self._outputs = Outputs()
        self._filled = asyncio.Event()
        self.acknowledged = asyncio.Event()
        self.acknowledged.set()

    async def take(self) -> Outputs:
        """Return the pending outputs, once there are any and the router has acknowledged the previous message."""
        await self.acknowledged.wait()
        await self._filled.wait()
        self.acknowledged.clear()
        self._filled.clear()
        outputs, self._outputs = self._outputs, Outputs()
        return outputs

    def start(self, id_: int, sequence: Sequence, received: Received) -> None:
        """Queue a sequence's cache hits, timings and prompt logprobs. Call it before its first tokens."""
        self._outputs.starts.add(
            id=id_,
            cached_tokens=sequence.cached,
            prefill_seconds=received.computing_seconds + time.monotonic() - sequence.started,
            transfer_seconds=received.seconds_since_computed,
            prefill_queue_seconds=received.queue_seconds,
            prompt_logprobs=sequence.prompt_logprobs,
        )

    def end(self, id_: int, reason: str) -> None:
        self._outputs.ends.add(id=id_, reason=reason)
        self._filled.set()

    def tokens(self, id_: int, sequence: Sequence, start: int) -> None:
        """Queue the sequence's tokens from position `start` on."""
        outputs = self._outputs
        for index in range(start - len(sequence.tokens), 0):
            if sequence.logprobs:
                outputs.logprobs[len(outputs.ids)] = sequence.logprobs[index].to_bytes()
            outputs.ids.append(id_)
            outputs.tokens.append(sequence.tokens[index])
        self._filled.set()
