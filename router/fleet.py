"""The workers that this router can reach."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc

from ekiden.core.membership import ROLES, Membership, Role, follow
from ekiden.core.rpc import PROTOCOL_VERSION, open_channel
from ekiden.protos.internal_pb2 import Empty, WorkerStatus
from ekiden.protos.internal_pb2_grpc import WorkerStub
from ekiden.router.links import DecodeLink, EncoderLink, WorkerLink
from ekiden.router.placement import Placement

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 2
_LINKS = {"prefill": WorkerLink, "decode": DecodeLink, "encoder": EncoderLink}


class Fleet:
    def __init__(self, config_digest: str, expected: Mapping[Role, int]) -> None:
        """It is not ready until the `expected` workers have all been seen at once, and have shaken hands."""
        self.decodes: dict[str, DecodeLink] = {}
        self.prefills: dict[str, WorkerLink] = {}
        self.encoders: dict[str, EncoderLink] = {}
        self.placement = Placement(self.decodes, self.prefills)
        self.changed = asyncio.Event()
        self._required = {"config": config_digest, "protocol": str(PROTOCOL_VERSION)}
        self._expected = expected

    @property
    def ready(self) -> bool:
        return bool(self.decodes) and not self._expected

    @property
    def workers(self) -> list[WorkerLink]:
        return [*self.prefills.values(), *self.decodes.values(), *self.encoders.values()]

    @property
    def usable(self) -> list[WorkerLink]:
        """The decode workers, and the prefill workers that any has paired with."""
        paired = {peer for decode in self.decodes.values() for peer in decode.peers}
        return [*self.decodes.values(), *(link for id_, link in self.prefills.items() if id_ in paired)]

    def usable_encoders(self) -> list[EncoderLink]:
        """Those that a prefill worker has paired with. While none has paired with any, requests wait for one."""
        paired = {peer for prefill in self.prefills.values() for peer in prefill.peers}
        return [link for id_, link in self.encoders.items() if id_ in paired or not paired]

    async def run(self, membership: Membership) -> None:
        await asyncio.gather(*(follow(membership, role, self._attend) for role in ROLES))

    async def describe(self, seconds: float = _DESCRIBE_SECONDS) -> list[WorkerStatus]:
        """Asks each worker now. One that does not answer is left out."""
        calls = (worker.stub.Describe(Empty(), timeout=seconds) for worker in self.workers)
        return [
            reply for reply in await asyncio.gather(*calls, return_exceptions=True) if isinstance(reply, WorkerStatus)
        ]

    async def _attend(self, address: str) -> None:
        async with open_channel(address) as channel:
            statuses = WorkerStub(channel).Watch(Empty())
            with suppress(grpc.aio.AioRpcError):
                status = await statuses.read()
                if status is grpc.aio.EOF or any(status.id == other.status.id for other in self.workers):
                    return
                if differing := [key for key, value in self._required.items() if status.fingerprint[key] != value]:
                    log.warning("ignoring %s at %s: it has another %s", status.id, address, " and ".join(differing))
                    await statuses.code()
                else:
                    await self._keep(_LINKS[status.role](channel, status), statuses)

    async def _keep(self, link: WorkerLink, statuses: Any) -> None:
        """Use the worker until one of its streams ends."""

        async def watch() -> None:
            while (status := await statuses.read()) is not grpc.aio.EOF:
                link.status = status
                self._note_change()

        by_role: dict[str, Any] = {"prefill": self.prefills, "decode": self.decodes, "encoder": self.encoders}
        members = by_role[link.status.role]
        streams = [asyncio.create_task(watch())]
        if isinstance(link, DecodeLink):
            streams.append(asyncio.create_task(link.run()))
        alike = (other for other in self.workers if isinstance(other, EncoderLink) == isinstance(link, EncoderLink))
        if any(other.status.fingerprint != link.status.fingerprint for other in alike):
            log.warning(
                "%s differs from other workers in its weights or numerics, and gives other answers", link.status.id
            )
        members[link.status.id] = link
        log.info("%s has joined", link.status.id)
        self._note_change()
        try:
            await asyncio.wait(streams, return_when=asyncio.FIRST_COMPLETED)
            log.warning("%s is gone", link.status.id)
        finally:
            del members[link.status.id]
            self._note_change()
            if isinstance(link, DecodeLink):
                link.abandon()
            for stream in streams:
                stream.cancel()
            for outcome in await asyncio.gather(*streams, return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, grpc.RpcError):
                    log.error("the link to %s failed", link.status.id, exc_info=outcome)

    def _note_change(self) -> None:
        decodes, prefills, encoders = (self._expected.get(role, 0) for role in ("decode", "prefill", "encoder"))
        if (
            sum(len(decode.status.links) >= prefills for decode in self.decodes.values()) >= decodes
            and sum(len(prefill.status.links) >= encoders for prefill in self.prefills.values()) >= prefills
            and len(self.encoders) >= encoders
        ):
            self._expected = {}
        self.changed.set()
