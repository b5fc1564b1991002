"""Fetches a prompt's images, has them encoded, and puts their tokens into the prompt."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from ekiden.core.errors import InvalidRequestError, OverloadedError
from ekiden.core.images import MAX_BYTES_OF_ALL_IMAGES
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.context import RequestContext
from ekiden.router.inputs.encoders import Encoders, ImageFile
from ekiden.router.inputs.image_files import ImageFiles, ImageSource
from ekiden.router.inputs.images import PromptImages, gather
from ekiden.router.inputs.preparer import PreparedPrompt

MAX_HELD_IMAGE_BYTES = 2**30


class ImageLoader:
    def __init__(self, tokenizer: Tokenizer, encoders: Encoders, image_hosts: Collection[str]) -> None:
        self._tokenizer, self._encoders, self._files = tokenizer, encoders, ImageFiles(image_hosts)
        self._image_bytes: dict[object, int] = {}  # The bytes of each open prompt's files.

    @asynccontextmanager
    async def open(
        self, prompt: PreparedPrompt, context: RequestContext, check_length: Callable[[int], object]
    ) -> AsyncIterator[tuple["array[int]", PromptImages | None]]:
        """Give the prompt's tokens, and any images, which are held until the `with` ends."""
        if not prompt.images:
            yield prompt.ids, None
            return
        self._image_bytes[prompt_key := object()] = 0
        try:
            with context.record.timing("encode"):
                files = await gather(self._read(source, context.cache_salt, prompt_key) for source in prompt.images)
                images = PromptImages(files, self._encoders, context)
                ids = await images.place(prompt.ids, self._tokenizer, check_length)
            yield ids, images
        finally:
            del self._image_bytes[prompt_key]

    async def _read(self, source: ImageSource, cache_salt: str, prompt_key: object) -> ImageFile:
        content = await self._files.read(source)
        if self._image_bytes[prompt_key] + len(content) > MAX_BYTES_OF_ALL_IMAGES:
            raise InvalidRequestError(
                "messages", f"their images must have at most {MAX_BYTES_OF_ALL_IMAGES} bytes in all"
            )
        if sum(self._image_bytes.values()) + len(content) > MAX_HELD_IMAGE_BYTES:
            raise OverloadedError(f"this router already holds its limit of {MAX_HELD_IMAGE_BYTES} bytes of images")
        self._image_bytes[prompt_key] += len(content)
        return await asyncio.to_thread(ImageFile.of, source.field, content, cache_salt)
