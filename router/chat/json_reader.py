"""Checks JSON while a model writes it, and copies it without its spaces into a call's draft."""

import re
from collections.abc import Callable

import orjson

from ekiden.router.chat.cursor import Cursor, MalformedError, Reading
from ekiden.router.chat.draft import CallDraft

_MAX_DEPTH = 128
_WORD = re.compile(r"[-+.0-9A-Za-z]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN = re.compile(r'[^"\\<\[{]*')  # It also stops where a call may begin.
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]")


class JsonReader:
    def __init__(self, cursor: Cursor, sees_call: Callable[[], Reading[bool]]) -> None:
        """`sees_call` says whether another call seems to begin here."""
        self._cursor, self._sees_call = cursor, sees_call

    def copy(self, draft: CallDraft, depth: int = 0) -> Reading[None]:
        """Copy one value."""
        cursor = self._cursor
        yield from cursor.skip_space()
        if depth > _MAX_DEPTH:
            raise MalformedError
        if (first := (yield from cursor.peek())) == '"':
            yield from self._copy_string(draft, is_value=True)
        elif first in ("{", "["):
            yield from self._copy_members(draft, first, depth)
        else:
            start = cursor.at
            if not _SCALAR.fullmatch(word := (yield from cursor.take_all(_WORD))):
                raise MalformedError
            draft.release(start)
            draft.write(word)

    def read(self) -> Reading[str]:
        """Return one value's JSON."""
        yield from self.copy(scratch := CallDraft())
        return scratch.arguments

    def read_string(self) -> Reading[str]:
        yield from self._copy_string(scratch := CallDraft(), is_value=False)
        return orjson.loads(scratch.arguments)

    def _copy_members(self, draft: CallDraft, opening: str, depth: int) -> Reading[None]:
        cursor, closing = self._cursor, "}" if opening == "{" else "]"
        cursor.at += 1
        draft.write(opening)
        goes_on = not (yield from cursor.take_markup(closing))
        while goes_on:
            if opening == "{":
                yield from self._copy_key(draft)
                yield from cursor.expect(":")
                draft.write(":")
            yield from self.copy(draft, depth + 1)
            if goes_on := (yield from cursor.take_markup(",")):
                draft.write(",")
            else:
                yield from cursor.expect(closing)
        draft.write(closing)

    def _copy_key(self, draft: CallDraft) -> Reading[None]:
        yield from self._copy_string(draft, is_value=False)

    def _copy_string(self, draft: CallDraft, is_value: bool) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.expect('"')
        draft.write('"')
        while True:
            if is_value:
                draft.release(cursor.at)
            if text := (yield from cursor.take_some(_PLAIN)):
                draft.write(escape(text))  # Models write line breaks as they are.
            elif (yield from cursor.take('"')):
                draft.write('"')
                return
            elif not (character := (yield from cursor.peek())):
                raise MalformedError
            elif character == "\\":
                draft.write((yield from self._take_escape()))
            else:
                draft.is_doubtful |= yield from self._sees_call()
                cursor.at += 1
                draft.write(character)

    def _take_escape(self) -> Reading[str]:
        cursor = self._cursor
        if (text := (yield from cursor.peek(2))) == "\\u" and _HIGH_SURROGATE.match(
            text := (yield from cursor.peek(6))
        ):
            text = yield from cursor.peek(12)
        try:
            orjson.loads(f'"{text}"')
        except ValueError:
            raise MalformedError from None
        cursor.at += len(text)
        return text


def escape(text: str) -> str:
    """Return the text as it stands between JSON's quotes."""
    return orjson.dumps(text)[1:-1].decode()
