"""Reads the file of an image or a video in a request, from bytes, a data: URL or an allowed host."""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from string import punctuation
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import pybase64
from yarl import URL

from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.images import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, MODELS_DETAIL, Detail, Kind

MAX_FETCHES = 16  # At once, and each may hold a whole file.
FETCH_WAIT_SECONDS = 60
FETCH_SECONDS = 10  # For all of a URL's tries.
MAX_VIDEO_FETCHES, VIDEO_FETCH_SECONDS = 2, 60
RETRY_PAUSE_SECONDS = 0.25, 1.0
MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 8192
_BASE64_MARK = re.compile(";base64,", re.IGNORECASE)
_STRAY_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_MAX_BYTES = {"image": MAX_IMAGE_BYTES, "video": MAX_VIDEO_BYTES}


@dataclass(frozen=True)
class ImageSource:
    field: str  # Where it stands in the request.
    content: str | bytes  # A URL, or the file.
    detail: Detail = MODELS_DETAIL
    kind: Kind = "image"


class _OriginError(Exception):
    """A URL's host has failed, so the same request may pass later."""


class ImageFiles:
    def __init__(self, hosts: Collection[str]) -> None:
        """URLs are fetched only from `hosts`, in which * stands for anything."""
        self._hosts = hosts
        self._free_slots = {"image": asyncio.Semaphore(MAX_FETCHES), "video": asyncio.Semaphore(MAX_VIDEO_FETCHES)}

    async def read(self, source: ImageSource) -> bytes:
        """Return the file of a source that has been through `decode_inline`."""
        if not isinstance(source.content, str):
            return source.content
        with _refusing(source):
            url = self._check_url(source.content, source.kind)
            async with self._slot(source.kind):
                return _check_size(await self._fetch(url, source.kind), source.kind)

    @asynccontextmanager
    async def _slot(self, kind: Kind) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(FETCH_WAIT_SECONDS):
                await self._free_slots[kind].acquire()
        except TimeoutError:
            raise OverloadedError(f"an image URL has waited {FETCH_WAIT_SECONDS} s behind other fetches") from None
        try:
            yield
        finally:
            self._free_slots[kind].release()

    async def _fetch(self, url: URL, kind: Kind) -> bytes:
        """Fetch a file, and try again if its origin fails."""
        seconds = VIDEO_FETCH_SECONDS if kind == "video" else FETCH_SECONDS
        try:
            async with asyncio.timeout(seconds), aiohttp.ClientSession() as http:
                for pause in RETRY_PAUSE_SECONDS:
                    with suppress(_OriginError):
                        return await self._follow(http, url, kind)
                    await asyncio.sleep(pause)
                return await self._follow(http, url, kind)
        except TimeoutError:
            raise _OriginError(f"did not arrive from {url.host} within {seconds} s") from None

    async def _follow(self, http: aiohttp.ClientSession, url: URL, kind: Kind) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            try:
                async with http.get(url, allow_redirects=False) as reply:
                    if reply.status not in (301, 302, 303, 307, 308):
                        return await _download(reply, _MAX_BYTES[kind])
            except aiohttp.InvalidURL:
                raise ValueError("is not a valid URL") from None
            except aiohttp.ClientError as error:
                raise _OriginError(f"could not be fetched from {url.host}: {type(error).__name__}") from None
            if not (location := reply.headers.get("location")):
                raise ValueError(f"{url.host} answered {reply.status} with no Location to go to")
            url = self._check_url(urljoin(str(url), location), kind)
        raise ValueError(f"was redirected more than {MAX_REDIRECTS} times")

    def _check_url(self, location: str, kind: Kind) -> URL:
        if (url := _as_written(location)).scheme not in ("http", "https") or not url.raw_host:
            raise ValueError(f"must be a URL that starts with data:{kind}/...;base64, or with http")
        if not any(fnmatchcase(url.raw_host, host) for host in self._hosts):
            raise ValueError(f"this server may not fetch from {url.host}: send a data: URL, or add it to --image-hosts")
        return url


def decode_inline(source: ImageSource) -> ImageSource:
    """Return the source with its file, if the request holds that, or else with a URL of bounded length."""
    with _refusing(source):
        if isinstance(content := source.content, bytes):
            return replace(source, content=_check_size(content, source.kind))
        if content[:64].lstrip().lower().startswith("data:"):
            return replace(source, content=_check_size(_decode_data_url(content, source.kind), source.kind))
        return replace(source, content=url if len(url := content.strip()) <= _MAX_URL_LENGTH else "")


@contextmanager
def _refusing(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(source.field, str(error)) from None
    except _OriginError as error:
        raise UnavailableError(f"{source.field}: {error}") from None


def _as_written(location: str) -> URL:
    """Parse a URL, and escape only what HTTP cannot carry. yarl would also undo escapes, which a signature covers."""
    url, written = URL(location), urlsplit(location)
    path, query = (
        quote(_STRAY_PERCENT.sub("%25", part), punctuation, errors="surrogateescape")
        for part in (written.path, written.query)
    )
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def _check_size(content: bytes, kind: Kind) -> bytes:
    if not 0 < len(content) <= _MAX_BYTES[kind]:
        raise ValueError(f"must be at most {_MAX_BYTES[kind]} bytes" if content else "is empty")
    return content


def _decode_data_url(url: str, kind: Kind) -> bytes:
    """Decode a data: URL.

    Takes line breaks, missing padding, the URL-safe alphabet and percent signs, as browsers and tools write them.
    A browser's recording also has commas in its type, such as video/webm;codecs=vp8,opus.
    """
    end = _BASE64_MARK.search(url, 0, _MAX_URL_LENGTH)
    header, text = (url[: end.end() - 1], url[end.end() :]) if end else url.partition(",")[::2]
    if not "".join(unquote(header).split()).lower().endswith(";base64"):
        raise ValueError(f"a data: URL must start with data:{kind}/...;base64,")
    try:
        # Unlike the standard library's, it frees the GIL.
        return pybase64.b64decode(unquote(text).replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise ValueError("is not valid base64") from None


async def _download(reply: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if reply.status != 200:
        is_temporary = reply.status >= 500 or reply.status in (408, 429)
        raise (_OriginError if is_temporary else ValueError)(f"{reply.url.host} answered {reply.status}")
    with io.BytesIO() as file:  # It gives up its bytes without a copy.
        async for chunk in reply.content.iter_any():
            if max(file.tell() + len(chunk), reply.content_length or 0) > max_bytes:
                raise ValueError(f"must be at most {max_bytes} bytes")
            file.write(chunk)
        return file.getvalue()
