"""Finds the tool calls in a model's text."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import orjson

from ekiden.router.chat.arguments import JSON, read_arguments
from ekiden.router.chat.formats import Arguments, Call, Pair, ToolFormat
from ekiden.router.chat.schemas import ToolSchema

KEY = "[^<>]*"  # An argument's name, where it stands without quotes.
# A malformed call may be read to the end of the text. Past this many, a call must end before the next seems to begin.
_MAX_LONG_ATTEMPTS = 64
_ARGUMENT_KEYS = "arguments", "parameters"
_CALL_KEYS = "name", "id", "type", *_ARGUMENT_KEYS
_UNTIL_MARKUP = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"|[^"<]++)++', re.DOTALL)  # Up to a "<" outside JSON's strings.
_MALFORMED = ValueError, RecursionError, TypeError


class CallMatch(NamedTuple):
    """A call, and where it stands with all its markup."""

    call: Call
    start: int
    end: int


class CallParser:
    def __init__(self, format_: ToolFormat, schemas: Mapping[str, bytes]) -> None:
        """`schemas` are the tools' parameters as JSON, by name."""
        self._format, self._schemas = format_, schemas
        self._schema = cache(lambda name: ToolSchema(orjson.loads(schemas.get(name, b"null")) or {}))
        start = _spaced(format_.before) or rf'\{{\s*+"(?:{"|".join(_CALL_KEYS)})"'
        self._start = re.compile(rf"(?P<first>{_spaced(format_.first) or '(?!)'}\s*+)?(?P<call>{start})")

    def find(self, text: str, skip_malformed: bool = True) -> Iterator[CallMatch]:
        """Yield the well-formed tool calls, in order."""
        at = failures = 0
        next_start: int | None = _skip("", text, 0)
        while opening := self._start.search(text, at):
            start, at = opening.start("call"), opening.end()
            offset, scope = 0, text
            if failures >= _MAX_LONG_ATTEMPTS:
                following = self._start.search(text, at)
                offset, scope = start, text[start : following.start() if following else None]
            # JSON in the midst of other text is a call only if it has all the looks of one.
            is_marked = bool(self._format.before or opening["first"]) or start == next_start
            try:
                call, length = self._read_call(scope, start - offset, is_marked)
            except _MALFORMED:
                if not skip_malformed:
                    return
                failures += 1
                continue
            at, next_start = self._skip_punctuation(text, offset + length)
            yield CallMatch(call, opening.start(), at)

    def _read_call(self, text: str, at: int, is_marked: bool) -> tuple[Call, int]:
        form = self._format
        at = _skip(form.before, text, at)
        if form.between is None:
            whole, at = JSON.raw_decode(text, at)
            name, arguments = self._unpack(whole, is_marked)
        elif named := re.compile(rf"([\w.:-]++){_loose(form.between).pattern}").match(text, at):
            name, at = named[1], named.end()
            arguments, at = self._read_pairs(text, at, form.pair, name) if form.pair else JSON.raw_decode(text, at)
        else:
            raise ValueError("no name")
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise TypeError("no name, or arguments that are no object")
        orjson.dumps([name, arguments])  # Refuses what no reply could hold.
        return (name, arguments), self._skip_ending(text, at)

    def _unpack(self, whole: Any, is_marked: bool) -> tuple[Any, Any]:
        """The name and the arguments of a call that is one JSON object."""
        if not isinstance(whole, dict) or whole.keys() - set(_CALL_KEYS) or whole.keys() >= set(_ARGUMENT_KEYS):
            raise ValueError("it holds more than a call can")
        given = [whole[key] for key in _ARGUMENT_KEYS if key in whole]
        if (self._format.is_bare or not is_marked) and not (
            whole.get("name") in self._schemas and (given or is_marked)
        ):
            raise ValueError("other JSON")
        arguments = given[0] if given and given[0] not in (None, "") else {}
        return whole.get("name"), JSON.decode(arguments) if isinstance(arguments, str) else arguments

    def _read_pairs(self, text: str, at: int, pair: Pair, name: str) -> tuple[Arguments, int]:
        # One line break on either side belongs to the markup, and all other space to the value.
        opening = _spaced(pair.between) + (r"\n?" if pair.between.endswith("\n") else "")
        before_json = _spaced(pair.before_json) or "(?!)"
        head = re.compile(rf"{_loose(pair.before).pattern}({KEY}?)(?:{opening}|({before_json}))")
        texts, marked_as_json = {}, set()
        while found := head.match(text, at):
            end = self._find_value_end(text, found.end(), pair)
            value = text[found.end() : end]
            texts[found[1].strip()] = value.removesuffix("\n") if pair.after.startswith("\n") else value
            marked_as_json |= {found[1].strip()} if found[2] else set()
            at = end + len(pair.after.strip())
        if pair.before_json:
            return {key: JSON.decode(text) if key in marked_as_json else text for key, text in texts.items()}, at
        return read_arguments(texts, self._schema(name)), at

    def _find_value_end(self, text: str, start: int, pair: Pair) -> int:
        closing = pair.after.strip()
        end = text.index(closing, start)
        if text.startswith(("[", "{"), start):  # JSON's strings may hold any markup.
            json_end = found.end() if (found := _UNTIL_MARKUP.match(text, start)) else start
            if text.startswith(closing, json_end):
                with suppress(*_MALFORMED):
                    JSON.decode(text[start:json_end])
                    return json_end
        if (inner := text.find(self._format.opener, start, end)) >= 0 and text.find(pair.before, inner, end) >= 0:
            raise ValueError("the value was never closed, and this closing is a later call's")
        return end

    def _skip_ending(self, text: str, at: int) -> int:
        form = self._format
        if ending := _loose(form.after).match(text, at):
            return ending.end()
        if not form.pair:  # JSON shows by itself that it is whole, and models often stop there.
            at = _skip("", text, at)
            if len(text) - at < len(form.after) and form.after.strip().startswith(text[at:].strip()):
                return len(text)
            if self._start.match(text, at):
                return at
        raise ValueError("no ending")

    def _skip_punctuation(self, text: str, at: int) -> tuple[int, int | None]:
        """Where what follows a call ends, and where the next call of the same list would begin."""
        form = self._format
        if form.last and (found := _loose(form.last).match(text, at)):
            return found.end(), None
        # Llama's template has only one call, but the model puts semicolons between several.
        found = _loose(";" if form.separator is None else form.separator).match(text, at)
        return (found.end(), found.end()) if found else (at, None)


def _spaced(markup: str) -> str:
    """Return a pattern for the markup with any space between its parts."""
    return r"\s*+".join(map(re.escape, re.sub(r"(?<=[>\]])", " ", markup).split()))


@cache
def _loose(markup: str) -> re.Pattern[str]:
    """Compile `_spaced`, with any space around it too."""
    return re.compile(rf"\s*+{_spaced(markup)}\s*+")


def _skip(markup: str, text: str, at: int) -> int:
    if not (found := _loose(markup).match(text, at)):
        raise ValueError(f"no {markup}")
    return found.end()
