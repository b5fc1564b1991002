"""Measures the files in a GenerateRequest without parsing it, as a parsed message can take 40 times its size."""

from collections.abc import Iterator
from itertools import islice

from google.protobuf.message import DecodeError

from ekiden.protos import inference_pb2 as api

_MAX_FIELDS = 2**18  # More than the messages and parts that are allowed have. What follows counts as text.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# The fields that lead to files: the messages, their parts, and whatever a part holds but text.
_PATH = (
    {api.GenerateRequest.MESSAGES_FIELD_NUMBER},
    {api.Message.PARTS_FIELD_NUMBER},
    set(api.Part.DESCRIPTOR.fields_by_number) - {api.Part.TEXT_FIELD_NUMBER},
)


def count_file_bytes(raw: bytes) -> int:
    return sum(islice(_file_bytes(raw, 0, len(raw), 0), _MAX_FIELDS))


def _file_bytes(raw: bytes, at: int, end: int, depth: int) -> Iterator[int]:
    """Yield the size of each file in a message, and 0 for each other field."""
    while at < end:
        tag, at = _varint(raw, at)
        if (kind := tag & 7) in (_VARINT, _DELIMITED):
            value, at = _varint(raw, at)
            size = value if kind == _DELIMITED else 0
        else:
            size = _FIXED_BYTES.get(kind, end)
        if at + size > end:
            raise DecodeError
        leads_on, is_last = kind == _DELIMITED and tag >> 3 in _PATH[depth], depth == len(_PATH) - 1
        yield size if leads_on and is_last else 0
        if leads_on and not is_last:
            yield from _file_bytes(raw, at, at + size, depth + 1)
        at += size


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    """Return a number, and where it ends."""
    value = 0
    for index, byte in enumerate(raw[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError
