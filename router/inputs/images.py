"""A prompt's images. Their files are kept until the request ends, in case an encoder loses their embeddings."""

import asyncio
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ekiden.cache.layout import PAGE_TOKENS, round_up
from ekiden.core.errors import InvalidRequestError, OverloadedError
from ekiden.core.images import PromptImage
from ekiden.core.tokenizer import Tokenizer
from ekiden.protos.internal_pb2 import Encoded
from ekiden.router.context import RequestContext
from ekiden.router.fleet.links import EncoderLink
from ekiden.router.inputs.encoders import Encoders, ImageFile

_BUSY_SECONDS, _SLOW_SECONDS, _MAX_REFRESH_ROUNDS = 0.5, 1.0, 4
_Result = TypeVar("_Result")


class PromptImages:
    def __init__(self, files: Sequence[ImageFile], encoders: Encoders, context: RequestContext) -> None:
        self.placed: tuple[PromptImage, ...] = ()
        self.encoders: set[EncoderLink] = set()  # Those that have them.
        self._files, self._encoders, self._context = files, encoders, context

    @property
    def encoders_are_up(self) -> bool:
        return self.encoders <= set(self._encoders.usable(self._context.provenance))

    async def place(
        self, prompt: "array[int]", tokenizer: Tokenizer, check_length: Callable[[int], object]
    ) -> "array[int]":
        """Have the images encoded, and return the prompt with each placeholder token expanded to its image's tokens."""
        marker, length, expanded, placed = tokenizer.image_token_id, len(prompt), array("I"), []

        async def encode(file: ImageFile) -> tuple[Encoded, EncoderLink]:
            """Encode one image and check the length so far, so that an overlong prompt cancels the images that wait."""
            nonlocal length
            encoded, link = await self._encode(file)
            markup = tokenizer.encode_markup(encoded.text)
            length += len(markup) - 1 + sum(token == marker for token in markup) * (encoded.rows * encoded.columns - 1)
            check_length(length)
            return encoded, link

        started = time.monotonic()
        replies = await gather(map(encode, self._files))
        self._context.record.note_encoder_queue(max(encoded.queue_seconds for encoded, _ in replies))
        marks = np.flatnonzero(np.asarray(prompt) == marker).tolist()
        for (encoded, link), after, mark in zip(replies, [-1, *marks], marks, strict=False):
            expanded += prompt[after + 1 : mark]
            starts = []
            for token in tokenizer.encode_markup(encoded.text):
                if token == marker:
                    starts.append(len(expanded))
                expanded += array("I", [token]) * (encoded.rows * encoded.columns if token == marker else 1)
            placed.append(
                PromptImage(encoded.digest, tuple(starts), encoded.rows, encoded.columns, link.id, link.status.address)
            )
        self.placed, self.encoders = tuple(placed), {link for _, link in replies}

        sizes: Counter[str] = Counter()
        for image in {image.digest: image for image in placed}.values():
            sizes[image.encoder] += round_up(len(image.starts) * image.rows * image.columns, PAGE_TOKENS)
        for _, link in replies:
            if (size := sizes[link.id]) > (limit := link.status.max_model_len):
                raise InvalidRequestError("messages", f"their images have {size} tokens, and an encoder holds {limit}")
        if self._may_have_been_evicted(started):
            await self.refresh()
        return expanded + prompt[marks[-1] + 1 :]

    async def refresh(self) -> None:
        """Make sure that an encoder holds each image, uploading again those that were lost."""
        for _ in range(_MAX_REFRESH_ROUNDS):
            started = time.monotonic()
            replies = await gather(map(self._encode_when_room, self._files))
            if not self._may_have_been_evicted(started):
                break
        # Encoders with other numerics give other digests, and the same settings give the same places.
        self.placed = tuple(
            image._replace(digest=encoded.digest, encoder=link.id, encoder_address=link.status.address)
            for image, (encoded, link) in zip(self.placed, replies, strict=True)
        )
        self.encoders = {link for _, link in replies}

    def _may_have_been_evicted(self, started: float) -> bool:
        """Whether encoding was so slow that an older prompt may have evicted the first image while the last waited."""
        return len(self._files) > 1 and time.monotonic() - started > _SLOW_SECONDS

    async def _encode_when_room(self, file: ImageFile) -> tuple[Encoded, EncoderLink]:
        """Encode an image, retrying while the encoder's queue is full, as the request is already under way."""
        due = time.monotonic() + self._context.patience
        while time.monotonic() < due:
            with suppress(OverloadedError):
                return await self._encode(file)
            await asyncio.sleep(_BUSY_SECONDS)
        return await self._encode(file)

    async def _encode(self, file: ImageFile) -> tuple[Encoded, EncoderLink]:
        return await self._encoders.encode(file, self._files, self._context, again=bool(self.placed))


async def gather(calls: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
