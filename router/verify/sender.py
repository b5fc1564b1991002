"""Sends one request to named workers. It never places or resubmits, so no fallback can stand in for a path."""

import asyncio
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import grpc

from ekiden.core.errors import ContextLengthError, EkidenError
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.kv_transfer import lease
from ekiden.protos import internal_pb2
from ekiden.protos.internal_pb2 import Holder, LeaseMessage, Submit, Trace
from ekiden.router.context import RequestContext
from ekiden.router.fleet.links import DecodeLink, EncoderLink, WorkerLink
from ekiden.router.inputs.encoders import Encoders
from ekiden.router.inputs.image_loader import ImageLoader
from ekiden.router.provenance import Provenance
from ekiden.router.record import RequestRecord
from ekiden.router.recovery.reasons import EndReason
from ekiden.router.request import Request
from ekiden.router.router import Router
from ekiden.router.verify.probes import Answer, Probe

LAST_PRIORITY = 2**31 - 1  # Every client's request is admitted before these, and preempted after them.


class PathError(EkidenError):
    """The path gave no answer."""


class MissedError(PathError):
    """The request did not take its path, for a reason that other traffic may cause: an eviction or a preemption."""


class Sent(NamedTuple):
    answer: Answer
    cached_tokens: int  # At decode or at prefill, whichever had more.
    was_handed_off: bool
    was_encoded: bool = False


class Sender:
    def __init__(self, router: Router, trace: Trace) -> None:
        self._router, self._trace = router, trace

    async def generate(
        self,
        probe: Probe,
        salt: str,
        decode: DecodeLink,
        prefill: WorkerLink | None = None,
        holder: WorkerLink | None = None,
    ) -> Sent:
        with self._tracked(decode, prefill, holder) as record:
            submit = Submit(cache_salt=salt, holder=_holder(holder, probe), trace=record.span.trace)
            return await _submit(submit, probe, probe.tokens, decode, prefill)

    async def generate_with_image(
        self,
        probe: Probe,
        salt: str,
        decode: DecodeLink,
        prefill: WorkerLink | None,
        encoder: EncoderLink,
        image_salt: str,
    ) -> Sent:
        """The image has a salt of its own, so that it can be cached while the prompt's KV cache is not."""
        assert probe.conversation
        router, request = self._router, Request("", [probe.conversation])
        loader = ImageLoader(router.tokenizer, Encoders(router.fleet, only=encoder), (), router.metrics)
        with self._tracked(decode, prefill) as record:
            prepared, _ = await router.prepare(lambda _: (request, None), lambda _: asyncio.sleep(0, b""), record)
            context = RequestContext(image_salt, LAST_PRIORITY, 0, record, Provenance(""))
            async with loader.open(prepared.prompts[0], context) as (tokens, images):
                assert images
                await images.encode_from(0)
                submit = Submit(cache_salt=salt, trace=record.span.trace)
                submit.MergeFromString(images.submit_part)
                sent = await _submit(submit, probe, tokens, decode, prefill)
            return sent._replace(was_encoded=encoder.id in record.workers)  # It has asked for the file.

    async def compute(self, probe: Probe, salt: str, worker: WorkerLink, holder: WorkerLink | None = None) -> int:
        """Leave the prompt in this worker's prefix cache and no other. Returns how many tokens it did not compute."""
        if isinstance(worker, DecodeLink):
            one_token = probe._replace(sampling=probe.sampling._replace(max_tokens=1))
            return (await self.generate(one_token, salt, worker, holder=holder)).cached_tokens
        with self._tracked(worker, holder) as record:
            prompt = LeaseMessage.Prompt(
                tokens=probe.tokens, cache_salt=salt, priority=LAST_PRIORITY, holder=_holder(holder, probe)
            )
            return await _lease_nothing(
                worker, LeaseMessage.Open(lender=worker.id, prompt=prompt, trace=record.span.trace)
            )

    @contextmanager
    def _tracked(self, *workers: WorkerLink | None) -> Iterator[RequestRecord]:
        with self._router.track("verify", self._trace) as record:
            record.workers |= {worker.id: None for worker in workers if worker}
            yield record


def _holder(holder: WorkerLink | None, probe: Probe) -> Holder | None:
    return Holder(id=holder.id, address=holder.status.address, tokens=len(probe.tokens)) if holder else None


async def _submit(
    submit: Submit, probe: Probe, tokens: "array[int]", decode: DecodeLink, prefill: WorkerLink | None
) -> Sent:
    context = min(worker.status.max_model_len for worker in (decode, prefill) if worker)
    if len(tokens) + probe.sampling.max_tokens > context:  # Workers trust their router in this.
        raise ContextLengthError("prompt", context, len(tokens), probe.sampling.max_tokens)
    submit.tokens, submit.prompt_length, submit.priority = tokens.tobytes(), len(tokens), LAST_PRIORITY
    submit.sampling.CopyFrom(internal_pb2.Sampling(**probe.sampling._asdict() | {"logit_bias": None}))
    if prefill:
        submit.prefill, submit.prefill_address, submit.must_hand_off = prefill.id, prefill.status.address, True
    else:
        submit.local_reason = "verify"
    stream = decode.submit(lambda: submit)
    try:
        while not stream.end:
            await stream.wait()
    finally:
        decode.cancel(stream)
    if stream.end is not EndReason.LENGTH or not stream.start:
        raise (MissedError if stream.end is EndReason.PREEMPTED else PathError)(f"{decode.id} ended it as {stream.end}")
    answer = Answer(tuple(stream.tokens), tuple(stream.logprobs))
    return Sent(answer, stream.start.cached_tokens, stream.start.transfer_seconds > 0)


async def _lease_nothing(prefill: WorkerLink, opening: LeaseMessage.Open) -> int:
    """Have prefill compute a prompt of which no block is read. Returns how many of its tokens were cached."""
    release = asyncio.Event()
    try:
        call = prefill.lender.Lease(lease.keep(opening, release))
        try:
            async for event in call:
                if event.HasField("confirmation"):
                    return event.confirmation.cached_tokens
                release.set()
        finally:
            call.cancel()
    except grpc.aio.AioRpcError as error:
        raise PathError(f"{prefill.id} ended it: {error.details()}") from None
    except (asyncio.CancelledError, grpc.aio.UsageError):  # The second means that its channel has been closed.
        if not cancelled_by_grpc():
            raise
    raise PathError(f"the call to {prefill.id} broke")
