"""What `/image` puts into a conversation."""

import base64
import io
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from ekiden.cli.chat import ChatSession
from ekiden.core.errors import EkidenError
from ekiden.core.images import MAX_IMAGE_BYTES

URL = "https://example.com/a%2Cb.png?x=1&y=2#z"


@pytest.fixture
def type_in(tmp_path, monkeypatch):
    """Gives a function that types lines, and returns the images of each question in the last request."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "a.png", "b c.png", "it's.png":
        (tmp_path / name).write_text(name)
    sent = []
    remote = SimpleNamespace(open=lambda _, body, __: sent.append(body) or nullcontext(io.BytesIO(b"data: [DONE]")))
    session = ChatSession(remote, "", {})

    def name_of(part):
        url = part["image_url"]["url"]
        return base64.b64decode(url.partition(",")[2]).decode() if url.startswith("data:") else url

    def type_in(*lines):
        for line in lines:
            session.handle_line(line)
        return [list(map(name_of, message["content"][:-1])) for message in sent[-1]["messages"][::2]]

    return type_in


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("b c.png", ["b c.png"]),
        ("it's.png", ["it's.png"]),
        (r"~/a.png  b\ c.png 'b c.png'", ["a.png", "b c.png", "b c.png"]),
        (f"'{URL}' a.png {URL}", [URL, "a.png", URL]),
        ("a.png " * 999, ["a.png"] * 999),
    ],
    ids=range(5),
)
def test_names_are_taken_as_typed_or_as_a_terminal_drops_them(type_in, typed, names):
    assert type_in(f"/image {typed}", "What?") == [names]


def test_pictures_stay_with_their_message_over_turns(type_in):
    lines = "/image a.png", "/image b c.png", "These?", "Why?", "/image it's.png", "And this?"
    assert type_in(*lines) == [["a.png", "b c.png"], [], ["it's.png"]]
    assert type_in("/image a.png", "/new", "Hello") == [[]]


@pytest.mark.parametrize(("typed", "named"), [("a.png no.png", "no.png"), ("large.png", "large.png"), ("", "FILE")])
def test_a_line_with_a_bad_name_adds_nothing(type_in, tmp_path, typed, named):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    with pytest.raises(EkidenError, match=f"^{named} must be a file of at most 20 MiB"):
        type_in(f"/image {typed}")
    assert type_in("Hello") == [[]]
