"""Reads arguments that a model writes as pairs of name and value, and copies them as JSON into a call's draft."""

import re
from collections.abc import Callable
from contextlib import suppress

import orjson

from ekiden.core.schemas.resolver import Resolver
from ekiden.router.chat.arguments import JSON, PYTHON_WORDS, declared_arguments, read_arguments, types_of_argument
from ekiden.router.chat.cursor import Cursor, MalformedError, Reading
from ekiden.router.chat.draft import CallDraft
from ekiden.router.chat.formats import Pair
from ekiden.router.chat.json_reader import JsonReader, escape

KEY = "[^<>]*"  # An argument's name, where it stands without quotes.
_KEY = re.compile(KEY)
_PLAIN = re.compile(r"[^<\n]*")
_DECIDING_CHARACTERS = 32  # A value's first, which show whether it can only be a string.
_MAY_BE_SCALAR = re.compile(rf"\s*([-+.0-9eE]*|true|false|null|{'|'.join(PYTHON_WORDS)})\s*")
_BRACKETS = {"[": "array", "{": "object"}


class PairReader:
    """A string is copied as it comes. Any other value waits for its end, as only that shows its type."""

    def __init__(
        self, cursor: Cursor, pair: Pair, ending: str, sees_call: Callable[[], Reading[bool]], constrained: bool
    ) -> None:
        """`ending` is the markup that ends a call."""
        self._cursor, self._pair, self._ending, self._sees_call = cursor, pair, ending, sees_call
        self._constrained = constrained
        self._unwritten: set[str] = set()  # The arguments that the tool declares, and this call has not yet had.
        self._json = JsonReader(cursor, sees_call)
        # One line break on either side belongs to the markup, and all other space to the value.
        closing = pair.after.strip()
        self._closings = [f"\n{closing}", closing] if pair.after.startswith("\n") else [closing]

    def copy(self, draft: CallDraft, schema: Resolver) -> Reading[None]:
        texts: dict[str, str] = {}
        separator, self._unwritten = "{", declared_arguments(schema)
        while (yield from self._cursor.take_markup(self._pair.before)):
            key, marked = yield from self._read_key()
            self._unwritten.discard(key)
            types = marked or types_of_argument(schema, key)
            if types is None:  # In a union, a later tag may decide.
                texts[key] = (yield from self._read_value(CallDraft(), set(_BRACKETS.values()))) or ""
                continue
            draft.write(f'{separator}"{escape(key)}":')
            draft.release(self._cursor.at)
            separator = ","
            if (text := (yield from self._read_value(draft, types))) is not None:
                draft.write(_to_json(key, text, marked, schema))
        for key, value in read_arguments(texts, schema).items():
            draft.write(f'{separator}"{escape(key)}":{_dump(value)}')
            separator = ","
        draft.write("{}" if separator == "{" else "}")

    def _read_key(self) -> Reading[tuple[str, set[str] | None]]:
        """Return an argument's name, and its types if the markup tells them."""
        cursor, pair = self._cursor, self._pair
        head = (yield from cursor.take_all(_KEY)).strip()
        options = [(pair.between, {"string"}), (pair.before_json, set(_BRACKETS.values()))]
        for markup, types in options if pair.before_json else [(pair.between, None)]:
            lead = re.split("[<>]", markup)[0]
            if head.endswith(lead) and (yield from cursor.take_markup(markup.removeprefix(lead))):
                if markup.endswith("\n"):
                    yield from cursor.take("\n")
                return head.removesuffix(lead).strip(), types
        raise MalformedError

    def _read_value(self, draft: CallDraft, types: set[str]) -> Reading[str | None]:
        """Return a value's text, or None if it has been written to the draft as a string."""
        cursor = self._cursor
        if _BRACKETS.get((yield from cursor.peek())) in types and (json := (yield from self._read_json())):
            return json
        start, is_decided, is_string, saw_call = cursor.at, False, False, False
        while True:
            if not (text := (yield from cursor.take_some(_PLAIN))):
                end = cursor.at
                if (yield from self._take_closing()) or (not saw_call and (yield from self._sees_next_argument())):
                    break
                if not (text := (yield from cursor.peek())) or (
                    saw_call and (yield from cursor.sees(self._pair.before))
                ):
                    raise MalformedError  # The value was never closed, and the next closing is a later call's.
                saw_call = saw_call or (text == "<" and (yield from self._sees_call()))
                draft.is_doubtful |= saw_call or (text == "<" and (yield from self._sees_ending()))
                cursor.at += 1
            if not is_decided and cursor.at - start >= _DECIDING_CHARACTERS:
                is_decided, text = True, cursor.text[start : cursor.at]
                if is_string := _is_string(text[:_DECIDING_CHARACTERS], types):
                    draft.write('"')
            if is_string:
                draft.write(escape(text))
                draft.release(cursor.at)
        if not is_string:
            return cursor.text[start:end]
        draft.write('"')
        return None

    def _read_json(self) -> Reading[str | None]:
        """Return the value if it is JSON, whose strings may hold any markup."""
        cursor, start = self._cursor, self._cursor.at
        with suppress(MalformedError):
            json = yield from self._json.read()
            yield from cursor.expect(self._pair.after)
            return json
        if self._constrained:  # Under a grammar no string begins like this, so the JSON was cut off.
            raise MalformedError
        cursor.at, cursor.ran_out = start, False
        return None

    def _sees_next_argument(self) -> Reading[bool]:
        """Whether an argument that is still to come begins here. Models sometimes leave out the closing before it."""
        cursor, start, found = self._cursor, self._cursor.at, False
        if self._constrained or not self._unwritten:
            return False
        if "\n" in self._pair.after:
            yield from cursor.take("\n")
        if (yield from cursor.take(self._pair.before)):
            with suppress(MalformedError):
                found = (yield from self._read_key())[0] in self._unwritten
        cursor.at = start
        return found

    def _sees_ending(self) -> Reading[bool]:
        """Whether the call seems to end within a value. If that is never closed, the rest must still become prose."""
        cursor, start = self._cursor, self._cursor.at
        found = not self._constrained and (yield from cursor.take_markup(self._ending))
        cursor.at = start
        return found

    def _take_closing(self) -> Reading[bool]:
        for closing in self._closings:
            if (yield from self._cursor.take(closing)):
                return True
        return False


def _is_string(head: str, types: set[str]) -> bool:
    """Whether a value that begins so is a string, however it goes on."""
    may_be_other = _MAY_BE_SCALAR.fullmatch(head) or _BRACKETS.get(head.lstrip()[:1]) in types
    return types == {"string"} or ("string" in types and not may_be_other)


def _to_json(key: str, text: str, marked: set[str] | None, schema: Resolver) -> str:
    if not marked:
        return _dump(read_arguments({key: text}, schema)[key])
    try:
        return _dump(text if "string" in marked else JSON.decode(text))
    except (ValueError, RecursionError):
        raise MalformedError from None


def _dump(value: object) -> str:
    try:
        return orjson.dumps(value).decode()
    except TypeError:  # No reply could hold it.
        raise MalformedError from None
