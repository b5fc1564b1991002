"""Which encoder gets an image, and the call that gets it encoded."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import grpc

from ekiden.cache.blocks import salt_key
from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.protos.internal_pb2 import Encoded, Image
from ekiden.router.links import EncoderLink
from ekiden.router.metrics import Metrics
from ekiden.router.placement import RETRY_SECONDS, WORKER_WAIT_SECONDS

ENCODE_SECONDS = 600
# So an image that kills encoders kills no more than this.
MAX_ATTEMPTS = 3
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

    def __init__(self, usable: Callable[[], Collection[EncoderLink]], metrics: Metrics) -> None:
        self.usable, self._metrics = usable, metrics
        self._homes: OrderedDict[bytes, str] = OrderedDict()

    async def encode(
        self, file: ImageFile, siblings: Collection[ImageFile], arrival: float
    ) -> tuple[Encoded, EncoderLink]:
        deadline, failures = time.monotonic() + WORKER_WAIT_SECONDS, 0
        while failures < MAX_ATTEMPTS:
            if links := self.usable():
                link, known = self._choose(links, file.key)
                image = Image(
                    key=file.key, siblings=[one.key for one in siblings], age_seconds=time.monotonic() - arrival
                )
                link.load += 1
                try:
                    return await _call(link, image, file, known), link
                except grpc.aio.AioRpcError as error:
                    _raise_if_final(error, file)
                except asyncio.CancelledError:
                    if not cancelled_by_grpc():
                        raise
                finally:
                    link.load -= 1
                self._metrics.resubmissions.labels("encoder_lost").inc()
                deadline, failures = time.monotonic() + WORKER_WAIT_SECONDS, failures + 1
            elif time.monotonic() > deadline:
                raise UnavailableError(f"no encoder has been up for {WORKER_WAIT_SECONDS:.0f} s")
            await asyncio.sleep(RETRY_SECONDS)  # Also lets the news of a dead encoder arrive.
        raise UnavailableError(f"gave up on an image after {MAX_ATTEMPTS} encoders had failed")

    def _choose(self, links: Collection[EncoderLink], key: bytes) -> tuple[EncoderLink, bool]:
        home = self._homes.pop(key, None)

        def cost(link: EncoderLink) -> tuple[bool, int, bytes]:
            # Routers break ties alike, so while encoders are idle they agree on an image's home without talking.
            return link.status.id != home, link.load, hashlib.sha256(key + link.status.id.encode()).digest()

        link = min(links, key=cost)
        self._homes[key] = link.status.id
        if len(self._homes) > _REMEMBERED_IMAGES:
            self._homes.popitem(last=False)
        return link, link.status.id == home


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
