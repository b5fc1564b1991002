"""The grammar of arguments in Gemma 4's notation."""

from collections.abc import Iterator
from functools import cached_property

from ekiden.core.lark import quote, regex
from ekiden.core.schemas.json_grammar import JsonGrammar, members
from ekiden.core.schemas.resolver import TYPES
from ekiden.core.schemas.rewriter import SchemaRefusedError
from ekiden.core.schemas.shapes import Anything, Object, Shape, Text, Values
from ekiden.core.schemas.strings import raw_terminal
from ekiden.router.chat.formats import GEMMA_KEY, GEMMA_QUOTE, gemma_key
from ekiden.router.chat.lark import MarkupBuilder

_BARE_KEY = f"{regex(f'{GEMMA_KEY}+')} & " + r"/\S(.*\S)?/"


class GemmaGrammar(JsonGrammar):
    """Keys come sorted, as in every call and declaration that the model has seen."""

    _lark: MarkupBuilder
    _comma = '","'

    def _shape(self, shape: Shape) -> str:
        match shape:
            case Anything():
                return self._anything(shape.types)
            case Values():
                words = [_word(value) for value in shape.values if isinstance(value, str)]
                others = tuple(value for value in shape.values if not isinstance(value, str))
                options = [self._quoted(" | ".join(words))] if words else []
                return self._lark.rule(" | ".join(options + ([super()._shape(Values(others))] if others else [])))
        return super()._shape(shape)

    def _string(self, text: Text) -> str:
        return self._quoted(raw_terminal(text))

    def _members(self, shape: Object) -> str:
        named = [
            (f"{self._named_key(key)} {self._value(node)}", key in shape.required)
            for key, node in sorted(shape.properties.items(), key=lambda item: item[0].lower())
            if node.shapes
        ]
        unnamed = [f"{self._key(o.key)} {self._value(o.value)}" for o in shape.unnamed if o.value.shapes]
        return members(self._lark, shape, named, unnamed, self._comma)

    def _named_key(self, key: str) -> str:
        return quote(f"{key}:") if gemma_key(key) == key else f'{self._quoted(_word(key))} ":"'

    def _key(self, text: Text) -> str:
        """Match a key and its colon. They are one lexeme, as the lexer could not tell where a bare key ends."""
        bare = self._lark.terminal(f'({raw_terminal(text)} & {_BARE_KEY}) ":"')
        return self._lark.rule(f'{bare} | {self._quoted(f"{raw_terminal(text)} & ~({_BARE_KEY})")} ":"')

    def _quoted(self, terminal: str) -> str:
        lark = self._lark
        string = lark.without([GEMMA_QUOTE], f"({terminal})")
        return lark.rule(f"{lark.literal(GEMMA_QUOTE)} {lark.closed(string, GEMMA_QUOTE)}")

    def _anything(self, types: frozenset[str]) -> str:
        return self._lark.rule(" | ".join(self._of_types(types, self._any_value)))

    @cached_property
    def _any_value(self) -> str:
        name = self._lark.declare()
        self._lark.define(name, " | ".join(self._of_types(frozenset(TYPES), name)))
        return name

    def _of_types(self, types: frozenset[str], inner: str) -> Iterator[str]:
        if scalars := types - {"string", "array", "object"}:
            yield super()._shape(Anything(scalars))
        if "string" in types:
            yield self._string(Text())
        for kind, (opening, closing), item in ("array", "[]", inner), ("object", "{}", f"{self._key(Text())} {inner}"):
            if kind in types:
                yield f'"{opening}" ({item} ({self._comma} {item})*)? "{closing}"'


def _word(text: str) -> str:
    if GEMMA_QUOTE in text:
        raise SchemaRefusedError(f"has {text[:40]!r}, which cannot be written in this model's format of calls")
    return quote(text)
