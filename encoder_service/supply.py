"""A router's offer of one prompt's images, as the encoder sees it. It asks for a file only when it can decode it."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from ekiden.core.images import Detail
from ekiden.core.picture_header import PictureHeader
from ekiden.core.video_header import VideoHeader
from ekiden.models.vision.patches import Fit
from ekiden.protos.internal_pb2 import SupplyEvent, SupplyMessage

FILE_SECONDS = 30


class SupplyClosedError(Exception):
    """The router will not send the file."""


class OfferedImage(NamedTuple):
    digest: bytes
    fit: Fit
    pixels: int  # Of the file.
    decoding_bytes: int


class PromptSupply:
    def __init__(
        self, offer: SupplyMessage, fit: Callable[[PictureHeader | VideoHeader, Detail], Fit], digest_prefix: bytes
    ) -> None:
        self.priority, self.wanted_at = offer.priority, time.monotonic()
        self.images: list[OfferedImage] = []
        for image in offer.images:
            size = image.width, image.height, image.decoding_bytes
            header = VideoHeader(*size, image.frames, image.fps) if image.frames else PictureHeader(*size)
            fitted = fit(header, Detail.from_proto(image.detail))
            digest = fitted.digest(digest_prefix + image.key)
            self.images.append(OfferedImage(digest, fitted, image.width * image.height, image.decoding_bytes))
        self.indexes: dict[bytes, list[int]] = {}  # By digest, as a prompt may hold one image several times.
        for index, offered in enumerate(self.images):
            self.indexes.setdefault(offered.digest, []).append(index)
        self.events: asyncio.Queue[SupplyEvent | None] = asyncio.Queue()  # None ends the call.
        layouts = (SupplyEvent.Layout(digest=digest, **fit.layout._asdict()) for digest, fit, *_ in self.images)
        self.events.put_nowait(SupplyEvent(layouts=layouts))
        self._files: dict[int, asyncio.Future[bytes]] = {}
        self._pieces: dict[int, list[bytes]] = {}
        self._is_closed = False

    async def fetch(self, index: int) -> bytes:
        """Ask the router for a file. A router that does not send it in time loses the whole supply."""
        if self._is_closed:
            raise SupplyClosedError
        file = self._files[index] = asyncio.get_running_loop().create_future()
        self.events.put_nowait(SupplyEvent(image=index, send=True))
        await asyncio.wait([file], timeout=FILE_SECONDS)
        if not file.done():
            self.close()
        return file.result()

    def receive(self, index: int, piece: bytes, continues: bool) -> None:
        if index in self._files:
            self._pieces.setdefault(index, []).append(piece)
            if not continues:
                self._files.pop(index).set_result(b"".join(self._pieces.pop(index)))

    def close(self) -> None:
        self._is_closed = True
        self.events.put_nowait(None)
        while self._files:
            self._files.popitem()[1].set_exception(SupplyClosedError())
