"""Which encoder gets an image, and the call that gets it encoded."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import grpc

from ekiden.cache.blocks import salt_key
from ekiden.core.errors import FatalRequestError, InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.protos.internal_pb2 import Encoded, Image
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.links import EncoderLink
from ekiden.router.fleet.waiting import RETRY_SECONDS, Wait
from ekiden.router.metrics import Metrics
from ekiden.router.recovery.quarantine import DEATHS_BEFORE_TRIAL, Quarantine

ENCODE_SECONDS = 600
_REMEMBERED_IMAGES = 2**16


@dataclass(frozen=True)
class ImageFile:
    field: str
    content: bytes
    key: bytes

    @classmethod
    def of(cls, field: str, content: bytes, cache_salt: str) -> "ImageFile":
        key = hashlib.sha256(salt_key(cache_salt))
        key.update(content)
        return cls(field, content, key.digest())


class Encoders:
    """An image goes to the encoder that last had it, or else to the least loaded."""

    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self.usable, self._fleet, self._quarantine, self._metrics = (
            fleet.usable_encoders,
            fleet,
            Quarantine(metrics),
            metrics,
        )
        self._homes: OrderedDict[bytes, str] = OrderedDict()

    async def encode(
        self, file: ImageFile, siblings: Collection[ImageFile], context: RequestContext, again: bool
    ) -> tuple[Encoded, EncoderLink]:
        async def find() -> list[EncoderLink]:
            wait = Wait(context.patience, usable := partial(self.usable, context.provenance))
            while not (links := [link for link in usable() if link.takes()]):
                await wait.pause(
                    "encoder with fitting weights and settings" if self._fleet.encoders else "encoder worker"
                )
            context.provenance.image_settings = links[0].image_settings
            return [self._choose(links, file.key)]

        while not self._fleet.has_seen_an_encoder:
            if time.monotonic() > self._fleet.encoder_due:
                raise UnavailableError("no encoder is up")
            await asyncio.sleep(RETRY_SECONDS)
        deaths = 0
        while True:
            home, alone = self._homes.get(file.key), deaths >= DEATHS_BEFORE_TRIAL
            async with (
                self._quarantine.alone(find, context.span) if alone else nullcontext((await find(), "")) as (
                    (link,),
                    ticket,
                )
            ):
                age, keys = time.monotonic() - context.arrival, [one.key for one in siblings]
                image = Image(
                    key=file.key, siblings=keys, age_seconds=age, ticket=ticket, trace=context.span.trace, again=again
                )
                link.load += 1
                try:
                    return await _call(link, image, file, known=link.id == home), link
                except grpc.aio.AioRpcError as error:
                    _raise_if_final(error, file)
                    turned_away = error.code() is grpc.StatusCode.ABORTED or link.status.draining
                except asyncio.CancelledError:
                    if not cancelled_by_grpc():
                        raise
                    turned_away = link.status.draining
                finally:
                    link.load -= 1
            if alone and not turned_away:
                raise FatalRequestError
            deaths += not turned_away
            self._metrics.resubmissions.labels(reason := "handed_over" if turned_away else "encoder_lost").inc()
            context.span.note("resubmitted", reason=reason, worker=link.id)
            await asyncio.sleep(RETRY_SECONDS)  # Lets the news arrive.

    def _choose(self, links: Collection[EncoderLink], key: bytes) -> EncoderLink:
        home = self._homes.pop(key, None)

        def cost(link: EncoderLink) -> tuple[bool, int, bytes]:
            # Routers break ties alike, so while encoders are idle they agree on an image's home without talking.
            return link.id != home, link.load, hashlib.sha256(key + link.id.encode()).digest()

        link = min(links, key=cost)
        self._homes[key] = link.id
        if len(self._homes) > _REMEMBERED_IMAGES:
            self._homes.popitem(last=False)
        return link


async def _call(link: EncoderLink, image: Image, file: ImageFile, known: bool) -> Encoded:
    try:
        image.file = b"" if known else file.content
        return await link.encoder.Encode(image, timeout=ENCODE_SECONDS)
    except grpc.aio.AioRpcError as error:
        if known and error.code() is grpc.StatusCode.NOT_FOUND:
            return await _call(link, image, file, known=False)
        raise


def _raise_if_final(error: grpc.aio.AioRpcError, file: ImageFile) -> None:
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT:
            raise InvalidRequestError(file.field, str(error.details())) from None
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise OverloadedError(error.details()) from None
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            raise UnavailableError(f"an image was not encoded within {ENCODE_SECONDS} s") from None
        case grpc.StatusCode.UNKNOWN:  # An exception there, and no death.
            raise UnavailableError(f"{file.field}: an encoder failed on it; its log says why") from None
