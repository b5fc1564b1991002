"""Reads the file of an image in a request, from bytes, a data: URL or an allowed host."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

import aiohttp
import pybase64
from yarl import URL

from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import MAX_IMAGE_BYTES

FETCH_SECONDS = 10
MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 8192
_TOO_LARGE = f"must be at most {MAX_IMAGE_BYTES} bytes"


@dataclass(frozen=True)
class ImageSource:
    field: str  # Where it stands in the request.
    content: str | bytes  # A URL, or the file.


class ImageFiles:
    def __init__(self, hosts: Collection[str]) -> None:
        """URLs are fetched only from `hosts`, in which * stands for anything."""
        self._hosts = hosts

    async def read(self, source: ImageSource) -> bytes:
        """Return the file of a source that has been through `decode_inline`."""
        with _refusing(source):
            return _check_size(await self._fetch(source.content)) if isinstance(source.content, str) else source.content

    async def _fetch(self, location: str) -> bytes:
        url = self._check_url(URL(location))
        try:
            async with asyncio.timeout(FETCH_SECONDS), aiohttp.ClientSession() as http:
                for _ in range(1 + MAX_REDIRECTS):
                    async with http.get(url, allow_redirects=False) as reply:
                        if reply.status not in (301, 302, 303, 307, 308):
                            return await _download(reply)
                        url = self._check_url(url.join(URL(reply.headers.get("location", ""))))
        except TimeoutError:
            raise ValueError(f"did not arrive from {url.host} within {FETCH_SECONDS} s") from None
        except aiohttp.ClientError as error:
            raise ValueError(f"could not be fetched from {url.host}: {type(error).__name__}") from None
        raise ValueError(f"was redirected more than {MAX_REDIRECTS} times")

    def _check_url(self, url: URL) -> URL:
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ValueError("must be a URL that starts with data:image/...;base64, or with http")
        if not any(fnmatchcase(url.raw_host, host) for host in self._hosts):
            raise ValueError(f"this server may not fetch from {url.host}: send a data: URL, or add it to --image-hosts")
        return url


def decode_inline(source: ImageSource) -> ImageSource:
    """Return the source with its file, if the request holds that, or else with a URL of bounded length."""
    with _refusing(source):
        if isinstance(content := source.content, bytes):
            return ImageSource(source.field, _check_size(content))
        if content[:64].lstrip().lower().startswith("data:"):
            return ImageSource(source.field, _check_size(_decode_data_url(content)))
        return ImageSource(source.field, url if len(url := content.strip()) <= _MAX_URL_LENGTH else "")


@contextmanager
def _refusing(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(source.field, str(error)) from None


def _check_size(content: bytes) -> bytes:
    if not 0 < len(content) <= MAX_IMAGE_BYTES:
        raise ValueError(_TOO_LARGE if content else "is empty")
    return content


def _decode_data_url(url: str) -> bytes:
    """Decode a data: URL.

    Takes line breaks, missing padding, the URL-safe alphabet and percent signs, as browsers and tools write them.
    """
    header, _, text = url.partition(",")
    if not "".join(unquote(header).split()).lower().endswith(";base64"):
        raise ValueError("a data: URL must start with data:image/...;base64,")
    try:
        # Unlike the standard library's, it frees the GIL.
        return pybase64.b64decode(unquote(text).replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise ValueError("is not valid base64") from None


async def _download(reply: aiohttp.ClientResponse) -> bytes:
    if reply.status != 200:
        raise ValueError(f"{reply.url.host} answered {reply.status}")
    file = bytearray()
    async for chunk in reply.content.iter_any():
        file += chunk
        if max(len(file), reply.content_length or 0) > MAX_IMAGE_BYTES:
            raise ValueError(_TOO_LARGE)
    return bytes(file)
