"""The lending side of every transfer. The receiving side is in kv_transfer/handoff.py."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import grpc

from ekiden.core.rpc import begin_reply
from ekiden.kv_transfer import lease
from ekiden.kv_transfer.backend import with_backend
from ekiden.kv_transfer.handoff import EvictedError, NonFiniteScoresError
from ekiden.kv_transfer.transport import TransferError
from ekiden.protos.internal_pb2 import Empty, Keys, LeaseEvent, LeaseMessage, Matched, PeerInfo, Prefix
from ekiden.protos.internal_pb2_grpc import add_LenderServicer_to_server
from ekiden.worker.worker import Context, Worker

# Tells the lease's holder which blocks of which cache group are final, and may be read next.
Offer = Callable[[LeaseEvent], Awaitable[None]]
_SPANS: dict[str | None, str] = {"prompt": "prefill", "cached": "lend cache", "image": "lend embedding"}


class Loan(NamedTuple):
    computed_at: float  # When the last block became final.
    cached_tokens: int = 0
    computing_seconds: float = 0.0


class Lender(Worker):
    @property
    def pairing_fingerprint(self) -> Mapping[str, str]:
        """The fingerprint that a borrower must match to pair with this worker."""
        return self.fingerprint

    @abstractmethod
    def lend(self, opening: LeaseMessage.Open, offer: Offer) -> AbstractAsyncContextManager[Loan]:
        """Offer all the blocks on entry, or raise a TransferError, and hold them until the `with` ends."""

    def add_to(self, server: grpc.aio.Server) -> None:
        super().add_to(server)
        add_LenderServicer_to_server(self, server)

    async def Pair(self, request: Empty, context: Context) -> AsyncIterator[PeerInfo]:
        """Send this worker's NIXL metadata, and keep the stream open so that the peer sees it drain and end."""
        pools = [PeerInfo.Pool(**pool._asdict()) for pool in self.transport.pools]
        yield PeerInfo(id=self.id, fingerprint=with_backend(self.pairing_fingerprint), pools=pools)
        await self.gate.drain_begun.wait()
        yield PeerInfo()
        await asyncio.Event().wait()

    async def Match(self, request: Prefix, context: Context) -> Matched:
        return Matched()

    async def Hold(self, request: Keys, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"{self.id} is no encoder")

    async def Lease(self, messages: AsyncIterator[LeaseMessage], context: Context) -> None:
        """Lend blocks until the holder releases them, and then confirm that they were held throughout."""
        if not (first := await anext(messages, None)):
            return
        if first.open.lender != self.id:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"this is {self.id}, not {first.open.lender}")
        if self.gate.draining and first.open.HasField("prompt"):  # What it has made already, it still lends.
            await context.abort(grpc.StatusCode.ABORTED, f"{self.id} takes no work now")
        await begin_reply(context)
        try:
            with (
                self.gate.admit(),
                self.tracer.span(_SPANS[first.open.WhichOneof("subject")], first.open.trace) as span,
            ):
                first.open.trace.CopyFrom(span.trace)
                async with lease.grant(messages) as released, self.lend(first.open, context.write) as loan:
                    span.attributes |= {"blocks": first.open.blocks, "cached_tokens": loan.cached_tokens}
                    span.note("offered")
                    await released.wait()
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "its holder gave no sign of life")
        except NonFiniteScoresError as error:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        except EvictedError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        except TransferError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        confirmation = LeaseEvent.Confirmation(
            cached_tokens=loan.cached_tokens,
            seconds_since_computed=time.monotonic() - loan.computed_at,
            computing_seconds=loan.computing_seconds,
        )
        await context.write(LeaseEvent(confirmation=confirmation))
