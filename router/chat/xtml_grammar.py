"""The grammar of a call's arguments in XTML, where each has a tag with its name and its type."""

from collections.abc import Iterator

from ekiden.core import xtml
from ekiden.core.lark import quote
from ekiden.core.schemas.json_grammar import JsonGrammar, members
from ekiden.core.schemas.resolver import type_of
from ekiden.core.schemas.shapes import Anything, Array, Node, Number, Numeral, Object, Set, Shape, Text, Values
from ekiden.core.schemas.strings import raw_terminal
from ekiden.router.chat.lark import MarkupBuilder

_ESCAPES = '"', "&amp;", "&quot;"  # A key without these is read as it is written.
_TYPE_OF_SHAPE = {Text: "string", Number: "number", Numeral: "number", Array: "array", Set: "array", Object: "object"}


class XtmlGrammar:
    """A string stands as it is, and may spell any markup, as only tokens make a tag. Other values are JSON."""

    def __init__(self, lark: MarkupBuilder) -> None:
        self._lark, self._json = lark, JsonGrammar(lark)

    def write(self, root: Node) -> str:
        options = [self._object(shape) or '""' for shape in root.shapes if isinstance(shape, Object)]
        return f"({' | '.join(options)})"

    def _object(self, shape: Object) -> str:
        named = [
            (self._argument(quote(xtml.escape(key)), node), key in shape.required)
            for key, node in shape.properties.items()
            if node.shapes
        ]
        unnamed = [
            self._argument(self._lark.without(_ESCAPES, raw_terminal(other.key)), other.value)
            for other in shape.unnamed
            if other.value.shapes
        ]
        return members(self._lark, shape, named, unnamed, "")

    def _argument(self, key: str, node: Node) -> str:
        lark, by_type = self._lark, dict[str, list[Shape]]()
        for shape in node.shapes:
            for kind, part in _by_type(shape):
                by_type.setdefault(kind, []).append(part)
        options = []
        for kind, shapes in by_type.items():
            tag = lark.terminal(" ".join([quote('argument key="'), key, quote(f'" type="{kind}"')]))
            value = lark.terminal(" | ".join(_strings(shapes))) if kind == "string" else self._json.write(Node(shapes))
            options.append(f"{tag} {lark.literal(xtml.SEP)} {value}")
        return lark.rule(f"{lark.literal(xtml.OPEN)} ({' | '.join(options)}) {lark.literal(xtml.closing('argument'))}")


def _by_type(shape: Shape) -> Iterator[tuple[str, Shape]]:
    """Yield the same values as shapes of one type each, with the name that a tag has for it."""
    if isinstance(shape, Anything):
        for kind in sorted(shape.types):
            yield _tag_type(kind), Text() if kind == "string" else Anything(frozenset([kind]))
    elif isinstance(shape, Values):
        for value in shape.values:
            yield _tag_type(type_of(value)), Values((value,))
    else:
        yield _TYPE_OF_SHAPE[type(shape)], shape


def _tag_type(kind: str) -> str:
    return "number" if kind == "integer" else kind


def _strings(shapes: list[Shape]) -> Iterator[str]:
    for shape in shapes:
        assert isinstance(shape, Text | Values)
        yield raw_terminal(shape) if isinstance(shape, Text) else quote(shape.values[0])
