"""Parses a body's JSON, within limits on what that takes."""

import json
import re
import secrets
from typing import Any

from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import MAX_VIDEO_BYTES
from ekiden.router.inputs import body_limits
from ekiden.router.inputs.offload import count_brackets

# Once parsed, each takes some 30 times its bytes.
_MAX_BRACKETS = 2**19
_FILE_KEY = re.compile(rb'"(?:url|image_url|video_url|data)"\s*:\s*(?="[^"]{64})')
_MAX_FILE_STRING_BYTES = MAX_VIDEO_BYTES * 3 // 2  # The largest file in base64, with escapes and line breaks.


def parse_json(raw: bytes) -> Any:
    try:
        return _parse(raw) if len(raw) <= body_limits.MAX_BYTES_BESIDE_FILES else _parse_with_files(raw)
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError("body", f"is not valid JSON: {error}") from None
    finally:
        body_limits.free(raw)


def _parse(raw: bytes | bytearray, **options: Any) -> Any:
    if count_brackets(raw) > _MAX_BRACKETS:
        raise InvalidRequestError("body", f"must have at most {_MAX_BRACKETS} opening brackets and braces")
    return json.loads(raw, **options)


def _parse_with_files(raw: bytes) -> Any:
    """Parse the strings that look like files one by one, and the rest with a stand-in for each.

    So the rest can be measured first. And `json` would decode the whole body, at four bytes a character after an emoji.
    """
    key, rest, done = secrets.token_hex(8), bytearray(), 0
    for match in _FILE_KEY.finditer(raw):
        start, end = match.end(), raw.find(b'"', match.end() + 1, match.end() + _MAX_FILE_STRING_BYTES) + 1
        if end and start >= done and not raw.endswith(b'\\"', start, end) and raw[start:end].isascii():
            body_limits.check_beside_files(len(rest) + start - done)
            rest += b'%b{"%b":[%d,%d]}' % (raw[done:start], key.encode(), start, end)
            done = end
    body_limits.check_beside_files(len(rest) + len(raw) - done)
    rest += raw[done:]
    try:
        return _parse(rest, object_hook=lambda part: json.loads(raw[slice(*part[key])]) if key in part else part)
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from None  # Its position is not one in the body.
