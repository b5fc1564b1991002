"""Reads arguments in Gemma 4's notation, which is JSON with bare keys and with a token on either side of a string."""

import re

from ekiden.router.chat.arguments import PYTHON_WORDS
from ekiden.router.chat.cursor import MalformedError, Reading
from ekiden.router.chat.draft import CallDraft
from ekiden.router.chat.formats import GEMMA_KEY, GEMMA_QUOTE, dump
from ekiden.router.chat.json_reader import JsonReader, escape

_KEY = re.compile(f"{GEMMA_KEY}*")
_PLAIN = re.compile("[^<]*")


class GemmaReader(JsonReader):
    """Copies them as JSON. It also takes JSON's own strings, and the `None` that early templates taught the model."""

    def copy(self, draft: CallDraft, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        if (yield from cursor.take_markup(GEMMA_QUOTE)):
            yield from self._copy_raw(draft, is_value=True)
            return
        for word, value in PYTHON_WORDS.items():
            if (yield from cursor.take_markup(word)):
                draft.write(dump(value))
                return
        yield from super().copy(draft, depth)

    def _copy_key(self, draft: CallDraft) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.take(GEMMA_QUOTE)):
            yield from self._copy_raw(draft, is_value=False)
        elif key := (yield from cursor.take_all(_KEY)).rstrip():
            draft.write(f'"{escape(key)}"')
        else:
            yield from super()._copy_key(draft)

    def _copy_raw(self, draft: CallDraft, is_value: bool) -> Reading[None]:
        """Copy a string whose opening quote has been taken. It has no escapes."""
        cursor = self._cursor
        draft.write('"')
        while True:
            if is_value:
                draft.release(cursor.at)
            if text := (yield from cursor.take_some(_PLAIN)):
                draft.write(escape(text))
            elif (yield from cursor.take(GEMMA_QUOTE)):
                draft.write('"')
                return
            elif cursor.ran_out:
                raise MalformedError
            else:
                draft.is_doubtful |= yield from self._sees_call()
                cursor.at += 1
                draft.write("<")
