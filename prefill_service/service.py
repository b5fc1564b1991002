"""Prefill makes cache, never tokens. This is the lending side of the hand-off; kv_transfer has the other."""

import asyncio
import time
from collections.abc import AsyncIterator

import grpc

from ekiden.kv_transfer import lease
from ekiden.protos.internal_pb2 import Empty, LeaseEvent, LeaseMessage, PeerInfo
from ekiden.protos.internal_pb2_grpc import add_PrefillServicer_to_server
from ekiden.scheduler.sequence import Sequence, State
from ekiden.worker.worker import Context, Worker


class PrefillService(Worker):
    role = "prefill"

    def add_to(self, server: grpc.aio.Server) -> None:
        super().add_to(server)
        add_PrefillServicer_to_server(self, server)

    async def Pair(self, request: Empty, context: Context) -> AsyncIterator[PeerInfo]:
        pool = self.transport.local
        yield PeerInfo(
            id=self.id,
            fingerprint=self.fingerprint,
            nixl_metadata=self.transport.metadata,
            pool_address=pool.address,
            device_index=pool.device_index,
        )
        await asyncio.Event().wait()

    async def Lease(self, messages: AsyncIterator[LeaseMessage], context: Context) -> None:
        if not (first := await anext(messages, None)):
            return
        opening = first.open
        if opening.prefill != self.id:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"this is {self.id}, not {opening.prefill}")
        if len(opening.tokens) > self.engine.plan.max_model_len:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "the prompt does not fit into this worker's pool")
        arrival = time.monotonic() - opening.age_seconds
        sequence = Sequence(list(opening.tokens), len(opening.tokens), cache_salt=opening.cache_salt, arrival=arrival)
        try:
            async with lease.grant(messages) as released:
                with self.loop.hold(sequence):
                    computed = await self._offer_blocks(sequence, opening.first_block, context)
                    await released.wait()
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "its holder gave no sign of life")
        word = LeaseEvent.Confirmation(
            cached_tokens=sequence.cached, seconds_since_computed=time.monotonic() - computed
        )
        await context.write(LeaseEvent(confirmation=word))

    async def _offer_blocks(self, sequence: Sequence, offered: int, context: Context) -> float:
        """Name the blocks as their work on the device finishes. Returns the time at which the last one's did."""
        layout = self.engine.plan.budget.layout
        total = layout.blocks_for(len(sequence.tokens))

        def final() -> int:
            return total if sequence.computed == len(sequence.tokens) else sequence.computed // layout.page_tokens

        computed = time.monotonic()
        while offered < total:
            await self.loop.until(sequence, lambda: sequence.state is State.RUNNING and final() > offered)  # noqa: B023
            blocks, computed = sequence.blocks[offered : final()], time.monotonic()
            offered += len(blocks)
            await context.write(LeaseEvent(blocks=blocks))
        return computed
