"""Builds grammars in llguidance's Lark."""

import orjson

from ekiden.core.errors import InvalidRequestError

MAX_GRAMMAR_BYTES = 2**22  # A schema's grammar may be some times larger than the schema.
# A negation must end in REST, which is any bytes. With TEXT the lexer finds that nothing can follow only by trying
# every length that a `maxLength` leaves, and gives up.
_TERMINALS = "TEXT: /(?s:.*)/", r"SPACE: /[ \t\r\n]*/", r"REST: ~/[^\s\S]/"


class LarkBuilder:
    """Collects a grammar's rules and terminals. Its methods return Lark expressions."""

    def __init__(self, field: str = "structured_outputs") -> None:
        """`field` is the request's field to blame for a grammar that is too large."""
        self._field, self._size, self._count = field, 0, 0
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *_TERMINALS, *self._lines])

    def lazy(self, body: str) -> str:
        """Define a lexeme that ends as soon as it matches, and with that rules out all longer ones."""
        return self._intern("rule", "[lazy]", body)

    def rule(self, body: str) -> str:
        return self._intern("rule", "", body)

    def terminal(self, body: str) -> str:
        return self._intern("TERMINAL", "", body)

    def declare(self, prefix: str = "rule") -> str:
        """Return a new name to `define` later, so that a rule can refer to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")
        self._size += len(self._lines[-1])
        check_size(self._size, self._field)

    def _intern(self, prefix: str, attributes: str, body: str) -> str:
        if (key := (prefix, attributes, body)) not in self._names:
            self._names[key] = self.declare(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]


def check_size(characters: int, field: str) -> None:
    if characters > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(field, f"must make a grammar of at most {MAX_GRAMMAR_BYTES} characters")


def quote(text: str) -> str:
    """Return the text as a Lark string literal."""
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def regex(source: str) -> str:
    """Return a regular expression in Rust's syntax as a Lark literal. It must not have an escaped slash."""
    return "/(?:" + source.replace("/", r"\/") + ")/"
