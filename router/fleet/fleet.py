"""The workers that this router can reach."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any

import grpc

from ekiden.core.membership import ROLES, Membership, RedisMembership, Role, follow
from ekiden.core.rpc import PROTOCOL_VERSION, differences
from ekiden.protos.internal_pb2 import Empty, Link, WorkerNews, WorkerStatus
from ekiden.protos.internal_pb2_grpc import WorkerStub
from ekiden.router.fleet.links import DecodeLink, EncoderLink, WorkerLink
from ekiden.router.fleet.waiting import WORKER_WAIT_SECONDS
from ekiden.router.placement.costs import Pace
from ekiden.router.placement.policy import Placement
from ekiden.router.placement.prefix_index import PrefixIndex
from ekiden.router.placement.shared import SharedPlacements
from ekiden.router.provenance import Provenance

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 2
_TICK_SECONDS, _SILENT_TICKS = 0.5, 17
_LINKS = {"prefill": WorkerLink, "decode": DecodeLink, "encoder": EncoderLink}


class Fleet:
    def __init__(self, config_digest: str, expected: Mapping[Role, int], always_hand_off: bool = False) -> None:
        """The fleet first becomes ready once all the `expected` workers are up together."""
        self.shared = SharedPlacements()
        self.placement = Placement[DecodeLink, WorkerLink](self.shared.tell, always_hand_off)
        encoders = PrefixIndex[EncoderLink]()
        self.decodes, self.prefills = self.placement.decodes.members, self.placement.prefills.members
        self.encoders = encoders.members
        self.changed = asyncio.Event()
        self.vocab_size = self.max_model_len = 0  # Of the usable workers, or of the last ones. 0 until it has started.
        self.ready = False
        self.last_ready = 0.0
        self._indexes: dict[str, PrefixIndex[Any]] = {
            "prefill": self.placement.prefills, "decode": self.placement.decodes, "encoder": encoders
        }  # fmt: skip
        self._required = {"config": config_digest, "protocol": str(PROTOCOL_VERSION)}
        self._expected = expected
        # Workers join a new router in any order, so without `expected`, images may wait a while for a first encoder.
        self.encoder_due = 0.0 if expected else math.inf
        self.has_seen_an_encoder = False

    @property
    def workers(self) -> list[WorkerLink]:
        return [*self.prefills.values(), *self.decodes.values(), *self.encoders.values()]

    def serves(self, weights: str | None) -> bool:
        """Whether a decode worker with these weights, or with any, takes work."""
        return any(link.takes() and weights in (None, link.weights) for link in self.decodes.values())

    def usable_encoders(self, provenance: Provenance) -> list[EncoderLink]:
        """Return the encoders that can serve a request.

        They share weights and settings, so all give the same answer.
        """
        decodes = [decode for decode in self.decodes.values() if not decode.status.draining]
        decodes_by_weights = Counter(decode.weights for decode in decodes)
        # With no decode worker up, any will do. Requests wait for one later.
        fitting = [
            link
            for link in self.encoders.values()
            if provenance.weights in (None, link.weights)
            and (not decodes or any(decode.can_borrow_from(link) for decode in decodes))
            and provenance.image_settings in (None, link.image_settings)
        ]
        # Every router prefers the same ones: with the weights of most decode workers, and the least tokens an image.
        fitting.sort(
            key=lambda link: (
                link.status.draining,
                -decodes_by_weights[link.weights],
                link.weights,
                link.image_settings,
            )
        )
        return [
            link
            for link in fitting
            if (link.weights, link.image_settings) == (fitting[0].weights, fitting[0].image_settings)
        ]

    def refusals(self, borrower: WorkerLink) -> dict[str, str]:
        """The workers of the roles that lend to this one with which it cannot pair, and how each differs."""
        own, refusals = borrower.status, {}
        for prefill in self.prefills.values() if isinstance(borrower, DecodeLink) else ():
            if not borrower.is_like(prefill):
                refusals[prefill.id] = differences(own.fingerprint, prefill.status.fingerprint)
        for encoder in () if isinstance(borrower, EncoderLink) else self.encoders.values():
            if not borrower.is_like(encoder):
                refusals[encoder.id] = differences(own.embedding_fingerprint, encoder.status.embedding_fingerprint)
        return refusals

    async def run(self, membership: Membership) -> None:
        """Discover workers and keep a link to each, until cancelled."""

        def on_placement(worker: str, blocks: int) -> None:
            self.placement.note_placement(worker, blocks, time.monotonic())

        sharing = [self.shared.run(membership, on_placement)] if isinstance(membership, RedisMembership) else []
        await asyncio.gather(*sharing, *(follow(membership, role, self._attend) for role in ROLES))

    async def describe(self, seconds: float = _DESCRIBE_SECONDS) -> list[WorkerStatus]:
        """Ask each worker for its status now. One that does not answer is left out."""
        workers = self.workers
        calls = (worker.stub.Describe(Empty(), timeout=seconds) for worker in workers)
        statuses = []
        for worker, reply in zip(workers, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(reply, WorkerStatus):
                reply.links.extend(Link(peer=peer, refusal=why) for peer, why in self.refusals(worker).items())
                statuses.append(reply)
        return statuses

    async def _attend(self, channel: grpc.aio.Channel) -> None:
        """Watch the worker at the other end. One with another config or protocol is ignored."""
        stream = WorkerStub(channel).Watch(Empty())
        first = await stream.read()
        if first is grpc.aio.EOF or (status := first.status).id in self._indexes[status.role].members:
            return
        if differing := [key for key, value in self._required.items() if status.fingerprint[key] != value]:
            log.warning("ignoring %s on %s: it has another %s", status.id, status.host, " and ".join(differing))
            while await stream.read() is not grpc.aio.EOF:
                pass
        else:
            await self._use_worker(_LINKS[status.role](channel, status), first, stream)

    async def _use_worker(self, link: WorkerLink, first: WorkerNews, stream: Any) -> None:
        """Use the worker until one of its streams ends, or it falls silent."""

        silent_ticks = 0

        async def watch() -> None:
            nonlocal silent_ticks
            while (news := await stream.read()) is not grpc.aio.EOF:
                silent_ticks = 0
                self._apply_report(link, news)

        async def await_silence() -> None:
            """Return once the worker has stopped reporting.

            gRPC answers pings even for a blocked event loop, so keepalives miss that. Counting ticks, not time, keeps a
            stall of this router from being blamed on the worker.
            """
            nonlocal silent_ticks
            while (silent_ticks := silent_ticks + 1) <= _SILENT_TICKS:  # noqa: ASYNC110
                await asyncio.sleep(_TICK_SECONDS)

        streams = [asyncio.create_task(watch()), asyncio.create_task(await_silence())]
        if isinstance(link, DecodeLink):
            streams.append(asyncio.create_task(link.run()))
        index = self._indexes[link.status.role]
        index.add(link.id, link)
        self._warn_if_unlike(link)
        self.has_seen_an_encoder |= isinstance(link, EncoderLink)
        log.info("%s has joined", link.id)
        self._apply_report(link, first)
        try:
            await asyncio.wait(streams, return_when=asyncio.FIRST_COMPLETED)
            log.log(logging.INFO if link.status.draining else logging.WARNING, "%s is gone", link.id)
        finally:
            index.remove(link.id)
            self._note_change()
            link.abandon()
            for task in streams:
                task.cancel()
            for outcome in await asyncio.gather(*streams, return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, grpc.RpcError):
                    log.error("the link to %s failed", link.id, exc_info=outcome)

    def _warn_if_unlike(self, link: WorkerLink) -> None:
        """Log how a joining worker differs from another of its kind, and from one that it should pair with."""
        is_encoder = isinstance(link, EncoderLink)
        kin = (other for other in self.workers if other is not link and isinstance(other, EncoderLink) == is_encoder)
        if (other := next(kin, None)) and (mismatch := differences(other.status.fingerprint, link.status.fingerprint)):
            log.warning("%s gives other answers than %s: %s", link.id, other.id, mismatch)
        borrower = next(iter(self.prefills.values()), link) if is_encoder else link
        for lender, mismatch in islice(self.refusals(borrower).items(), 1):
            log.warning("%s is not pairing with %s: %s", borrower.id, lender, mismatch)

    def _apply_report(self, link: WorkerLink, news: WorkerNews) -> None:
        index = self._indexes[link.status.role]
        index.note_load(link.id, news.load, time.monotonic())
        index.note_blocks(link.id, news.stored, news.evicted)
        link.pace = Pace(news.pace.step_seconds, news.pace.token_seconds, news.pace.sequences, news.pace.prompt_tokens)
        if news.HasField("status"):
            link.update(news.status)
            self._note_change()

    def _note_change(self) -> None:
        """Recompute readiness and the model's limits after a worker has joined, left or changed."""
        if all(len(self._indexes[role].members) >= count for role, count in self._expected.items()):
            self._expected = {}
        if self.ready:
            self.last_ready = time.monotonic()
        self.ready = not self._expected and any(not decode.status.draining for decode in self.decodes.values())
        if self.ready:
            self.encoder_due = min(self.encoder_due, time.monotonic() + WORKER_WAIT_SECONDS)
            paired = (
                prefill
                for prefill in self.prefills.values()
                if any(decode.is_like(prefill) for decode in self.decodes.values())
            )
            statuses = [worker.status for worker in (*self.decodes.values(), *paired)]
            self.vocab_size, self.max_model_len = (
                statuses[0].vocab_size,
                min(status.max_model_len for status in statuses),
            )
        self.changed.set()
