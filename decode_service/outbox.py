"""Batches the outputs for one router, so that a step costs one message and not one for each token."""

import asyncio

from ekiden.core.sampling import TokenLogprobs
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

    def start(self, id_: int, sequence: Sequence, prefill_seconds: float = 0.0, transfer_seconds: float = 0.0) -> None:
        """Queue a sequence's cache hits, timings and prompt logprobs. Call it before its first tokens."""
        self._outputs.starts.add(
            id=id_,
            cached_tokens=sequence.cached,
            prefill_seconds=prefill_seconds,
            transfer_seconds=transfer_seconds,
            prompt_logprobs=map(_to_proto, sequence.prompt_logprobs),
        )

    def end(self, id_: int, reason: str) -> None:
        self._outputs.ends.add(id=id_, reason=reason)
        self._filled.set()

    def tokens(self, id_: int, sequence: Sequence, start: int) -> None:
        """Queue the sequence's tokens from position `start` on."""
        outputs = self._outputs
        for index in range(start - len(sequence.tokens), 0):
            if sequence.logprobs:
                outputs.logprobs[len(outputs.ids)].CopyFrom(_to_proto(sequence.logprobs[index]))
            outputs.ids.append(id_)
            outputs.tokens.append(sequence.tokens[index])
        self._filled.set()


def _to_proto(entry: TokenLogprobs) -> Outputs.Logprobs:
    return Outputs.Logprobs(logprob=entry.logprob, top_ids=entry.top.keys(), top_logprobs=entry.top.values())
