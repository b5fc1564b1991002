"""Builds a grammar in which markup may be text, tokens of its own, or both."""

import re
from collections.abc import Iterable, Mapping

from ekiden.core.lark import LarkBuilder, quote


class MarkupBuilder(LarkBuilder):
    """Adds expressions for markup.

    llguidance's lexer takes the longest match and never goes back, which shapes them.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markup that llguidance matches only by id."""
        super().__init__("tools")
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")

    def split(self, markup: str) -> tuple[str, str]:
        """Return the markup's text before its first token, and the rest."""
        lead = self._token.split(markup)[0]
        return lead, markup.removeprefix(lead)

    def literal(self, markup: str) -> str:
        """Match exactly this markup."""
        pieces = filter(None, self._token.split(markup))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else quote(piece) for piece in pieces)

    def closing(self, markup: str) -> str:
        """Match markup that follows a value. It may be spelt out, as llguidance panics if only a token can go on."""
        lead, rest = self.split(markup)
        return f"({self.literal(markup)} | {quote(markup)})" if rest and not lead else self.literal(markup)

    def closed(self, string: str, markup: str) -> str:
        """Match a string and its closing markup. What is text of that joins its lexeme, to show where it ends."""
        joined = self.split(markup.rstrip())[0]
        lexeme = self.terminal(f"({string}) {quote(joined)}" if joined else string)
        return f"{lexeme} {self.closing(markup.removeprefix(joined))}"

    def until(self, markup: str, text: str = "TEXT") -> str:
        """Match a `text`, up to and with the first such markup."""
        lead, rest = self.split(markup)
        if rest:
            before = self.without([markup], text)
            return f"{self.terminal(f'{before} {quote(lead)}') if lead else before} {self.literal(rest)}"
        return self.lazy(f"{text} {quote(markup)}")

    def without(self, markups: Iterable[str], text: str = "TEXT") -> str:
        """Match a `text` that spells none of the markups."""
        return self.terminal(f"{text} & ~(TEXT ({' | '.join(map(quote, markups))}) REST)")
