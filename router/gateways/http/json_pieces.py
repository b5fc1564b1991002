"""JSON that is made piece by piece as it is sent, so that no reply holds the event loop or lies in memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import orjson

from ekiden.router.throttle import SLICE_BYTES

_GAP = b"\0"  # JSON has it nowhere else.


class Lazy(NamedTuple):
    """A list whose items are made only when their turn comes, this many at a time."""

    items: Iterable[Any]
    batch: int = 16


def json_pieces(value: Any) -> Iterator[bytes]:
    """Serialise a value, which may hold `Lazy` lists, and bytes that are JSON already."""
    postponed: list[Lazy | bytes] = []

    def postpone(part: Lazy | bytes) -> orjson.Fragment:
        postponed.append(part)
        return orjson.Fragment(_GAP)

    *before_each, last = orjson.dumps(value, default=postpone).split(_GAP)
    for before, part in zip(before_each, postponed, strict=True):
        yield before
        if isinstance(part, bytes):
            yield from (part[start : start + SLICE_BYTES] for start in range(0, len(part), SLICE_BYTES))
        else:
            yield from _list_pieces(iter(part.items), part.batch)
    yield last


def _list_pieces(items: Iterator[Any], size: int) -> Iterator[bytes]:
    opening = b"["
    while batch := list(islice(items, size)):
        pieces = json_pieces(batch)
        held = opening + next(pieces)[1:]
        for piece in pieces:
            yield held
            held = piece
        yield held[:-1]
        opening = b","
    yield b"[]" if opening == b"[" else b"]"
