"""Which encoder gets an image, and the call that gets it encoded."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

import grpc

from ekiden.cache.blocks import salt_key
from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.protos.internal_pb2 import Encoded, Image
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.links import EncoderLink
from ekiden.router.fleet.waiting import RETRY_SECONDS, Wait
from ekiden.router.metrics import Metrics
from ekiden.router.recovery.quarantine import DEATHS_BEFORE_QUARANTINE, Quarantine, Trial
from ekiden.router.recovery.reasons import EndReason

ENCODE_SECONDS = 600
_REMEMBERED_IMAGES = 2**16
_MAX_BROKEN_CALLS, _NEWS_POLLS = 5, 10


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
    """Routes each image to the encoder that last had it, or else to the least loaded."""

    def __init__(self, fleet: Fleet, quarantine: Quarantine, metrics: Metrics) -> None:
        self.usable, self._fleet, self._quarantine, self._metrics = fleet.usable_encoders, fleet, quarantine, metrics
        self._last_encoders: OrderedDict[bytes, str] = OrderedDict()

    async def encode(
        self, file: ImageFile, siblings: Collection[ImageFile], context: RequestContext, again: bool
    ) -> tuple[Encoded, EncoderLink]:
        """Have an image encoded, on another encoder if one drains or dies."""
        deaths = broken_calls = 0
        while True:
            last_encoder, is_suspect = self._last_encoders.get(file.key), deaths >= DEATHS_BEFORE_QUARANTINE
            link = await self._find(file, context)
            with Trial(context.suspicion) as trial:
                if is_suspect and not await self._quarantine.enter(trial, context, [link]):
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                age, keys = time.monotonic() - context.arrival, [sibling.key for sibling in siblings]
                image = Image(key=file.key, siblings=keys, age_seconds=age, trace=context.span.trace, again=again)
                link.load += 1
                context.record.workers[link.id] = None
                try:
                    if encoded := await _call(link, image, file, known=link.id == last_encoder):
                        return encoded, link
                    await _await_departure(link)
                finally:
                    link.load -= 1
                reason = EndReason.ENCODER_LOST if link.died else EndReason.HANDED_OVER
                self._metrics.resubmissions.labels(reason).inc()
                context.record.note_resubmission(reason.value, worker=link.id)
                if link.died and is_suspect:
                    trial.judge()
            deaths += link.died
            broken_calls += not (link.gone or link.status.draining)
            if broken_calls >= _MAX_BROKEN_CALLS:
                raise OverloadedError(f"{link.id} is up, and has dropped {broken_calls} calls for one image")

    async def _find(self, file: ImageFile, context: RequestContext) -> EncoderLink:
        """Wait for a usable encoder, and choose one for the file."""
        while not self._fleet.has_seen_an_encoder:
            if time.monotonic() > self._fleet.encoder_due:
                raise UnavailableError("no encoder is up")
            await asyncio.sleep(RETRY_SECONDS)
        wait = Wait(context.patience)
        while not (links := [link for link in self.usable(context.provenance) if link.takes()]):
            await wait.pause("encoder with fitting weights and settings" if self._fleet.encoders else "encoder worker")
        context.provenance.image_settings = links[0].image_settings
        return self._choose(links, file.key)

    def _choose(self, links: Collection[EncoderLink], key: bytes) -> EncoderLink:
        last_encoder = self._last_encoders.pop(key, None)

        def cost(link: EncoderLink) -> tuple[bool, int, bytes]:
            # Routers break ties alike, so while encoders are idle they choose the same one without talking.
            return link.id != last_encoder, link.load, hashlib.sha256(key + link.id.encode()).digest()

        link = min(links, key=cost)
        self._last_encoders[key] = link.id
        if len(self._last_encoders) > _REMEMBERED_IMAGES:
            self._last_encoders.popitem(last=False)
        return link


async def _call(link: EncoderLink, image: Image, file: ImageFile, known: bool) -> Encoded | None:
    """Call Encode, without the file if the encoder should know it.

    Returns None if the call broke or the encoder is draining.
    """
    try:
        image.file = b"" if known else file.content
        return await link.encoder.Encode(image, timeout=ENCODE_SECONDS)
    except grpc.aio.AioRpcError as error:
        if known and error.code() is grpc.StatusCode.NOT_FOUND:
            return await _call(link, image, file, known=False)
        _raise_if_final(error, file)
    except (asyncio.CancelledError, grpc.aio.UsageError):  # The second means that its channel has been closed.
        if not cancelled_by_grpc():
            raise
    return None


async def _await_departure(link: EncoderLink) -> None:
    """Wait briefly to see whether the encoder has left or is draining.

    A broken call does not prove a death. Only the encoder's Watch stream does, a moment later.
    """
    for _ in range(_NEWS_POLLS):
        if link.gone or link.status.draining:
            return
        await asyncio.sleep(RETRY_SECONDS)


def _raise_if_final(error: grpc.aio.AioRpcError, file: ImageFile) -> None:
    """Raise the client's error for a status that is not retried."""
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT:
            raise InvalidRequestError(file.field, str(error.details())) from None
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise OverloadedError(error.details()) from None
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            raise UnavailableError(f"an image was not encoded within {ENCODE_SECONDS} s") from None
        case grpc.StatusCode.UNKNOWN:  # The encoder raised an exception, and is still alive.
            raise UnavailableError(f"{file.field}: an encoder failed on it; its log says why") from None
