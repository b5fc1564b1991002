"""The decode service: it pulls a prompt's KV cache, computes its last token, and does all the sampling."""

import asyncio
import logging
import math
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial

import grpc

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import PromptImage
from ekiden.core.rpc import begin_reply
from ekiden.core.sampling import Bans, Sampling
from ekiden.core.tracing import Span, about
from ekiden.decode_service.grammars import follow_grammar
from ekiden.decode_service.outbox import Outbox
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.handoff import Handoff, LenderDrainingError, NonFiniteScoresError, Received, SlowLinkError
from ekiden.kv_transfer.transport import TransferError
from ekiden.protos.internal_pb2 import Commands, Holder, LeaseMessage, Submit, Trace, WorkerStatus
from ekiden.protos.internal_pb2_grpc import add_DecodeServicer_to_server
from ekiden.scheduler.sequence import Sequence, State, decode_load
from ekiden.worker.engine_worker import EngineWorker
from ekiden.worker.worker import Context

log = logging.getLogger(__name__)

# Reading a longer prompt takes long enough that steps must get their turn before the next is read.
_YIELD_TOKENS = 4096


class DecodeService(EngineWorker):
    role = "decode"

    def __init__(self, checkpoint: Checkpoint, engine: Engine, weights_digest: str) -> None:
        super().__init__(checkpoint, engine, weights_digest)
        self._layout = engine.plan.budget.layout
        self._counts = Counter(
            handoffs=0, handoffs_failed=0, blocks_received=0, non_finite_sequences=0, masks_made_ahead=0
        )
        self._local_prefills = Counter(short=0, cheaper=0, no_prefill_worker=0, handoffs_failed=0, slow_link=0, alone=0)
        self._handoff_seconds = 0.0

    @property
    def load_blocks(self) -> int:
        return sum(decode_load(len(seq.tokens), self._layout.page_tokens) for seq in self.engine.scheduler.sequences)

    def add_to(self, server: grpc.aio.Server) -> None:
        super().add_to(server)
        add_DecodeServicer_to_server(self, server)

    def status(self) -> WorkerStatus:
        status = super().status()
        decode_status = WorkerStatus(
            counts=self._counts,
            local_prefills=self._local_prefills,
            handoff_seconds=self._handoff_seconds,
            prefix_cache=self.engine.plan.prefix_cache,
        )
        status.MergeFrom(decode_status)
        return status

    async def Generate(self, commands: AsyncIterator[Commands], context: Context) -> None:
        """Serve one router's stream of submissions and cancellations. When it ends, its sequences are cancelled."""
        outbox = Outbox()
        active: dict[int, tuple[Sequence, asyncio.Task[None]]] = {}

        async def report() -> None:
            while True:
                await context.write(await outbox.take())

        def forget(id_: int, _: object) -> None:
            del active[id_]

        await begin_reply(context)
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(report())
            async for batch in commands:
                if batch.acknowledged:
                    outbox.acknowledged.set()
                for submit in batch.submits:
                    sequence = _to_sequence(submit, active[submit.sibling][0] if submit.sibling in active else None)
                    task = group.create_task(self._admit(submit, sequence, outbox))
                    task.add_done_callback(partial(forget, submit.id))
                    active[submit.id] = sequence, task
                    if len(sequence.tokens) > _YIELD_TOKENS:
                        await asyncio.sleep(0)
                for id_ in active.keys() & batch.cancels:
                    active[id_][1].cancel()
            for task in reporting, *(task for _, task in active.values()):
                task.cancel()

    async def _admit(self, submit: Submit, sequence: Sequence, outbox: Outbox) -> None:
        """Serve the sequence under the admission gate. If the worker drains, hand it back to the router."""
        task, handed_over = asyncio.current_task(), self.gate.draining and not submit.replaces

        def hand_over(urgent: bool) -> None:
            nonlocal handed_over
            if task and (urgent or sequence.state is State.WAITING):
                handed_over = task.cancel()

        try:
            if not handed_over:
                with self.gate.admit(hand_over), self.tracer.span("decode", submit.trace) as span:
                    num_given = len(sequence.tokens)
                    span.attributes |= {"choice": submit.sampling.choice, "given_tokens": num_given}
                    await self._serve(submit, sequence, outbox, span)
                    num_generated = len(sequence.tokens) - num_given
                    span.attributes |= {"cached_tokens": sequence.cached, "made_tokens": num_generated}
        finally:
            self.loop.remove(sequence)  # Also if the scheduler never had it, or its siblings would wait for ever.
            if handed_over:  # Only now, so that no token follows.
                outbox.end(submit.id, "handed_over")

    async def _serve(self, submit: Submit, sequence: Sequence, outbox: Outbox, span: Span) -> None:
        """Run one sequence: queue, KV hand-off or local prefill, then decoding. The router does all retries."""
        num_reported = num_submitted = len(sequence.tokens)
        received = Received()

        def report() -> None:
            nonlocal num_reported
            if len(sequence.tokens) > num_reported:
                if num_reported == num_submitted:
                    span.note("first token")
                    outbox.start(submit.id, sequence, received)
                outbox.tokens(submit.id, sequence, num_reported)
                num_reported = len(sequence.tokens)
            if sequence.end_reason == "non_finite":
                self._note_non_finite(num_reported, span.trace)
            if sequence.end_reason:
                outbox.end(submit.id, sequence.end_reason)

        async with AsyncExitStack() as stack:
            if submit.sampling.grammar and not await self._open_matchers(sequence, stack):
                outbox.end(submit.id, "grammar_unusable")
                return
            if sequence.matcher_id in self.engine.matchers.suspects:
                self.loop.hold_back(sequence, len(sequence.tokens))  # Its first mask is made.
            holder = self._holder_to_ask(submit, sequence)
            await stack.enter_async_context(self.puller.pulling(sequence, holder, span.trace))
            stack.enter_context(self.loop.hold(sequence, report))
            await self.loop.until(sequence, lambda: sequence.state is not State.WAITING)
            span.note("admitted")
            admitted = time.monotonic()
            if sequence.state is State.RECEIVING:
                if not (handed := await self._receive(submit, sequence, outbox, span.trace)):
                    return
                spent = handed.computing_seconds + handed.seconds_since_computed
                received = handed._replace(queue_seconds=max(0.0, time.monotonic() - admitted - spent))
            elif not sequence.forked:
                short = num_submitted - 1 - sequence.cached < self._layout.page_tokens
                reason = "cheaper" if submit.prefill else submit.local_reason or "no_prefill_worker"
                self._local_prefills["short" if short else reason] += 1
                if self.embeddings and sequence.images:
                    try:
                        await self.embeddings.feed(sequence, span.trace)
                    except TransferError:
                        outbox.end(submit.id, "handoff_failed")
                        return
            if submit.sampling.grammar:
                await follow_grammar(sequence, self.engine.matchers, self.loop, self._counts)
            await self.loop.until(sequence, lambda: sequence.state is State.ENDED)

    async def _open_matchers(self, sequence: Sequence, stack: AsyncExitStack) -> bool:
        """Have every rank compile the sequence's grammar. Returns whether that worked."""
        try:
            await asyncio.wrap_future(stack.enter_context(self.engine.matchers.open(sequence)))
        except InvalidRequestError as error:  # The router has compiled it, so the fault is this worker's.
            problem = error.problem if error.field == "model" else "llguidance differs from the router's"
            log.error("a grammar cannot be used: %s", problem)
            return False
        return True

    def _holder_to_ask(self, submit: Submit, sequence: Sequence) -> Holder:
        """The router's holder, unless a sibling or a hand-off will bring the prefix."""
        hands_off = self.engine.scheduler.kv_cache.hands_off(sequence, submit.holder.tokens)
        hands_off |= submit.holder.id == submit.prefill and not sequence.local_tokens
        return Holder() if sequence.sibling or hands_off else submit.holder

    async def _receive(self, submit: Submit, sequence: Sequence, outbox: Outbox, trace: Trace) -> Received | None:
        """Do the KV hand-off: pull the blocks that the sequence lacks from its prefill worker.

        Returns None after telling the router of a failure, and only once no read can still write to the blocks.
        """
        first_blocks, targets = self.engine.scheduler.kv_cache.missing_blocks(sequence)
        opening = LeaseMessage.Open(
            lender=submit.prefill,
            first_blocks=first_blocks,
            blocks=sum(map(len, targets)),
            prompt=self._to_prompt(submit, sequence),
            trace=trace,
        )
        patience = math.inf if submit.must_hand_off else self.engine.pace.patience(sequence.reusable - sequence.cached)
        async with AsyncExitStack() as reading:  # A failure is reported at once, while a stalled read has yet to end.
            try:
                with self.loop.receiving(sequence):
                    link = await reading.enter_async_context(self.peers.use(submit.prefill, submit.prefill_address))
                    handoff = await reading.enter_async_context(Handoff(link, patience))
                    zeroed = partial(self.loop.until, sequence, lambda: sequence.zeroed)
                    received = await handoff.pull(opening, targets, zeroed)
            except TransferError as error:
                outbox.end(submit.id, self._explain(error, submit, trace))
                return None
        self.loop.received(sequence, received.cached_tokens, received.scores)
        self._counts.update(handoffs=1, blocks_received=len(targets[0]))
        self._handoff_seconds += received.seconds_since_computed
        return received

    def _to_prompt(self, submit: Submit, sequence: Sequence) -> LeaseMessage.Prompt:
        own = Holder(id=self.id, address=self.address, tokens=sequence.cached)
        is_best = sequence.cached >= submit.holder.tokens or submit.holder.id == submit.prefill
        return LeaseMessage.Prompt(
            tokens=sequence.tokens,
            cache_salt=sequence.cache_salt,
            age_seconds=time.monotonic() - sequence.arrival,
            images=submit.images,
            priority=submit.priority,
            holder=own if is_best else submit.holder,
            top_scores=sequence.top_scores,
        )

    def _explain(self, error: TransferError, submit: Submit, trace: Trace) -> str:
        """The reason that the router is given for a hand-off's end."""
        if isinstance(error, NonFiniteScoresError):
            self._note_non_finite(submit.prompt_length, trace)
            return "non_finite"
        if isinstance(error, SlowLinkError):
            log.warning("a prompt is computed here, as %s", error, extra=about(trace))
            return "slow_link"
        if isinstance(error, LenderDrainingError) or submit.prefill in self.peers.drained:
            return "handed_over"
        log.warning("a hand-off from %s failed: %s", submit.prefill, error, extra=about(trace))
        self._counts["handoffs_failed"] += 1
        return "handoff_failed"

    def _note_non_finite(self, num_tokens: int, trace: Trace) -> None:
        self._counts["non_finite_sequences"] += 1
        log.error("a sequence's logits are not finite, within %d tokens", num_tokens, extra=about(trace))


def _to_sequence(submit: Submit, sibling: Sequence | None) -> Sequence:
    proto = submit.sampling
    bad_words = tuple(tuple(word.tokens) for word in proto.bans.bad_words)
    sampling = Sampling(*(getattr(proto, name) for name in Sampling._fields))._replace(
        stop_token_ids=tuple(proto.stop_token_ids),
        logprobs=proto.logprobs if proto.HasField("logprobs") else None,
        prompt_logprobs=proto.prompt_logprobs if proto.HasField("prompt_logprobs") else None,
        logit_bias=tuple(proto.logit_bias.items()),
        bans=Bans(proto.bans.bitmask, bad_words) if proto.HasField("bans") else None,
    )
    return Sequence(
        array("I", submit.tokens).tolist(),
        submit.prompt_length,
        sampling,
        submit.cache_salt,
        arrival=time.monotonic() - submit.age_seconds,
        may_receive=bool(submit.prefill),
        local_tokens=submit.local_tokens if submit.prefill else math.inf,
        sibling=sibling,
        images=tuple(map(PromptImage.from_proto, submit.images)),
        priority=submit.priority,
    )
