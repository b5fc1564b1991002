"""Finds the tool calls in a model's text, while that is being written."""

import math
import re
from collections.abc import Mapping
from functools import cache

import orjson

from ekiden.core.schemas.resolver import Resolver
from ekiden.router.chat.cursor import Cursor, MalformedError, Reading
from ekiden.router.chat.draft import CallDraft, CallPiece, CallStatus
from ekiden.router.chat.formats import ToolFormat
from ekiden.router.chat.gemma_reader import GemmaReader
from ekiden.router.chat.json_reader import JsonReader
from ekiden.router.chat.pair_reader import PairReader

_ARGUMENT_KEYS = "arguments", "parameters"
_CALL_KEYS = "name", "id", "type", *_ARGUMENT_KEYS
_NAME = re.compile(r"[\w.:-]*")


class CallParser:
    """Divides a text into calls and the prose around them. A call that is malformed early on stays prose."""

    def __init__(
        self, format_: ToolFormat, schemas: Mapping[str, bytes], parallel: bool = True, constrained: bool = False
    ) -> None:
        """`schemas` are the tools' parameters as JSON, by name.

        A call that a grammar has `constrained` can only be cut off, and what looks like another within it is text.
        """
        self.prose: list[str] = []  # What stands before each call, and at the end what follows the last.
        self.spans: list[range] = []  # Of the completed calls, in the text.
        self._format, self._schemas, self._constrained = format_, schemas, constrained
        self._most_calls = math.inf if parallel else 1
        self._schema = cache(lambda name: Resolver(orjson.loads(schemas.get(name, b"null")) or {}))
        initials = {markup[0] for markup in (format_.first, format_.before or "{") if markup}
        self._plain = re.compile(f"[^{re.escape(''.join(initials))}]*")
        self._cursor = cursor = Cursor()
        self._json = (GemmaReader if format_.is_gemma else JsonReader)(cursor, self._sees_rival)
        self._pairs = format_.pair and PairReader(cursor, format_.pair, format_.after, self._sees_rival, constrained)
        self._drafts: list[CallDraft] = []
        self._unsent = 0  # The first of those with more to send.
        self._prose_start, self._opening = 0, 0
        self._is_cut_off = False
        self._reading = self._read_calls()

    @property
    def calls(self) -> list[CallPiece]:
        """Each call whole, once the text has ended."""
        return [draft.whole() for draft in self._drafts]

    def add(self, text: str) -> list[CallPiece]:
        """Take more text, and return the pieces of calls that are now certain."""
        self._cursor.text += text
        next(self._reading, None)
        pieces = []
        while self._unsent < len(self._drafts) and (piece := self._drafts[self._unsent].take_piece()):
            pieces.append(piece)
            self._note_prose(piece.position)
            self._unsent += piece.status != "in_progress"
        return pieces

    def finish(self, text: str, cut_off: bool) -> list[CallPiece]:
        """Take the last text. A call that is `cut_off` after its name is returned as far as it got."""
        self._cursor.has_ended, self._is_cut_off = True, cut_off
        pieces = self.add(text)
        self.prose.append(self._cursor.text[self._prose_start :])
        return pieces

    def _note_prose(self, position: int) -> None:
        if len(self.prose) == position:
            self.prose.append(self._cursor.text[self._prose_start : self._opening])

    def _read_calls(self) -> Reading[None]:
        cursor, form = self._cursor, self._format
        yield from cursor.skip_space()
        next_in_list: int | None = cursor.at
        while len(self._drafts) < self._most_calls:
            yield from cursor.take_all(self._plain)
            if not (yield from cursor.peek()):
                return
            self._opening = cursor.at
            opens_list = bool(form.first) and (yield from cursor.take_markup(form.first))
            if not (yield from self._sees_call()):
                cursor.at = self._opening + 1
                continue
            # JSON in the midst of other text is a call only if it has all the looks of one.
            is_marked = bool(form.before) or opens_list or self._opening == next_in_list
            yield from cursor.skip_space()
            start, cursor.ran_out = cursor.at, False
            self._drafts.append(draft := CallDraft(len(self._drafts)))
            try:
                yield from self._read_call(draft, is_marked)
            except MalformedError:
                self._end_early(draft, start)
                if self._constrained:
                    return
            else:
                self._end(draft, "completed")
                self.spans.append(range(start, cursor.at))
                next_in_list = yield from self._skip_punctuation()
                self._prose_start = cursor.at

    def _end(self, draft: CallDraft, status: CallStatus) -> None:
        draft.end(status)
        self._note_prose(draft.position)
        self._prose_start = self._cursor.at

    def _end_early(self, draft: CallDraft, start: int) -> None:
        """Keep a call that is cut off or has been sent in part, and make prose of any other."""
        cursor = self._cursor
        if draft.name and self._is_cut_off and cursor.ran_out and not draft.is_doubtful:
            cursor.at = len(cursor.text)
            self._end(draft, "incomplete")
        elif draft.is_committed:
            cursor.at = draft.resume_at
            self._end(draft, "incomplete")
        else:
            cursor.at = start + 1
            self._drafts.pop()

    def _sees_call(self) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.at
        found = yield from cursor.take_markup(self._format.before or "{")
        if found and not self._format.before:
            found = False
            for key in _CALL_KEYS:
                found = found or (yield from cursor.take_markup(f'"{key}"'))
        cursor.at = start
        return found

    def _sees_rival(self) -> Reading[bool]:
        """Whether another call seems to begin within this one."""
        cursor, start = self._cursor, self._cursor.at
        if self._constrained:
            return False
        yield from cursor.take_markup(self._format.first)
        found = yield from self._sees_call()
        cursor.at = start
        return found

    def _read_call(self, draft: CallDraft, is_marked: bool) -> Reading[None]:
        cursor, form = self._cursor, self._format
        yield from cursor.expect(form.before)
        if form.between is None:
            yield from self._read_object(draft, is_marked)
        else:
            yield from cursor.skip_space()
            name = form.read_name((yield from cursor.take_all(_NAME)))
            if not name or cursor.ran_out:
                raise MalformedError
            yield from cursor.expect(form.between)
            if form.pair and not form.between.strip() and name not in self._schemas:
                # Nothing but its arguments tells such a call from prose about the markup.
                yield from cursor.skip_space()
                if not (yield from cursor.sees(form.pair.before)):
                    raise MalformedError
            draft.name = name
            if self._pairs:
                yield from self._pairs.copy(draft, self._schema(name))
            elif (yield from self._sees_object()):
                yield from self._json.copy(draft)
            else:
                raise MalformedError
        yield from self._take_ending()

    def _read_object(self, draft: CallDraft, is_marked: bool) -> Reading[None]:
        """Read a call that is one JSON object of its name and its arguments."""
        cursor, has_arguments = self._cursor, False
        must_be_known = self._format.is_bare or not is_marked
        yield from cursor.expect("{")
        while True:
            key = yield from self._json.read_string()
            yield from cursor.expect(":")
            if key not in _CALL_KEYS or (key in _ARGUMENT_KEYS and has_arguments) or (key == "name" and draft.name):
                raise MalformedError
            if key == "name":
                if (name := (yield from self._json.read_string())) not in self._schemas and must_be_known:
                    raise MalformedError
                draft.name = name
            elif key not in _ARGUMENT_KEYS:
                yield from self._json.read()
            else:
                has_arguments = True
                yield from self._read_arguments(draft)
            if not (yield from cursor.take_markup(",")):
                break
        yield from cursor.expect("}")
        if not (draft.name and (has_arguments or is_marked)):
            raise MalformedError
        if not has_arguments:
            draft.write("{}")

    def _read_arguments(self, draft: CallDraft) -> Reading[None]:
        """Read an object. Models also write null, or the object as a string."""
        if (yield from self._sees_object()):
            yield from self._json.copy(draft)
            return
        inner = Cursor()
        inner.text = "{}" if (yield from self._cursor.take("null")) else (yield from self._json.read_string()) or "{}"
        inner.has_ended = True
        json = yield from JsonReader(inner, _sees_nothing).read()
        if not json.startswith("{") or inner.text[inner.at :].strip():
            raise MalformedError
        draft.write(json)

    def _sees_object(self) -> Reading[bool]:
        yield from self._cursor.skip_space()
        return (yield from self._cursor.sees("{"))

    def _take_ending(self) -> Reading[None]:
        cursor, form = self._cursor, self._format
        if (yield from cursor.take_markup(form.after)):
            return
        # JSON shows by itself that it is whole, and models often stop there.
        if not form.pair and cursor.ran_out:
            cursor.at = len(cursor.text)
        elif form.pair or not (yield from self._sees_rival()):
            raise MalformedError

    def _skip_punctuation(self) -> Reading[int | None]:
        """Skip what follows a call, and return where the next call of the same list would begin."""
        cursor, form = self._cursor, self._format
        if form.last and (yield from cursor.take_markup(form.last)):
            return None
        # Llama's template has only one call, but the model puts semicolons between several.
        if not (yield from cursor.take_markup(";" if form.separator is None else form.separator)):
            return None
        yield from cursor.skip_space()
        return cursor.at


def _sees_nothing() -> Reading[bool]:
    yield from ()
    return False
