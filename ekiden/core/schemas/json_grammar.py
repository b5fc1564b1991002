"""Writes shapes as rules for JSON on one line. llguidance's own `%json` writes most strings, and what is free."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import orjson

from ekiden.core.lark import LarkBuilder, quote
from ekiden.core.schemas.leaves import error_of, json_leaf
from ekiden.core.schemas.numbers import multiples_leaf, range_terminal
from ekiden.core.schemas.shapes import Anything, Array, Node, Number, Numeral, Object, Set, Shape, Text, Values
from ekiden.core.schemas.strings import unescaped

# The lexemes are those of `%json`. The lexer never goes back, so alternatives must agree on where one ends.
_COLON, _QUOTE = '": "', r'"\""'
# It has one spelling for each string, so that no escape can spell a named key a second time.
_ANY_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


class JsonGrammar:
    _comma = '", "'

    def __init__(self, lark: LarkBuilder) -> None:
        self._lark = lark
        self._names: dict[Node, str] = {}
        self._waiting: list[Node] = []

    def write(self, node: Node) -> str:
        """Return the expression for a node that has a shape."""
        name = self._value(node)
        while self._waiting:
            waiting = self._waiting.pop()
            self._lark.define(self._names[waiting], " | ".join(map(self._shape, waiting.shapes)))
        return name

    def _value(self, node: Node) -> str:
        if node not in self._names:
            if any(isinstance(shape, Array | Set | Object) for shape in node.shapes):
                self._names[node] = self._lark.declare()
                self._waiting.append(node)
            else:
                options = list(dict.fromkeys(map(self._shape, _merge_values(node.shapes))))
                self._names[node] = options[0] if len(options) == 1 else self._lark.rule(" | ".join(options))
        return self._names[node]

    def _shape(self, shape: Shape) -> str:
        match shape:
            case Anything():
                return self._lark.rule(json_leaf({"type": sorted(shape.types)}))
            case Values():
                return self._lark.terminal(" | ".join(map(_literal, shape.values)))
            case Text():
                return self._string(shape)
            case Number():
                return (
                    self._lark.rule(multiples_leaf(shape))
                    if shape.steps
                    else self._lark.terminal(range_terminal(shape))
                )
            case Numeral():
                return self._lark.terminal(shape.terminal)
            case Array():
                return f'"[" {self._items(shape)} "]"'
            case Set():
                return f'"[" {self._set(shape)}'
            case Object():
                return f'"{{" {self._members(shape)} "}}"'

    def _string(self, text: Text) -> str:
        if not text.is_plain:
            schema: dict[str, Any] = {"type": "string", "minLength": text.min_length}
            schema |= {} if text.max_length is None else {"maxLength": text.max_length}
            schema |= {"allOf": [{"pattern": pattern.source} for pattern in text.patterns]} if text.patterns else {}
            # It gives up on some intersections that a terminal can take.
            is_simple = len(text.patterns) + (text.min_length > 0 or text.max_length is not None) <= 1
            if is_simple or not error_of(json_leaf(schema)):
                return self._lark.rule(json_leaf(schema))
        # Each pattern is written once, though a set has it in every bucket.
        text = unescaped(text)
        terms = [self._lark.terminal(pattern.terminal) for pattern in text.patterns]
        rest = Text(text.min_length, text.max_length, (), text.excluded)
        terms += [rest.terminal] if rest != Text() else []
        return self._lark.terminal(f"{_QUOTE} ({' & '.join(terms)}) {_QUOTE}")

    def _items(self, array: Array) -> str:
        leading = list(takewhile(lambda node: node.shapes, array.leading))[: array.max_items]
        least, most, body = array.min_items, array.max_items, ""
        if len(leading) == len(array.leading) and array.rest.shapes and (most is None or most > len(leading)):
            leading = leading or [array.rest]
            body = repeat(f"{self._comma} {self._value(array.rest)}", least, most, done=len(leading))
        for index, node in reversed(list(enumerate(leading))):
            body = f"{self._comma * bool(index)} {self._value(node)} {body}"
            body = body if index < least else f"{self._lark.rule(body)}?"
        return body

    def _set(self, shape: Set) -> str:
        """Write the items and the closing bracket. The rule's parameter has a bit for each bucket that was used."""
        items, more = list(map(self._value, shape.buckets)), self._lark.declare()
        has_room = "bit_clear({})"
        if shape.max_items is not None and shape.max_items < len(items):
            has_room = f"and(bit_clear({{}}), bit_count_lt(_, {shape.max_items}))"
        comma = self._comma
        options = [f"{comma} {item} {more}::set_bit({at}) %if {has_room.format(at)}" for at, item in enumerate(items)]
        self._lark.define(f"{more}::_", " | ".join([f'"]" %if bit_count_ge(_, {shape.min_items})', *options]))
        firsts = [f"{item} {more}::{1 << at:#x}" for at, item in enumerate(items)]
        return self._lark.rule(" | ".join(firsts + ['"]"'] * (not shape.min_items)))

    def _members(self, shape: Object) -> str:
        named = [
            (f"{_literal(key)} {_COLON} {self._value(node)}", key in shape.required)
            for key, node in shape.properties.items()
            if node.shapes
        ]
        unnamed = [f"{self._key(o.key)} {_COLON} {self._value(o.value)}" for o in shape.unnamed if o.value.shapes]
        return members(self._lark, shape, named, unnamed, self._comma)

    def _key(self, text: Text) -> str:
        if text.patterns:
            return self._string(text)
        named = f" & ~({' | '.join(map(_literal, text.excluded))})" if text.excluded else ""
        return self._lark.terminal(_ANY_KEY + named)


def members(
    lark: LarkBuilder, shape: Object, named: Sequence[tuple[str, bool]], unnamed: Sequence[str], separator: str
) -> str:
    """Join an object's members, in numbers that it allows. Each named one comes with whether it is required."""
    other = lark.rule(" | ".join(unnamed)) if unnamed else ""
    least, most = shape.min_properties, shape.max_properties
    most = None if most is not None and not other and most >= len(named) else most
    if shape.required and least <= len(shape.required) and most is None:
        first = next(index for index, (_, is_required) in enumerate(named) if is_required)
        before = [f"({member} {separator})?" for member, _ in named[:first]]
        after = [f"{separator} {m}" if is_required else f"({separator} {m})?" for m, is_required in named[first + 1 :]]
        return " ".join([*before, named[first][0], *after, f"({separator} {other})*" if other else ""])

    # Expressions for the members so far, by their number. Past the last that matters, all count alike.
    cap = max(least, 1) if most is None else most
    counted = {0: ""}
    for member, is_required in named:
        options: dict[int, list[str]] = {} if is_required else {count: [so_far] for count, so_far in counted.items()}
        for count, so_far in counted.items():
            if most is None or count < most:
                options.setdefault(min(count + 1, cap), []).append(f"{so_far} {separator * bool(count)} {member}")
        counted = {count: lark.rule(" | ".join(ways)) if count else "" for count, ways in options.items()}
    endings = []
    for count, so_far in counted.items():
        if other and count:
            endings.append(f"{so_far} {repeat(f'{separator} {other}', least, most, done=count)}")
        elif other and most != 0:
            endings.append(f"{other} {repeat(f'{separator} {other}', least, most, done=1)}")
        if count >= least and not (other and count):
            endings.append(so_far)
    return f"({' | '.join(filter(None, endings))}){'?' * ('' in endings)}" if any(endings) else ""


def repeat(body: str, least: int, most: int | None, done: int) -> str:
    """Repeat the body until a count, of which `done` are written, is within its bounds."""
    if most is not None and most <= done:
        return ""
    return f"({body}){{{max(least - done, 0)},{'' if most is None else most - done}}}"


def _merge_values(shapes: list[Shape]) -> list[Shape]:
    """Join the lists of values, as one lexeme is cheaper than many."""
    values = tuple(value for shape in shapes if isinstance(shape, Values) for value in shape.values)
    return [shape for shape in shapes if not isinstance(shape, Values)] + ([Values(values)] if values else [])


def _literal(value: Any) -> str:
    return quote(orjson.dumps(value).decode())
