"""Reads a text that is still being written.

Each reading method is a generator that yields while it needs more text. So a parser reads from top to bottom, and how
the text was cut into pieces changes nothing.
"""

import re
from collections.abc import Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text does not go on as it must."""


class Cursor:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.has_ended = False
        self.ran_out = False  # Whether a reader has wanted more than the ended text has.

    def peek(self, count: int = 1) -> Reading[str]:
        """Return the next characters, or what is left of them."""
        while len(self.text) < self.at + count and (yield from self._wait()):
            pass
        return self.text[self.at : self.at + count]

    def sees(self, literal: str) -> Reading[bool]:
        while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
            if not (literal.startswith(ahead) and (yield from self._wait())):
                return False
        return True

    def take(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.at += len(literal)
        return found

    def take_some(self, run: re.Pattern[str]) -> Reading[str]:
        """Take as much of a run of characters as there is by now. It is empty only once the run has ended."""
        yield from self.peek()
        found = run.match(self.text, self.at)
        assert found
        self.at = found.end()
        return found[0]

    def take_all(self, run: re.Pattern[str]) -> Reading[str]:
        start = self.at
        while (yield from self.take_some(run)):
            pass
        return self.text[start : self.at]

    def skip_space(self) -> Reading[None]:
        yield from self.take_all(_SPACE)

    def take_markup(self, markup: str) -> Reading[bool]:
        """Take the markup with any space before and between its parts, or else nothing."""
        start = self.at
        for part in _parts(markup):
            yield from self.skip_space()
            if not (yield from self.take(part)):
                self.at = start
                return False
        return True

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.take_markup(markup)):
            raise MalformedError

    def _wait(self) -> Reading[bool]:
        if self.has_ended:
            self.ran_out = True
            return False
        yield
        return True


@cache
def _parts(markup: str) -> list[str]:
    return re.sub(r"(?<=[>\]])", " ", markup).split()
