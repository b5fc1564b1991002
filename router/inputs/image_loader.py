"""Fetches a prompt's image files and reads their headers, within the router's limit on the bytes that it holds."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from ekiden.core.errors import InvalidRequestError, OverloadedError
from ekiden.core.images import MAX_BYTES_OF_ALL_IMAGES, Kind
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.context import RequestContext
from ekiden.router.inputs.encoders import Encoders
from ekiden.router.inputs.image_files import ImageFiles, ImageSource
from ekiden.router.inputs.images import PromptImages
from ekiden.router.inputs.preparer import PreparedPrompt
from ekiden.router.inputs.supply import ImageFile
from ekiden.router.metrics import Metrics

MAX_HELD_IMAGE_BYTES = 2**30
_FETCHES_PER_PROMPT = 8


class ImageLoader:
    def __init__(
        self, tokenizer: Tokenizer, encoders: Encoders, image_hosts: Collection[str], metrics: Metrics
    ) -> None:
        self._tokenizer, self._encoders, self._metrics = tokenizer, encoders, metrics
        self._files = ImageFiles(image_hosts)
        self._image_bytes: dict[object, int] = {}  # The bytes of each open prompt's files.

    @asynccontextmanager
    async def open(
        self, prompt: PreparedPrompt, context: RequestContext
    ) -> AsyncIterator[tuple["array[int]", PromptImages | None]]:
        """Give the prompt's tokens, and any images, whose files are held until the `with` ends."""
        if not prompt.images:
            yield prompt.ids, None
            return
        self._image_bytes[prompt_key := object()] = 0
        try:
            with context.record.timing("encode"):
                fetched = await self._fetch(prompt.images, prompt_key)
                files = await asyncio.to_thread(_read_headers, prompt.images, fetched, context.cache_salt)
            with closing(PromptImages(files, self._encoders, context, self._metrics)) as images:
                with context.record.timing("encode"):
                    ids = await images.place(prompt.ids, self._tokenizer)
                yield ids, images
        finally:
            del self._image_bytes[prompt_key]

    async def _fetch(self, sources: Sequence[ImageSource], prompt_key: object) -> dict[str | bytes, bytes]:
        """Return the file of each URL, which is fetched once however often it comes."""
        self._count(sum(len(source.content) for source in sources if isinstance(source.content, bytes)), prompt_key)
        by_url = {source.content: source for source in reversed(sources) if isinstance(source.content, str)}
        fetched: dict[str | bytes, bytes] = {}

        async def fetch(left: Iterator[ImageSource]) -> None:
            for source in left:
                fetched[source.content] = await self._files.read(source)
                self._count(len(fetched[source.content]), prompt_key)

        try:
            async with asyncio.TaskGroup() as group:
                for left in [reversed(by_url.values())] * min(len(by_url), _FETCHES_PER_PROMPT):
                    group.create_task(fetch(left))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return fetched

    def _count(self, size: int, prompt_key: object) -> None:
        if self._image_bytes[prompt_key] + size > MAX_BYTES_OF_ALL_IMAGES:
            raise InvalidRequestError(
                "messages", f"their images and videos must have at most {MAX_BYTES_OF_ALL_IMAGES} bytes in all"
            )
        if sum(self._image_bytes.values()) + size > MAX_HELD_IMAGE_BYTES:
            raise OverloadedError(f"this router already holds its limit of {MAX_HELD_IMAGE_BYTES} bytes of images")
        self._image_bytes[prompt_key] += size


def _read_headers(sources: Sequence[ImageSource], fetched: Mapping[str | bytes, bytes], salt: str) -> list[ImageFile]:
    """Hash each file and read its header. A URL's is read once, however often it comes."""
    files, by_url = [], dict[tuple[str, Kind], ImageFile]()
    for source in sources:
        if isinstance(content := source.content, bytes):
            files.append(ImageFile.of(source.field, content, source.detail, salt, source.kind))
            continue
        if (key := (content, source.kind)) not in by_url:
            by_url[key] = ImageFile.of(source.field, fetched[content], source.detail, salt, source.kind)
        files.append(replace(by_url[key], field=source.field, detail=source.detail))
    return files
