"""The call in which a router offers a prompt's images to an encoder, and sends the files that it asks for."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import grpc

from ekiden.cache.blocks import salt_key
from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.images import Detail, Kind
from ekiden.core.picture_header import PictureError, PictureHeader, read_header
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.core.video_header import VideoHeader, read_video_header
from ekiden.protos.internal_pb2 import SupplyEvent, SupplyMessage
from ekiden.router.context import RequestContext
from ekiden.router.fleet.links import EncoderLink

_PIECE_BYTES = 2**20  # Copying a whole video into one message would hold up the streams.


@dataclass(frozen=True)
class ImageFile:
    field: str
    content: bytes
    key: bytes
    header: PictureHeader | VideoHeader
    detail: Detail
    kind: Kind

    @classmethod
    def of(cls, field: str, content: bytes, detail: Detail, cache_salt: str, kind: Kind = "image") -> "ImageFile":
        key = hashlib.sha256(salt_key(cache_salt))
        key.update(content)
        try:
            header = read_video_header(content)[0] if kind == "video" else read_header(content)
            return cls(field, content, key.digest(), header, detail, kind)
        except PictureError as error:
            raise InvalidRequestError(field, str(error)) from None

    def to_proto(self) -> SupplyMessage.Image:
        return SupplyMessage.Image(key=self.key, detail=self.detail._asdict(), **self.header._asdict())


class SupplyCall:
    """While it is open, a worker can have any of the images encoded. A file that cannot be ends the request."""

    def __init__(self, link: EncoderLink, files: Sequence[ImageFile], num_new: int, context: RequestContext) -> None:
        """`num_new` of the files are new to this router, and count as the encoder's load."""
        self.link, self.layouts = link, list[SupplyEvent.Layout]()
        self.has_ended = False
        self.refusal: OverloadedError | None = None
        self._files, self._context = files, context
        self._sent: set[int] = set()  # And not yet encoded.
        self._queue_seconds: dict[int, float] = {}  # Of those that are ready.
        self._changed, self._outbox = asyncio.Event(), asyncio.Queue[SupplyMessage | None]()
        link.load, link.prompts = link.load + num_new, link.prompts + 1
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._end(num_new))

    @property
    def was_at_work(self) -> bool:
        """Whether the encoder had one of the files in hand."""
        return bool(self._sent)

    def close(self) -> None:
        if not self.has_ended:
            self._task.cancel()

    def want(self, first: int) -> None:
        """Have the images encoded from this one on, without waiting for a worker to ask."""
        self._outbox.put_nowait(SupplyMessage(image=first, want=True))

    async def await_layouts(self) -> None:
        while not (self.layouts or self.has_ended):
            await self._await_change()

    async def await_ready(self, index: int) -> float:
        """Wait until an image is encoded or the call has ended, and return the seconds that it spent in queues."""
        while not (index in self._queue_seconds or self.has_ended):
            await self._await_change()
        return self._queue_seconds.get(index, 0.0)

    async def _await_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _messages(self) -> AsyncIterator[SupplyMessage]:
        images, context = map(ImageFile.to_proto, self._files), self._context
        yield await asyncio.to_thread(SupplyMessage, images=images, priority=context.priority, trace=context.span.trace)
        while message := await self._outbox.get():
            if not message.continues:
                yield message
                continue
            file = self._files[message.image].content
            for end in range(_PIECE_BYTES, len(file) + _PIECE_BYTES, _PIECE_BYTES):
                yield SupplyMessage(image=message.image, file=file[end - _PIECE_BYTES : end], continues=end < len(file))

    async def _run(self) -> None:
        try:
            call = self.link.encoder.Supply(self._messages())
            try:
                async for event in call:
                    self._handle(event)
                    self._changed.set()
            finally:
                call.cancel()
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                self.refusal = OverloadedError(error.details())
        except (asyncio.CancelledError, grpc.aio.UsageError):  # The second means that its channel has been closed.
            if not cancelled_by_grpc():
                raise

    def _handle(self, event: SupplyEvent) -> None:
        file, record = self._files[event.image], self._context.record
        match event.WhichOneof("news"):
            case "send":
                self._sent.add(event.image)
                record.workers[self.link.id] = None
                self._outbox.put_nowait(SupplyMessage(image=event.image, continues=True))  # It stands for the file.
            case "ready":
                self._sent.discard(event.image)
                self._queue_seconds[event.image] = event.queue_seconds
            case "refusal" if record.first_token is None:
                record.interrupt(InvalidRequestError(file.field, event.refusal))
            case "refusal" | "failed":  # Another encoder has taken the file, or this one has a fault.
                record.interrupt(UnavailableError(f"{file.field}: {event.refusal or 'an encoder failed on it'}"))
            case _:
                self.layouts = list(event.layouts)

    def _end(self, num_new: int) -> None:
        self.has_ended = True
        self._outbox.put_nowait(None)  # If the call has broken, gRPC's task would wait for the next message for ever.
        del self._task  # Its traceback would close a cycle that keeps the files.
        self.link.load, self.link.prompts = self.link.load - num_new, self.link.prompts - 1
        self._changed.set()
