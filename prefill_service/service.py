"""The prefill service: it computes a prompt's KV cache, and lends it to decode. It never samples a token."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from ekiden.core.images import PromptImage
from ekiden.kv_transfer.handoff import NonFiniteScoresError
from ekiden.kv_transfer.transport import TransferError
from ekiden.protos.internal_pb2 import LeaseEvent, LeaseMessage, WorkerStatus
from ekiden.scheduler.sequence import Sequence, State
from ekiden.worker.engine_worker import EngineWorker
from ekiden.worker.lender import Loan, Offer


class PrefillService(EngineWorker):
    role = "prefill"

    @property
    def load_blocks(self) -> int:
        return self.engine.plan.budget.layout.blocks_for(self.engine.scheduler.queued_tokens)

    def status(self) -> WorkerStatus:
        status = super().status()
        status.prefix_cache = self.engine.plan.prefix_cache
        return status

    def lend(self, opening: LeaseMessage.Open, offer: Offer) -> AbstractAsyncContextManager[Loan]:  # type: ignore[override]
        return self._hand_off(opening, offer) if opening.HasField("prompt") else super().lend(opening, offer)

    @asynccontextmanager
    async def _hand_off(self, opening: LeaseMessage.Open, offer: Offer) -> AsyncIterator[Loan]:
        """Schedule the prompt, offer its blocks for the KV hand-off, and hold them during the `with`."""
        prompt = opening.prompt
        if len(prompt.tokens) > self.engine.plan.max_model_len:
            raise TransferError("the prompt does not fit into this worker's pool")
        sequence = Sequence(
            list(prompt.tokens),
            len(prompt.tokens) - 1,
            cache_tokens=len(prompt.tokens) - 1,
            cache_salt=prompt.cache_salt,
            arrival=time.monotonic() - prompt.age_seconds,
            images=tuple(map(PromptImage.from_proto, prompt.images)),
            priority=prompt.priority,
            top_scores=prompt.top_scores if prompt.HasField("top_scores") else None,
        )
        async with self.puller.pulling(sequence, prompt.holder, opening.trace):
            with self.loop.hold(sequence):
                try:
                    async with asyncio.TaskGroup() as group:
                        if self.embeddings and sequence.images:
                            group.create_task(self.embeddings.feed(sequence, opening.trace))
                        computed_at = await self._offer_blocks(sequence, opening, offer)
                except ExceptionGroup as failures:
                    raise failures.exceptions[0] from None
                if sequence.top_scores is not None or not opening.blocks:  # `verify` reads none, to fill the cache.
                    await self._until(sequence, lambda: sequence.computed == sequence.reusable)
                    await offer(LeaseEvent(scores=sequence.prompt_logprobs))
                yield Loan(computed_at, sequence.cached, max(0, computed_at - sequence.started))

    async def _offer_blocks(self, sequence: Sequence, opening: LeaseMessage.Open, offer: Offer) -> float:
        """Offer each block once the device has finished it. Returns the time at which it finished the last."""
        starts, num_left = list(opening.first_blocks), opening.blocks
        final_blocks = partial(self.engine.scheduler.kv_cache.final_blocks, sequence, starts)
        computed_at = time.monotonic()
        while num_left > 0:
            await self._until(sequence, lambda: any(final_blocks()))
            computed_at = time.monotonic()
            for group, blocks in enumerate(final_blocks()):
                if blocks:
                    starts[group] += len(blocks)
                    num_left -= len(blocks)
                    await offer(LeaseEvent(blocks=blocks, group=group))
        return computed_at

    async def _until(self, sequence: Sequence, condition: Callable[[], bool]) -> None:
        await self.loop.until(sequence, lambda: sequence.state is State.ENDED or condition())
        if sequence.state is State.ENDED:
            raise NonFiniteScoresError("the prompt's logits are not finite")
