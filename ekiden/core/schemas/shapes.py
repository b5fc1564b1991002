"""What a schema is rewritten to: sets of values that a grammar can match exactly."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ekiden.core.lark import quote
from ekiden.core.schemas.patterns import Pattern
from ekiden.core.schemas.resolver import Variant


@dataclass(eq=False)
class Node:
    """A value of any of its shapes, so none if it has none. Nodes may form cycles."""

    shapes: "list[Shape]" = field(default_factory=list)


@dataclass(frozen=True)
class Anything:
    """Any JSON of these types. With numbers, it has integers too."""

    types: frozenset[str]


@dataclass(frozen=True)
class Values:
    """One of these strings, numbers, booleans and nulls."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Text:
    """A string that has a match of every pattern."""

    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[Pattern, ...] = ()
    excluded: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        return any(pattern.is_plain for pattern in self.patterns)

    @property
    def terminal(self) -> str:
        """A Lark terminal for the string itself, with no quotes or escapes."""
        terms = [pattern.terminal for pattern in self.patterns]
        if self.min_length or self.max_length is not None:
            terms.append(f"/(?s:.{{{self.min_length},{'' if self.max_length is None else self.max_length}}})/")
        excluded = [f"~({' | '.join(map(quote, self.excluded))})"] if self.excluded else []
        terms = (terms or ["TEXT"]) + excluded
        return f"({' & '.join(terms)})" if len(terms) > 1 else terms[0]


@dataclass(frozen=True)
class Number:
    is_integer: bool
    minimum: Decimal | None = None
    maximum: Decimal | None = None
    steps: tuple[float, ...] = ()  # It is a multiple of each.


@dataclass(frozen=True)
class Numeral:
    """A number whose spelling matches a Lark terminal."""

    terminal: str


@dataclass(eq=False)
class Array:
    leading: list[Node]
    rest: Node
    min_items: int
    max_items: int | None


@dataclass(eq=False)
class Set:
    """An array with at most one item from each of its buckets, in any order. Equal values share a bucket."""

    buckets: list[Node]
    min_items: int
    max_items: int | None


@dataclass(frozen=True)
class Unnamed:
    """Properties that an object allows without naming them."""

    key: Text
    value: Node
    key_patterns: tuple[str, ...] = ()  # Those of the schema's `patternProperties` that the keys match.
    is_implied: bool = False  # The schema lists other properties, and only fails to forbid these.


@dataclass(eq=False)
class Object:
    """An object with its named properties in this order, and then any others."""

    properties: dict[str, Node]
    required: frozenset[str]
    unnamed: list[Unnamed]
    min_properties: int
    max_properties: int | None
    origin: Variant


Shape = Anything | Values | Text | Number | Numeral | Array | Set | Object
