"""Reads a batch's input: OpenAI's JSONL, with one request on each line."""

import hashlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ekiden.core.errors import EkidenError

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
MAX_LINE_BYTES = 33 * 2**20  # Over the 32 MiB of text that a router takes.
ID_PREFIX = "batch_req_line"
_CUSTOM_ID_DIGEST_BYTES = 16


@dataclass(frozen=True)
class Request:
    custom_id: str
    route: str
    body: bytes


@dataclass(frozen=True)
class BadLine:
    custom_id: str | None
    code: str
    problem: str


class Line(NamedTuple):
    number: int
    content: Request | BadLine


class BatchInput:
    """An input file, checked in one pass. It keeps a few bytes for each line, and reads the lines again to run them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Each is indexed by a line's number. A blank line's digest is 0.
        self._digests, self._is_request = array("Q", [0]), bytearray(1)
        custom_ids = bytearray(_CUSTOM_ID_DIGEST_BYTES)
        self.num_lines = 0  # Without the blank ones.
        unreadable, has_object = "", False
        for text in self._read():
            content = _parse(text) if text else None
            if isinstance(content, BadLine) and content.code == "invalid_json_line":
                unreadable = unreadable or f"Line {len(self._digests)}: {content.problem}"
            elif content:
                has_object = True
            self.num_lines += bool(text)
            self._digests.append(_digest(text))
            self._is_request.append(isinstance(content, Request))
            custom_id = content.custom_id if isinstance(content, Request) else ""
            custom_ids += hashlib.blake2b(custom_id.encode(), digest_size=_CUSTOM_ID_DIGEST_BYTES).digest()
        if unreadable and not has_object:  # As with UTF-16. Results for its lines would bar the mended file.
            raise EkidenError(f"no line of {path} is a JSON object. {unreadable}")
        self.last_line = len(self._digests) - 1
        _, firsts = np.unique(np.frombuffer(custom_ids, f"V{_CUSTOM_ID_DIGEST_BYTES}"), return_index=True)
        self._is_duplicate = np.frombuffer(self._is_request, bool).copy()
        self._is_duplicate[firsts] = False

    def result_id(self, number: int) -> str:
        """Return the id of a line's result. It names the line and its text, so it ties an output to its input."""
        # An edit of an earlier line may make this one a duplicate, which changes its result too.
        return f"{ID_PREFIX}{number:09}_{self._digests[number] ^ int(self._is_duplicate[number]):016x}"

    def has_requests(self, done: bytearray) -> bool:
        """Say whether a line that is not done needs a cluster."""
        return bool((np.frombuffer(self._is_request, bool) & ~self._is_duplicate & ~np.frombuffer(done, bool)).any())

    def pending(self, done: bytearray) -> Iterator[Line]:
        """Yield the lines that are neither blank nor done."""
        texts = self._read()
        for number in range(1, self.last_line + 1):
            text = next(texts, b"")
            if done[number]:
                continue
            if _digest(text) != self._digests[number]:
                raise EkidenError(f"line {number} of {self.path} changed while the batch ran")
            if text:
                content = _parse(text)
                if self._is_duplicate[number]:
                    content = BadLine(content.custom_id, "duplicate_custom_id", "an earlier line has this custom_id")
                yield Line(number, content)

    def _read(self) -> Iterator[bytes]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise EkidenError(f"{self.path} is not a regular file. The input is read twice, so save it in one")
            with self.path.open("rb") as file:
                yield from _read_lines(file)
        except OSError as error:
            raise EkidenError(f"cannot read {self.path}: {error.strerror}") from None


def _read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line without the space around it. One that is too long is cut to a byte over the limit."""
    while text := file.readline(MAX_LINE_BYTES + 1):
        if len(text) <= MAX_LINE_BYTES:
            yield text.removeprefix(b"\xef\xbb\xbf").strip()  # Files that were joined each bring their BOM.
            continue
        rest = text
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(MAX_LINE_BYTES)
        yield text


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) if text else 0


def _parse(text: bytes) -> Request | BadLine:
    if len(text) > MAX_LINE_BYTES:
        return BadLine(None, "line_too_long", f"a line may have at most {MAX_LINE_BYTES} bytes")
    try:
        return _read_request(json.loads(text.decode()))  # orjson would round a long integer, as in a schema.
    except UnicodeDecodeError as error:
        return BadLine(None, "invalid_json_line", f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8")
    except json.JSONDecodeError as error:
        return BadLine(None, "invalid_json_line", f"it is not JSON, at column {error.pos + 1}: {error.msg}")
    except (ValueError, RecursionError):
        return BadLine(None, "invalid_json_line", "its JSON is nested too deeply, or has a number that is too long")


def _read_request(line: object) -> Request | BadLine:
    """Check a line's envelope. The body is the router's to judge."""
    if not isinstance(line, dict):
        return BadLine(None, "invalid_json_line", "it must be one JSON object, with custom_id, method, url and body")
    custom_id, body = line.get("custom_id"), line.get("body")
    if not (isinstance(custom_id, str) and custom_id and custom_id.encode(errors="ignore").decode() == custom_id):
        return BadLine(None, "invalid_custom_id", "custom_id must be a string of Unicode text, and not empty")
    if str(line.get("method")).upper() != "POST":
        return BadLine(custom_id, "invalid_method", "method must be POST")
    if line.get("url") not in ROUTES:
        return BadLine(custom_id, "invalid_url", f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        return BadLine(custom_id, "invalid_body", "body must be a JSON object")
    body.pop("stream", None)  # A result is whole, and has the tokens that a stream would.
    # A lone surrogate goes back to the JSON escape that it came from.
    encoded = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    return Request(custom_id, line["url"], encoded)
