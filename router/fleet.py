"""The workers that this router can reach."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc

from ekiden.core.membership import Membership, Role, follow
from ekiden.core.rpc import PROTOCOL_VERSION, open_channel
from ekiden.protos.internal_pb2 import Empty, WorkerStatus
from ekiden.protos.internal_pb2_grpc import WorkerStub
from ekiden.router.links import DecodeLink, WorkerLink
from ekiden.router.placement import Placement

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 2


class Fleet:
    def __init__(self, config_digest: str, expected: Mapping[Role, int]) -> None:
        """It is not ready until the `expected` workers have all been seen at once, and have shaken hands."""
        self.decodes: dict[str, DecodeLink] = {}
        self.prefills: dict[str, WorkerLink] = {}
        self.placement = Placement(self.decodes, self.prefills)
        self.changed = asyncio.Event()
        self._required = {"config": config_digest, "protocol": str(PROTOCOL_VERSION)}
        self._expected = expected

    @property
    def ready(self) -> bool:
        return bool(self.decodes) and not self._expected

    @property
    def workers(self) -> list[WorkerLink]:
        return [*self.prefills.values(), *self.decodes.values()]

    @property
    def usable(self) -> list[WorkerLink]:
        """Leaves out prefill workers that no decode worker has paired with."""
        paired = {peer for decode in self.decodes.values() for peer in decode.peers}
        return [*self.decodes.values(), *(link for id_, link in self.prefills.items() if id_ in paired)]

    async def run(self, membership: Membership) -> None:
        await asyncio.gather(follow(membership, "prefill", self._attend), follow(membership, "decode", self._attend))

    async def describe(self) -> list[WorkerStatus]:
        """Asks each worker now. One that does not answer is left out."""
        calls = (worker.stub.Describe(Empty(), timeout=_DESCRIBE_SECONDS) for worker in self.workers)
        return [
            reply for reply in await asyncio.gather(*calls, return_exceptions=True) if isinstance(reply, WorkerStatus)
        ]

    async def _attend(self, address: str) -> None:
        async with open_channel(address) as channel:
            statuses = WorkerStub(channel).Watch(Empty())
            with suppress(grpc.aio.AioRpcError):
                status = await statuses.read()
                if status is grpc.aio.EOF or status.id in self.decodes or status.id in self.prefills:
                    return
                if differing := [key for key, value in self._required.items() if status.fingerprint[key] != value]:
                    log.warning("ignoring %s at %s: it has another %s", status.id, address, " and ".join(differing))
                    await statuses.code()
                else:
                    await self._keep(
                        DecodeLink(channel, status) if status.role == "decode" else WorkerLink(channel, status),
                        statuses,
                    )

    async def _keep(self, link: WorkerLink, statuses: Any) -> None:
        """Use the worker until one of its streams ends."""

        async def watch() -> None:
            while (status := await statuses.read()) is not grpc.aio.EOF:
                link.status = status
                self._note_change()

        members: dict[str, Any] = self.decodes if isinstance(link, DecodeLink) else self.prefills
        streams = [asyncio.create_task(watch())]
        if isinstance(link, DecodeLink):
            streams.append(asyncio.create_task(link.run()))
        if any(other.status.fingerprint != link.status.fingerprint for other in self.workers):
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
        prefills = self._expected.get("prefill", 0)
        paired = sum(len(decode.status.links) >= prefills for decode in self.decodes.values())
        if paired >= self._expected.get("decode", 0) and len(self.prefills) >= prefills:
            self._expected = {}
        self.changed.set()
