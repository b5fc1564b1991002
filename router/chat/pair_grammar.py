"""The grammar of arguments that are written as pairs of name and value, with strings that stand without quotes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ekiden.core.lark import quote, regex
from ekiden.core.schemas.json_grammar import JsonGrammar, members
from ekiden.core.schemas.keywords import UnenforceableError
from ekiden.core.schemas.leaves import has_match
from ekiden.core.schemas.resolver import Resolver, Schema, Variant, type_of
from ekiden.core.schemas.rewriter import MAX_STEPS, refusing
from ekiden.core.schemas.shapes import Anything, Node, Object, Shape, Text, Values
from ekiden.core.schemas.strings import raw_terminal
from ekiden.router.chat.arguments import read_value, value_variants
from ekiden.router.chat.formats import Pair
from ekiden.router.chat.lark import MarkupBuilder
from ekiden.router.chat.pair_reader import KEY

# What `read_value` may take for a value of another type. Of an array or an object, all that begins like one.
_SPELLINGS = {
    "null": "/null|None/",
    "boolean": "/true|false|True|False/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_BRACKETS = {"array": "[", "object": "{"}
_UNWRITABLE = "cannot be written in this model's format of calls"


class PairGrammar:
    """Allows only arguments that are valid as the parser reads them."""

    def __init__(self, lark: MarkupBuilder, opener: str, pair: Pair, schema: Schema, is_strict: bool) -> None:
        self._lark, self._opener, self._pair, self._is_strict = lark, opener, pair, is_strict
        self._json, self._resolver = JsonGrammar(lark), Resolver(schema, MAX_STEPS)
        word = rf"[^<>\s\x00-\x1f{re.escape(pair.between[0])}]+"
        self._unnamed_key = regex(f"{word}(?: {word})*")

    def write(self, root: Node) -> str:
        """Return the expression for the rewritten schema. It raises `SchemaRefusedError`."""
        with refusing(self._resolver):
            options = [self._object(shape) or '""' for shape in root.shapes if isinstance(shape, Object)]
        return f"({' | '.join(options)})"

    def _object(self, shape: Object) -> str:
        named, required = [], set()
        for key, node in shape.properties.items():
            is_writable = re.fullmatch(KEY, key) and key == key.strip()
            if is_writable and (value := self._value(node, self._readable(key))):
                named.append((self._pair_rule(quote(key) if key else "", value), key in shape.required))
                required |= {key} & shape.required
            elif self._is_strict and key in shape.required:
                raise UnenforceableError.of(shape.origin, "required", f"has {key[:40]!r}, which {_UNWRITABLE}")
        unnamed = list(self._unnamed_pairs(shape, with_implied=len(named) < shape.min_properties))
        if not unnamed and len(named) < shape.min_properties:
            raise UnenforceableError.of(shape.origin, "minProperties", f"asks for keys that {_UNWRITABLE}")
        return members(self._lark, replace(shape, required=frozenset(required)), named, unnamed, "")

    def _unnamed_pairs(self, shape: Object, with_implied: bool) -> Iterator[str]:
        for unnamed in shape.unnamed:
            if with_implied or not unnamed.is_implied:
                key = f"{self._unnamed_key} & {unnamed.key.terminal}"
                if has_match(key) and (value := self._value(unnamed.value, self._readable(None, unnamed.key_patterns))):
                    yield self._pair_rule(self._lark.terminal(key), value)

    def _pair_rule(self, key: str, value: str) -> str:
        return self._lark.rule(f"{self._lark.literal(self._pair.before)} {key} {value}")

    def _readable(self, key: str | None, patterns: Sequence[str] = ()) -> list[Variant] | None:
        """What the parser may read a property's text as, or None if the markup tells. It cannot know the branch."""
        if self._pair.before_json:
            return None
        parents = self._resolver.objects
        if key is None and len(parents) > 1:
            return [Variant()]  # Another branch may name this key.
        return [variant for parent in parents for variant in value_variants(self._resolver, parent, key, patterns)]

    def _value(self, node: Node, readable: Sequence[Variant] | None) -> str:
        """A property's value with the markup around it, or "" if it can have none."""
        pair, literal, options = self._pair, self._lark.literal, []
        shapes = [part for shape in node.shapes for part in _split_strings(shape)]
        others = [shape for shape in shapes if not _is_string(shape)]
        if others and (readable is None or any(variant.types != {"string"} for variant in readable)):
            value = self._json.write(Node(others))
            options.append(f"{literal(pair.before_json or pair.between)} {value} {self._lark.closing(pair.after)}")
        strings = (self._string(shape, readable) for shape in shapes if _is_string(shape))
        if texts := list(filter(None, strings)):
            options.append(f"{literal(pair.between)} {self._lark.closed(' | '.join(texts), pair.after)}")
        return f"({' | '.join(options)})" if options else ""

    def _string(self, shape: Shape, readable: Sequence[Variant] | None) -> str:
        """A terminal for its strings, less those that would be read as something else. It is "" if none is left."""
        pair, closing = self._pair, self._pair.after.strip()
        if isinstance(shape, Values):
            words = [word for word in shape.values if readable is None or read_value(word, readable) == word]
            words = [word for word in words if closing not in word and pair.before not in word]
            return self._lark.terminal(" | ".join(map(quote, words))) if words else ""
        assert isinstance(shape, Text)
        terms = [
            raw_terminal(shape),
            f"~(TEXT ({quote(closing)} | {quote(self._opener)} TEXT {quote(pair.before)}) REST)",
        ]
        kinds = {kind for variant in readable or () for kind in variant.types}
        if spellings := [spelling for kind, spelling in _SPELLINGS.items() if kind in kinds]:
            # Nor may it go on as the closing markup does, or the lexer would never let the other value end.
            terms.append(f"~(SPACE ({' | '.join(spellings)}) (SPACE | {quote(pair.after[0])} REST))")
        terms += [f"~(SPACE {quote(bracket)} REST)" for kind, bracket in _BRACKETS.items() if kind in kinds]
        terminal = " & ".join(terms)
        return self._lark.terminal(terminal) if not shape.patterns or has_match(terminal) else ""


def _split_strings(shape: Shape) -> Iterator[Shape]:
    """Yield the same values as shapes that have only strings, or none."""
    if isinstance(shape, Anything) and "string" in shape.types:
        yield Text()
        yield from [Anything(shape.types - {"string"})] if len(shape.types) > 1 else []
    elif isinstance(shape, Values):
        for wanted in True, False:
            values = tuple(value for value in shape.values if (type_of(value) == "string") is wanted)
            yield from [Values(values)] if values else []
    else:
        yield shape


def _is_string(shape: Shape) -> bool:
    return isinstance(shape, Text) or (isinstance(shape, Values) and isinstance(shape.values[0], str))
