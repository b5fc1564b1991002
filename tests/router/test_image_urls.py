"""Fetching an image's URL, from an origin whose every byte the test chooses."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.router.inputs import image_files
from ekiden.router.inputs.image_files import ImageFiles, ImageSource
from tests.in_one_loop import until


def reply(status, header="content-length: 0", body=""):
    return f"HTTP/1.1 {status} Any\r\nconnection: close\r\n{header}\r\n\r\n{body}".encode()


FILE, DROPPED, CUT = reply(200, "content-length: 4", "file"), b"", reply(200, "content-length: 5", "file")


@pytest.fixture
async def origin(monkeypatch):
    """It gives each of its `replies` once, and then the file. It notes the targets that it was asked for."""
    monkeypatch.setattr(image_files, "RETRY_PAUSE_SECONDS", (0, 0))
    monkeypatch.setattr(image_files, "MAX_FETCHES", 2)
    origin, files = SimpleNamespace(replies=[], asked=[], awake=asyncio.Event()), ImageFiles(["127.0.0.1"])
    origin.awake.set()

    async def answer(reader, writer):
        with closing(writer):
            origin.asked.append((await reader.readuntil(b"\r\n\r\n")).split(b" ")[1].decode())
            await origin.awake.wait()
            writer.write(origin.replies.pop(0) if origin.replies else FILE)

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        origin.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        origin.read = lambda target="/": files.read(ImageSource("picture", origin.url + target))
        yield origin
        origin.awake.set()
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Cb.png?cred=me%40x%2F2026", None),
        ("/%7e%41%2f//b;v=1,2?sig=a+b%2B%3d&&x&y=[1]|{2}&z=/?:@", None),
        ("/my photo é.png?q=a b&sig=%2F#top", "/my%20photo%20%C3%A9.png?q=a%20b&sig=%2F"),
        ("/100%.png", "/100%25.png"),
    ],
)
async def test_a_url_is_fetched_as_written_also_after_a_redirect(origin, written, sent):
    origin.replies = [reply(302, f"location: {origin.url}{written}"), reply(307, f"location: {written}")]
    assert await origin.read(written) == b"file"
    assert origin.asked == [sent or written] * 3


async def test_a_relative_redirect_keeps_the_escapes_of_its_base(origin):
    origin.replies = [reply(302, "location: c%2Cd.png?e=%40")]
    await origin.read("/a%2Cb/old.png?old")
    assert origin.asked[1] == "/a%2Cb/c%2Cd.png?e=%40"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (reply(503), "answered 503"),
        (reply(500), "answered 500"),
        (reply(429), "answered 429"),
        (DROPPED, "ServerDisconnectedError"),
        (CUT, "ClientPayloadError"),
    ],
    ids=["503", "500", "429", "dropped", "cut"],
)
async def test_an_origin_that_fails_is_tried_again_and_the_client_is_not_blamed(origin, failure, cause):
    origin.replies = [failure] * 2
    assert await origin.read() == b"file"
    origin.replies = [failure] * 9
    with pytest.raises(UnavailableError, match=f"^picture: .*127.0.0.1.* {cause}"):
        await origin.read()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply(403), "answered 403"),
        (reply(302), "answered 302 with no Location"),
        (reply(302, "location: http://["), "URL"),
        (reply(200), "is empty"),
    ],
    ids=["403", "no location", "bad location", "empty"],
)
async def test_a_url_that_leads_to_no_file_is_refused_at_once(origin, answer, cause):
    origin.replies = [answer]
    with pytest.raises(InvalidRequestError, match=f"^picture: .*{cause}"):
        await origin.read()
    assert len(origin.asked) == 1


async def test_a_silent_origin_is_not_the_clients_fault(origin, monkeypatch):
    monkeypatch.setattr(image_files, "FETCH_SECONDS", 0.05)
    origin.awake.clear()
    with pytest.raises(UnavailableError, match="did not arrive"):
        await origin.read()


async def test_fetches_past_the_limit_wait_for_a_limited_time(origin, monkeypatch):
    origin.awake.clear()
    reading = asyncio.gather(*(origin.read() for _ in range(20)))
    await until(lambda: len(origin.asked) >= 2)
    monkeypatch.setattr(image_files, "FETCH_WAIT_SECONDS", 0.05)
    with pytest.raises(OverloadedError, match="behind other fetches"):
        await origin.read()
    assert len(origin.asked) == 2
    origin.awake.set()
    assert await reading == [b"file"] * 20
