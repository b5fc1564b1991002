"""Reads the images that a caller gives `LLM`, as the files that a server would get."""

import asyncio
import io
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import Detail
from ekiden.core.picture_header import PictureError
from ekiden.encoder_service.image_decoding import decode_picture
from ekiden.router.inputs.image_files import ImageFiles, ImageSource, decode_inline
from ekiden.router.inputs.supply import ImageFile

_PIL_URL = "pil:"


def read_multi_modal_data(data: object, detail: Detail) -> list[ImageFile]:
    """Read vLLM's `multi_modal_data`: pictures, arrays or files' bytes under "image", and bytes under "video"."""
    if not isinstance(data, Mapping) or data.keys() - {"image", "video"}:
        raise InvalidRequestError("multi_modal_data", 'must be a dict with only the keys "image" and "video"')
    files = []
    for kind, given in data.items():
        for index, item in enumerate(given if isinstance(given, list | tuple) else [given]):
            field = f"multi_modal_data.{kind}.{index}"
            if kind == "video" and not isinstance(item, bytes):
                raise InvalidRequestError(field, "must be a video file's bytes: decoded frames are not supported")
            files.append(ImageFile.of(field, _as_file(field, item), detail, "", kind))
    return files


def take_pil_parts(messages: Any, pictures: dict[str, object]) -> Any:
    """Return the messages with a URL for each of vLLM's `image_pil` parts, and note its picture under that URL."""
    if isinstance(messages, list | tuple):
        return [take_pil_parts(item, pictures) for item in messages]
    if isinstance(messages, Mapping) and "image_pil" in messages:
        pictures[url := f"{_PIL_URL}{len(pictures)}"] = messages["image_pil"]
        return {**messages, "type": "image_url", "image_url": url, "image_pil": None}
    if isinstance(messages, Mapping) and "content" in messages:
        return {**messages, "content": take_pil_parts(messages["content"], pictures)}
    return messages


def read_sources(
    sources: Sequence[ImageSource], pictures: Mapping[str, object], detail: Detail, hosts: Collection[str]
) -> list[ImageFile]:
    """Read a conversation's images. `pictures` are from `take_pil_parts`."""

    def read(source: ImageSource) -> ImageFile:
        if isinstance(source.content, str) and source.content in pictures:
            source = replace(source, content=_as_file(source.field, pictures[source.content]))
        else:
            source = decode_inline(source)
        content = asyncio.run(ImageFiles(hosts).read(source))
        return ImageFile.of(source.field, content, source.detail.within(detail), "", source.kind)

    with ThreadPoolExecutor() as threads:  # The caller's thread may have an event loop, as a notebook's does.
        return list(threads.map(read, sources))


def _as_file(field: str, image: object) -> bytes:
    if isinstance(image, bytes):
        return image
    if (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] in ((), (3,), (4,))
        and image.ndim > 1
    ):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise InvalidRequestError(field, "must be a PIL image, a file's bytes, or a uint8 array of rows of pixels")
    try:
        (copy := image.copy()).info.pop("default_image", None)
        decode_picture(copy).save(file := io.BytesIO(), "BMP")
    except AssertionError:  # Pillow's, for one that outlives its `with` and was never read.
        raise InvalidRequestError(field, "is a PIL image whose file was closed before its `load()`") from None
    except (PictureError, OSError, ValueError) as error:
        raise InvalidRequestError(field, str(error)) from None
    return file.getvalue()
