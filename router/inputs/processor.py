"""From a request's prompt, in any of its forms, to tokens and encoded images."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from datetime import date

from ekiden.core.errors import InvalidRequestError, OverloadedError
from ekiden.core.images import MAX_BYTES_OF_ALL_IMAGES, MAX_IMAGES
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation
from ekiden.router.chat.dialect import Dialect
from ekiden.router.context import RequestContext
from ekiden.router.inputs.encoders import Encoders, ImageFile
from ekiden.router.inputs.image_files import ImageFiles, ImageSource
from ekiden.router.inputs.images import PromptImages, gather
from ekiden.router.metrics import Metrics

MAX_HELD_IMAGE_BYTES = 2**30
Prompt = str | list[int] | Conversation


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        encoders: Encoders,
        image_hosts: Collection[str],
        chat_date: date | None,
        metrics: Metrics,
    ) -> None:
        self._chat_date = chat_date
        self._tokenizer, self._encoders, self._files = tokenizer, encoders, ImageFiles(image_hosts)
        self.dialect = Dialect(tokenizer, metrics.template_fallbacks.inc)
        self._image_bytes: dict[object, int] = {}  # The bytes of each open prompt's files.

    @asynccontextmanager
    async def open(
        self,
        prompt: Prompt,
        context: RequestContext,
        max_tokens: int,
        check_length: Callable[[int], None],
        add_special_tokens: bool = True,
    ) -> AsyncIterator[tuple[list[int], PromptImages | None]]:
        """Tokenize a prompt and encode its images, which are held until the `with` ends. Cheap checks come first."""
        sources = prompt.images if isinstance(prompt, Conversation) else []
        if sources and self._tokenizer.image_token_id is None:
            raise InvalidRequestError(sources[0].field, "this is a text model, and takes no images")
        if len(sources) > MAX_IMAGES:
            raise InvalidRequestError("messages", f"they must have at most {MAX_IMAGES} images in all")
        ids = (
            prompt
            if isinstance(prompt, list)
            else await asyncio.to_thread(self._tokenize, prompt, context, max_tokens, add_special_tokens)
        )
        if not sources:
            yield ids, None
            return

        if ids[-1] == self._tokenizer.image_token_id:
            raise InvalidRequestError("messages", "the prompt must not end with an image")
        check_length(len(ids))
        self._image_bytes[prompt_key := object()] = 0
        try:
            files = await gather(self._read(source, context.cache_salt, prompt_key) for source in sources)
            images = PromptImages(files, self._encoders, context)
            yield await images.place(ids, self._tokenizer, check_length), images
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

    def _tokenize(
        self, prompt: str | Conversation, context: RequestContext, max_tokens: int, add_special_tokens: bool
    ) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, max_tokens, add_special_tokens)
        return self.dialect.encode(prompt, max_tokens, self._chat_date, context.provenance.record)
