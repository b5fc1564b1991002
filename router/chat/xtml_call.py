"""Reads one tool call in XTML, and copies its arguments as JSON into a draft."""

from contextlib import suppress
from io import StringIO
from typing import NamedTuple

import orjson

from ekiden.router.chat.arguments import read_value
from ekiden.router.chat.draft import CallDraft
from ekiden.router.chat.json_reader import escape


class Tag(NamedTuple):
    text: str
    opens: bool
    name: str
    attributes: dict[str, str]

    @property
    def tool(self) -> str:
        """The tool's name, if this begins a call."""
        return self.attributes.get("tool", "") if self.opens and self.name == "call" else ""


class XtmlCall:
    """A string is copied as it comes. Any other value waits for its end."""

    def __init__(self, opening: Tag, position: int) -> None:
        self.draft, self.has_ended = CallDraft(position), False
        self.draft.name = opening.tool
        self._written = StringIO()
        self._written.write(opening.text)
        self._separator = "{"
        self._value: list[str] | None = None  # The text of an argument that is open, unless that is a string.
        self._in_string = False

    @property
    def text(self) -> str:
        """All that it has taken, as the model wrote it."""
        return self._written.getvalue()

    def write(self, text: str) -> bool:
        """Take text, unless it has no place here."""
        if not (self._in_string or self._value is not None or text.isspace()):
            return False
        self._written.write(text)
        if self._in_string:
            self.draft.write(escape(text))
            self.draft.release(self._written.tell())
        elif self._value is not None:
            self._value.append(text)
        return True

    def take(self, tag: Tag) -> bool:
        """Take a tag, unless it has no place here."""
        draft, in_argument = self.draft, self._in_string or self._value is not None
        match tag.opens, tag.name, in_argument:
            case True, "argument", False if "key" in tag.attributes:
                self._in_string = tag.attributes.get("type", "string") == "string"
                self._value = None if self._in_string else []
                draft.write(f'{self._separator}"{escape(tag.attributes["key"])}":' + '"' * self._in_string)
                draft.release(self._written.tell() + len(tag.text))
                self._separator = ","
            case False, "argument", True:
                draft.write('"' if self._value is None else _to_json("".join(self._value)))
                self._value, self._in_string = None, False
            case False, "call", False:
                draft.write("{}" if self._separator == "{" else "}")
                self.has_ended = True
            case _:
                return False
        self._written.write(tag.text)
        return True


def _to_json(text: str) -> str:
    """Return the value that the text spells, or else the text as a string."""
    with suppress(TypeError):  # No reply could hold that value.
        return orjson.dumps(read_value(text, [])).decode()
    return f'"{escape(text)}"'
