"""The grammar of arguments that are written as pairs of name and value, with strings that stand without quotes."""

import re
from collections.abc import Iterator, Sequence

import orjson

from ekiden.core.constraints import json_rule, quote
from ekiden.core.errors import InvalidRequestError
from ekiden.router.chat.arguments import read_value, value_variants
from ekiden.router.chat.conversation import Tool
from ekiden.router.chat.formats import Pair
from ekiden.router.chat.lark import LarkBuilder
from ekiden.router.chat.parser import KEY
from ekiden.router.chat.schemas import Schema, TooComplexError, ToolSchema, Variant
from ekiden.router.chat.string_keywords import UnenforceableError, search_terminal, string_terminals

_NEVER_ENFORCED = "not", "if", "$ref", "$dynamicRef", "$recursiveRef"
_NOT_FOR_ARGUMENTS = (
    "const", "enum", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "unevaluatedProperties",
)  # fmt: skip
# What `read_value` may take for a value of another type. Of an array or an object, all that begins like one.
_SPELLINGS = {
    "null": "/null|None/",
    "boolean": "/true|false|True|False/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_BRACKETS = {"array": "[", "object": "{"}
_UNNAMED_KEY = r"/[^<>\s\x1c-\x1f]+( [^<>\s\x1c-\x1f]+)*/"


class PairGrammar:
    """Allows only arguments that are valid as the parser reads them. A keyword that it cannot enforce is a 400."""

    def __init__(self, lark: LarkBuilder, opener: str, pair: Pair, tool: Tool, schema: Schema) -> None:
        self._lark, self._opener, self._pair, self._tool = lark, opener, pair, tool
        self._schema = ToolSchema(schema)

    def write(self) -> str:
        try:
            if not (objects := self._schema.objects):
                raise UnenforceableError("allOf")
            if len(objects) > 1 and any(parent.all("oneOf") for parent in objects) and not self._are_tagged(objects):
                raise UnenforceableError("oneOf")
            return f"({' | '.join(map(self._object, objects))})"
        except UnenforceableError as error:
            problem = f"has a {error} that cannot be enforced in this model's format of calls"
        except TooComplexError:
            problem = "has too many branches, references or patternProperties"
        raise InvalidRequestError("tools", f"the schema of {self._tool.name} {problem}")

    def _are_tagged(self, objects: list[Variant]) -> bool:
        """Whether a required property tells them apart."""
        tags = (key for key in objects[0].required if all(key in parent.required for parent in objects))
        return any(
            _are_distinct([variant for parent in objects for variant in value_variants(self._schema, parent, key)])
            for key in tags
        )

    def _object(self, parent: Variant) -> str:
        _refuse(parent, *_NEVER_ENFORCED, *_NOT_FOR_ARGUMENTS)
        rules, unnamed = [], list(self._unnamed_pairs(parent))
        for key in parent.keys:
            is_writable = re.fullmatch(KEY, key) and key == key.strip()
            if is_writable and (value := self._value(parent, key)):
                rules.append(self._pair_rule(quote(key) if key else "", value) + "?" * (key not in parent.required))
            elif self._tool.strict and key in parent.required:
                raise UnenforceableError(f"required {key[:40]!r}")
        if any(
            not isinstance(minimum, int) or minimum > len(parent.required) for minimum in parent.all("minProperties")
        ):
            raise UnenforceableError("minProperties")
        if any(
            not isinstance(maximum, int) or unnamed or maximum < len(rules) for maximum in parent.all("maxProperties")
        ):
            raise UnenforceableError("maxProperties")
        return " ".join([*rules, f"({' | '.join(unnamed)})*"] if unnamed else rules) or '""'

    def _unnamed_pairs(self, parent: Variant) -> Iterator[str]:
        """Yield the rules for properties that the schema allows without naming them."""
        terminals = {pattern: search_terminal(pattern, "patternProperties") for pattern in parent.key_patterns}
        is_open = parent.all("additionalProperties") or not parent.all("properties")
        groups: list[list[str]] = [[]] if is_open else []
        for patterns in groups + [[pattern] for pattern in terminals]:
            if value := self._value(parent, None, patterns):
                key = [_UNNAMED_KEY, *(text if name in patterns else f"~{text}" for name, text in terminals.items())]
                named = [f"~({' | '.join(map(quote, parent.keys))})"] if parent.keys else []
                yield self._pair_rule(self._lark.terminal(" & ".join(key + named)), value)

    def _pair_rule(self, key: str, value: str) -> str:
        literal = self._lark.literal
        return self._lark.rule(f"{literal(self._pair.before)} {key} {literal(self._pair.between)} {value}")

    def _value(self, parent: Variant, key: str | None, patterns: Sequence[str] = ()) -> str:
        """A property's value with its closing markup, or "" if it can have none."""
        schema = self._schema
        variants = value_variants(schema, parent, key, patterns)
        strings = [variant for variant in variants if "string" in variant.types]
        options = []
        if other_types := sorted({kind for variant in variants for kind in variant.types} - {"string"}):
            whole = schema.standalone(schema.property_schemas(parent, key, patterns))
            rule = self._lark.rule(json_rule({"type": other_types} | whole if strings else whole))
            options.append(f"{rule} {self._lark.literal(self._pair.after)}")
        if len(strings) > 1 and any(variant.all("oneOf") for variant in strings) and not _are_distinct(strings):
            raise UnenforceableError("oneOf")
        if strings:
            # The parser does not know which branch of the arguments' schema was followed.
            readable = variants
            if len(schema.objects) > 1:
                readable = [v for other in schema.objects for v in self._rival_variants(other, parent, key, patterns)]
            if texts := list(filter(None, (self._string(variant, readable) for variant in strings))):
                options.append(self._closed(" | ".join(texts)))
        return f"({' | '.join(options)})" if options else ""

    def _rival_variants(
        self, other: Variant, parent: Variant, key: str | None, patterns: Sequence[str]
    ) -> list[Variant]:
        if key is None and other is not parent:
            return [Variant()]  # The other may name this key.
        return value_variants(self._schema, other, key, patterns)

    def _string(self, variant: Variant, readable: Sequence[Variant]) -> str:
        """A terminal for its strings, less those that would be read as something else. It is "" if none is left."""
        _refuse(variant, *_NEVER_ENFORCED)
        pair, terms = self._pair, list(string_terminals(variant))
        if variant.values is not None:
            words = [word for word in variant.values if isinstance(word, str) and read_value(word, readable) == word]
            if not (words := [word for word in words if pair.after.strip() not in word and pair.before not in word]):
                return ""
            return self._lark.terminal(" & ".join([f"({' | '.join(map(quote, words))})", *terms]))
        terms += [
            "TEXT",
            f"~(TEXT ({quote(pair.after.strip())} | {quote(self._opener)} TEXT {quote(pair.before)}) REST)",
        ]
        kinds = {kind for other in readable for kind in other.types}
        if spellings := [spelling for kind, spelling in _SPELLINGS.items() if kind in kinds]:
            # Nor may it go on as the closing markup does, or the lexer would never let the other value end.
            terms.append(f"~(SPACE ({' | '.join(spellings)}) (SPACE | {quote(pair.after[0])} REST))")
        terms += [f"~(SPACE {quote(bracket)} REST)" for kind, bracket in _BRACKETS.items() if kind in kinds]
        return self._lark.terminal(" & ".join(terms))

    def _closed(self, string: str) -> str:
        """Match the string and its closing markup. What is text of that joins its lexeme, to show where it ends."""
        lead, closing, trail = self._pair.after.partition(self._pair.after.strip())
        joined, rest = (lead, closing + trail) if self._lark.is_token(closing) else (lead + closing, trail)
        return f"{self._lark.terminal(f'({string}) {quote(joined)}' if joined else string)} {self._lark.literal(rest)}"


def _refuse(variant: Variant, *keywords: str) -> None:
    if keyword := next(filter(variant.all, keywords), None):
        raise UnenforceableError(keyword)


def _are_distinct(variants: Sequence[Variant]) -> bool:
    """Whether each allows only listed values, and no two the same."""
    texts = [orjson.dumps(value) for variant in variants for value in variant.values or ()]
    return all(variant.values is not None for variant in variants) and len(set(texts)) == len(texts)
