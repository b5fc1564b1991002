"""Builds a grammar in llguidance's Lark, in which markup may be text or tokens of its own."""

import re
from collections.abc import Iterable, Mapping

from ekiden.core.constraints import check_size, quote

# A negation must end in REST, which is any bytes. With TEXT the lexer finds that nothing can follow only by trying
# every length that a `maxLength` leaves, and gives up.
_TERMINALS = "TEXT: /(?s:.*)/", r"SPACE: /[ \t\r\n]*/", r"REST: ~/[^\s\S]/"


class LarkBuilder:
    """Collects a grammar's rules and terminals. Its methods return Lark expressions.

    llguidance's lexer takes the longest match and never goes back, which shapes them.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markup that llguidance matches only by id."""
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[tuple[str, str, str], str] = {}
        self._size = 0

    def source(self, start: str) -> str:
        lines = (f"{name}{attributes}: {body}" for (_, attributes, body), name in self._names.items())
        return "\n".join([f"start: {start}", *_TERMINALS, *lines])

    def is_token(self, markup: str) -> bool:
        return markup in self._tokens

    def literal(self, markup: str) -> str:
        """Match exactly this markup."""
        pieces = filter(None, self._token.split(markup))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else quote(piece) for piece in pieces)

    def until(self, markup: str, text: str = "TEXT") -> str:
        """Match a `text`, up to and with the first such markup."""
        if self.is_token(markup):
            return f"{self.without([markup], text)} {self.literal(markup)}"
        return self.lazy(f"{text} {quote(markup)}")

    def without(self, markups: Iterable[str], text: str = "TEXT") -> str:
        """Match a `text` that spells none of the markups."""
        return self.terminal(f"{text} & ~(TEXT ({' | '.join(map(quote, markups))}) REST)")

    def lazy(self, body: str) -> str:
        """Define a lexeme that ends as soon as it matches, and with that rules out all longer ones."""
        return self._define("rule", "[lazy]", body)

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", "", body)

    def _define(self, prefix: str, attributes: str, body: str) -> str:
        if (key := (prefix, attributes, body)) not in self._names:
            self._size += len(body)
            check_size(self._size, "tools")
            self._names[key] = f"{prefix}{len(self._names)}"
        return self._names[key]
