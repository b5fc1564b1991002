"""Rewrites a JSON schema into shapes that a grammar can enforce. They may allow less than the schema, never more."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import orjson

from ekiden.core.schemas.keywords import NUMBERS, UnenforceableError, check_keywords, constrains, count_range, is_free
from ekiden.core.schemas.numbers import allows_number, number_of
from ekiden.core.schemas.one_of import OneOf
from ekiden.core.schemas.patterns import Pattern
from ekiden.core.schemas.resolver import TYPES, Resolver, Schema, TooComplexError, Variant, searcher, type_of
from ekiden.core.schemas.sets import deal
from ekiden.core.schemas.shapes import Anything, Array, Node, Object, Set, Shape, Text, Unnamed, Values
from ekiden.core.schemas.strings import has_strings, pattern_of, string_test, text_of, unescaped

MAX_STEPS = 2**19
_MAX_COUNTING_RULES = 4096  # An object takes one for each optional key and each number of keys before that.
_OBJECT = {"type": "object", "minProperties": 0}  # With a keyword, even a free object becomes an `Object`.


class SchemaRefusedError(Exception):
    """The schema cannot be enforced. The message says why, and goes on from "the schema"."""


def rewrite(schema: Schema, only_objects: bool = False) -> Node:
    """Return the schema's values. Each shape that can be reached from there has at least one."""
    with refusing(resolver := Resolver(schema, MAX_STEPS)):
        return _Rewriter(resolver).rewrite([schema, _OBJECT] if only_objects else [schema])


@contextmanager
def refusing(resolver: Resolver) -> Iterator[None]:
    """Turn what goes wrong with a schema into a `SchemaRefusedError` that names the keyword and its place."""
    try:
        yield
    except UnenforceableError as error:
        place = resolver.place(error.part)
        raise SchemaRefusedError(f"is refused: `{error.keyword}` at {place} {error.reason}") from None
    except TooComplexError:
        raise SchemaRefusedError("has too many branches, references, sets or patternProperties") from None


class _Rewriter:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver, self._one_of = resolver, OneOf(resolver)
        self._nodes: dict[tuple[int, ...], tuple[Node, list[Any]]] = {}  # By the ids of the schemas that all hold.
        self._waiting: deque[tuple[Node, list[Any]]] = deque()
        self._checked: dict[tuple[int, frozenset[str]], Schema] = {}  # A union is a part of each of its branches.
        self._sets: list[tuple[Node, Array, Variant]] = []

    def rewrite(self, schemas: list[Any]) -> Node:
        root = self._node(schemas)
        while self._waiting:
            node, parts = self._waiting.popleft()
            for variant in self._variants(parts):
                node.shapes += self._shapes(variant, node)
        self._prune(root)
        for node, array, variant in reversed(self._sets):
            if array in node.shapes:
                node.shapes[node.shapes.index(array)] = self._set(array, variant)
        return root

    def _node(self, schemas: Sequence[Any]) -> Node:
        """Return the node for all of these schemas. Its shapes come later, as they may lead back to it."""
        by_id = {id(schema): schema for schema in schemas if not is_free(schema)}
        if (key := tuple(by_id)) not in self._nodes:
            self._nodes[key] = Node(), list(by_id.values())
            self._waiting.append(self._nodes[key])
        return self._nodes[key][0]

    def _variants(self, schemas: Sequence[Any]) -> Iterator[Variant]:
        for variant in self._resolver.variants(schemas):
            for part in variant.parts:
                if (id(part), variant.types) not in self._checked:
                    self._checked[id(part), variant.types] = part
                    self._check(part, variant.types)
            yield self._one_of.narrow(variant)

    def _check(self, part: Schema, types: frozenset[str]) -> None:
        self._resolver.spend(len(part))
        check_keywords(part, types)
        if "$ref" in part and not isinstance(self._resolver.target(part), dict | bool):
            raise UnenforceableError("$ref", part, "points at no schema within this one")

    def _shapes(self, variant: Variant, node: Node) -> Iterator[Shape]:
        if variant.values is not None:
            yield from self._listed(variant, variant.values, node)
            return
        kinds = {kind for kind in variant.types if constrains(variant, kind)}
        if len(variant.types) < len(TYPES):
            kinds |= variant.types & NUMBERS
        if free := variant.types - kinds:
            yield Anything(free)
        if "string" in kinds:
            text = text_of(variant)
            needs_terminal = any(pattern.source is None for pattern in text.patterns)
            if has_strings(text := unescaped(text) if needs_terminal else text):
                yield text
        if kinds & NUMBERS and (number := number_of(variant)):
            yield number
        if "array" in kinds:
            yield self._array(variant, node)
        if "object" in kinds:
            yield self._object(variant)

    def _listed(self, variant: Variant, values: list[Any], node: Node) -> Iterator[Shape]:
        """Yield those of an enum's values that keep to the variant's other keywords."""
        self._resolver.spend(len(values) // 8)
        if scalars := [value for value in values if not isinstance(value, dict | list)]:
            words = any(isinstance(value, str) for value in scalars) and constrains(variant, "string")
            is_word = string_test(text_of(variant)) if words else lambda _: True
            tests = {"string": is_word, **dict.fromkeys(["integer", "number"], lambda n: allows_number(variant, n))}
            if kept := [value for value in scalars if type_of(value) not in tests or tests[type_of(value)](value)]:
                yield Values(tuple(kept))
        for value in values:
            if isinstance(value, dict):
                members = {key: {"const": member} for key, member in value.items()}
                exactly = {"properties": members, "required": list(value), "additionalProperties": False}
                yield self._object(replace(variant, parts=(exactly, *variant.parts)))
            elif isinstance(value, list):
                exactly = {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
                has_repeats = any(variant.all("uniqueItems")) and any(value.count(item) > 1 for item in value)
                yield from [] if has_repeats else [self._array(variant.having(exactly), None)]

    def _array(self, variant: Variant, node: Node | None) -> Array:
        """`node` is where it will stand, unless its items are known to differ."""
        leading, rest = variant.item_schemas
        self._resolver.spend(len(leading) * len(variant.parts))
        array = Array(list(map(self._node, leading)), self._node(rest), *count_range(variant, "Items"))
        if node and any(variant.all("uniqueItems")) and (array.max_items is None or array.max_items > 1):
            if leading:
                raise UnenforceableError.of(variant, "uniqueItems", "cannot be enforced in a tuple")
            self._sets.append((node, array, variant))
        return array

    def _set(self, array: Array, variant: Variant) -> Set:
        buckets = deal(array.rest, self._resolver.spend)
        if len(buckets) < array.min_items:
            raise UnenforceableError.of(variant, "uniqueItems", f"cannot be enforced for {array.min_items} such items")
        return Set(buckets, array.min_items, array.max_items)

    def _object(self, variant: Variant) -> Object:
        resolver, (least, most) = self._resolver, count_range(variant, "Properties")
        if not all(map(searcher, variant.key_patterns)):
            raise UnenforceableError.of(variant, "patternProperties", "has a pattern that is invalid or looks around")
        listed, texts = self._property_names(variant)
        tests = list(map(string_test, texts))
        keys, properties = variant.keys | listed, {}
        for key in keys:
            is_allowed = key in listed or any(test(key) for test in tests)
            schemas = resolver.property_schemas(variant, key) or variant.all("unevaluatedProperties")
            properties[key] = self._node(schemas if is_allowed else [False])
        unnamed = list(self._unnamed(variant, [replace(text, excluded=(*text.excluded, *keys)) for text in texts]))
        optional = len(keys) - len(variant.required)
        counted = {"minProperties": least, "maxProperties": most if most and (unnamed or most < len(keys)) else 0}
        for keyword, count in counted.items():
            if optional * min(optional, count) > _MAX_COUNTING_RULES:
                raise UnenforceableError.of(variant, keyword, f"cannot be enforced among {optional} optional keys")
        return Object(
            properties, frozenset([*variant.required, *_defaulted_tags(variant)]), unnamed, least, most, variant
        )

    def _property_names(self, variant: Variant) -> tuple[dict[str, None], list[Text]]:
        """Return the keys that `propertyNames` lists, and the others that it allows."""
        listed, texts = dict[str, None](), []
        for names in self._variants(variant.all("propertyNames")):
            if names.values is not None:
                is_word = string_test(text_of(names))
                # pydantic lists the keys of a dict by an IntEnum as numbers.
                words = (v if isinstance(v, str) else orjson.dumps(v).decode() for v in names.values)
                is_numeric = names.types == {"integer"}
                listed |= {word: None for word, v in zip(words, names.values, strict=True) if is_numeric or word is v}
                listed = {word: None for word in listed if is_word(word)}
            elif "string" in names.types:
                texts.append(text_of(names))
        return listed, texts

    def _unnamed(self, variant: Variant, texts: list[Text]) -> Iterator[Unnamed]:
        owners = {source: part for part in variant.parts for source in part.get("patternProperties", ())}
        patterns = {source: pattern_of(source, "patternProperties", part) for source, part in owners.items()}
        others = variant.all("additionalProperties") + variant.all("unevaluatedProperties")
        # pydantic writes a dict whose keys have a pattern with nothing that forbids other keys.
        groups = [(source,) for source in patterns] + ([()] if others or not patterns else [])
        for group in groups:
            schemas = self._resolver.property_schemas(variant, None, group)
            if False in (schemas := schemas if group else schemas + variant.all("unevaluatedProperties")):
                continue
            terms = [p if source in group else Pattern(None, f"~{p.terminal}") for source, p in patterns.items()]
            for text in texts:
                key = replace(text, patterns=(*text.patterns, *terms))
                is_free_text = not (key.patterns or key.min_length) and key.max_length is None
                if is_free_text or has_strings(key := unescaped(key)):
                    is_implied = not (others or group) and bool(variant.all("properties"))
                    yield Unnamed(key, self._node(schemas), group, is_implied)

    def _prune(self, root: Node) -> None:
        """Drop the shapes that have no value, or only endless ones."""
        possible: set[Node] = set()
        doubtful = [node for node, _ in reversed(self._nodes.values())]  # Parents come after their children.
        while True:
            self._resolver.spend(len(doubtful))
            for node in doubtful:
                if any(_is_possible(shape, possible) for shape in node.shapes):
                    possible.add(node)
            if possible.isdisjoint(doubtful):
                break
            doubtful = [node for node in doubtful if node not in possible]
        if root not in possible:
            raise SchemaRefusedError(f"allows no value at {self._resolver.place(self._culprit(root, possible))}")
        for node, _ in self._nodes.values():
            node.shapes = [shape for shape in node.shapes if _is_possible(shape, possible)]

    def _culprit(self, node: Node, possible: set[Node]) -> Any:
        """Follow required properties down to a schema that has no value."""
        seen = {node}
        while isinstance(shape := next(iter(node.shapes), None), Object):
            children = (child for key, child in shape.properties.items() if key in shape.required)
            if (child := next((c for c in children if c not in possible and c not in seen), None)) is None:
                break
            seen.add(node := child)
        return next(schemas[0] for other, schemas in self._nodes.values() if other is node)


def _defaulted_tags(variant: Variant) -> Iterator[str]:
    """Yield the keys in a branch of a union that have one value and a default. zod 3 finds the branch by them."""
    for properties in variant.all("properties") if variant.all("anyOf") and not variant.all("maxProperties") else ():
        for key, schema in properties.items():
            if isinstance(schema, dict) and "const" in schema and "default" in schema:
                yield key


def _is_possible(shape: Shape, possible: set[Node]) -> bool:
    """Whether the shape has a value, given the nodes that are known to have one."""
    if isinstance(shape, Array):
        needed = shape.leading[: shape.min_items] + [shape.rest] * (shape.min_items > len(shape.leading))
        return possible.issuperset(needed) and (shape.max_items is None or shape.min_items <= shape.max_items)
    if isinstance(shape, Object):
        least, most = max(shape.min_properties, len(shape.required)), shape.max_properties
        is_open = any(unnamed.value in possible for unnamed in shape.unnamed)
        return (
            all(shape.properties[key] in possible for key in shape.required)
            and (most is None or least <= most)
            and (is_open or least <= sum(node in possible for node in shape.properties.values()))
        )
    return True
