"""Follows the references and branches of a JSON schema, which may be malformed in any way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

import orjson
from pydantic_core import SchemaError, SchemaValidator, core_schema

Schema = dict[str, Any]
TYPES = "string", "integer", "number", "boolean", "null", "array", "object"
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# References may go in circles, and `allOf` multiplies the branches of `anyOf`.
MAX_STEPS = 2**17
_MAX_DEPTH, _MAX_PATTERNS = 64, 32


class TooComplexError(Exception):
    """Following the schema would take too long."""


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


@dataclass(frozen=True)
class Variant:
    """One way to satisfy a schema: every one of `parts` holds. What their `$ref` and branches ask is among them."""

    parts: tuple[Schema, ...] = ()
    types: frozenset[str] = frozenset(TYPES)  # With "number" comes "integer".
    enum: dict[bytes, Any] | None = None  # The only values allowed, by their JSON.
    taken: tuple[tuple[Schema, int], ...] = ()  # Each part that has a `oneOf`, with the branch that this follows.

    def all(self, keyword: str) -> list[Any]:
        """Return the keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def having(self, part: Schema) -> "Variant":
        """Return it with one more part, which has no type, enum, reference or branch."""
        return replace(self, parts=(*self.parts, part))

    @cached_property
    def values(self) -> list[Any] | None:
        return None if self.enum is None else [value for value in self.enum.values() if type_of(value) in self.types]

    @cached_property
    def required(self) -> dict[str, None]:
        lists = (keys for keys in self.all("required") if isinstance(keys, list))
        return {key: None for keys in lists for key in keys if isinstance(key, str)}

    @cached_property
    def keys(self) -> dict[str, None]:
        """The properties that it names, in the schema's order."""
        return {key: None for part in self.parts for key in _mapping(part, "properties")} | self.required

    @cached_property
    def key_patterns(self) -> list[str]:
        return list({pattern: None for part in self.parts for pattern in _mapping(part, "patternProperties")})

    @cached_property
    def item_schemas(self) -> tuple[list[list[Any]], list[Any]]:
        """The schemas of each leading item, and those of the rest. Older drafts give the first as a list of `items`."""
        tuples = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (_list(part, "prefixItems"), part.get("items", True))
            for part in self.parts
        ]
        length = max((len(leading) for leading, _ in tuples), default=0)
        by_index = [[leading[at] if at < len(leading) else rest for leading, rest in tuples] for at in range(length)]
        return by_index, [rest for _, rest in tuples]


class Resolver:
    """A schema with `$ref`, `allOf`, `anyOf` and `oneOf` followed. It raises `TooComplexError`."""

    def __init__(self, root: Schema, max_steps: int = MAX_STEPS) -> None:
        self.root, self.steps_left = root, max_steps
        # By id. Each entry holds its schema, so that no other can get that id.
        self._expanded: dict[int, tuple[Schema, list[Variant]]] = {}

    @cached_property
    def objects(self) -> list[Variant]:
        """The root's variants that may be objects."""
        return [variant for variant in self.variants([self.root]) if "object" in variant.types]

    def variants(self, schemas: Sequence[Any]) -> list[Variant]:
        """The ways to satisfy all of these parts of the root. There is none if they contradict each other."""
        variants = [Variant()]
        for schema in schemas:
            variants = self._intersect(variants, self._expand(schema, 0))
        return variants

    def property_schemas(self, parent: Variant, key: str | None, patterns: Sequence[str] = ()) -> list[Any]:
        """Return the schemas of a property. With no `key`, those of an unnamed one that matches just `patterns`."""
        if len(parent.key_patterns) > _MAX_PATTERNS:
            raise TooComplexError
        self.spend(len(parent.parts) * (1 + len(parent.key_patterns)))
        if key is not None:
            patterns = [pattern for pattern in parent.key_patterns if (find := searcher(pattern)) and find(key)]
        schemas = []
        for part in parent.parts:
            named = _mapping(part, "properties")
            found = [named[key]] if key in named else []
            found += [schema for pattern, schema in _mapping(part, "patternProperties").items() if pattern in patterns]
            schemas += found or [part.get("additionalProperties", True)]
        return [schema for schema in schemas if schema is not True]

    def _intersect(self, lefts: list[Variant], rights: list[Variant]) -> list[Variant]:
        variants = []
        for left in lefts:
            for right in rights:
                self.spend(1 + len(left.parts) + len(right.parts))
                enum = right.enum if left.enum is None else left.enum
                if left.enum is not None and right.enum is not None:
                    self.spend(len(left.enum))
                    enum = {text: value for text, value in left.enum.items() if text in right.enum}
                if (types := left.types & right.types) and enum != {}:
                    variants.append(Variant(left.parts + right.parts, types, enum, left.taken + right.taken))
        return variants

    def target(self, schema: Schema) -> Any:
        """Return what the schema's `$ref` points at within the root, or None."""
        if not isinstance(reference := schema.get("$ref"), str):
            return None
        base, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        node = self._named.get(base) if base else self._resources.get(id(schema), self.root)
        for escaped in unquote(fragment).split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list) and step.isdecimal() and len(step) < 9:
                node = node[int(step)] if int(step) < len(node) else None
            else:
                node = node.get(step) if isinstance(node, dict) else None
        return node

    def place(self, schema: Schema) -> str:
        """Return where a part of the root is, as a `$ref` would point at it."""
        return next((pointer for node, pointer, _ in _dicts(self.root, "#", self.root) if node is schema), "#")

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooComplexError

    def _expand(self, schema: Any, depth: int) -> list[Variant]:
        if not isinstance(schema, dict):
            return [] if schema is False else [Variant()]
        if id(schema) not in self._expanded:
            if depth > _MAX_DEPTH:
                raise TooComplexError
            self._expanded[id(schema)] = schema, []  # A schema that leads back to itself gains nothing that way.
            try:
                self._expanded[id(schema)] = schema, self._apply_keywords(schema, depth + 1)
            except TooComplexError:
                del self._expanded[id(schema)]
                raise
        return self._expanded[id(schema)][1]

    def _apply_keywords(self, schema: Schema, depth: int) -> list[Variant]:
        if self._is_never(schema):
            return []
        named = _list(schema, "type") or [schema.get("type")]
        types = {kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)}
        variants = [Variant((schema,), frozenset(types or TYPES))]
        # pydantic reads the tag first, so it needs one even where the schema gives it a default.
        if isinstance(tag := _mapping(schema, "discriminator").get("propertyName"), str):
            variants = [variants[0].having({"required": [tag]})]
        for values in schema.get("enum"), [schema["const"]] if "const" in schema else None:
            if isinstance(values, list):
                enum = {orjson.dumps(value): value for value in values}
                variants = self._intersect(variants, [Variant((), frozenset(_types_of(values)), enum)])
        target = self.target(schema)
        for inner in ([] if target is None else [target]) + _list(schema, "allOf"):
            variants = self._intersect(variants, self._expand(inner, depth))
        if len(_list(schema, "allOf")) > 1:
            variants = self._merge_closed(variants)
        for keyword in "anyOf", "oneOf":
            if isinstance(branches := schema.get(keyword), list) and branches:
                either: list[Variant] = []
                for index, branch in enumerate(branches):
                    taken = ((schema, index),) if keyword == "oneOf" else ()
                    found = self._intersect(variants, self._expand(branch, depth))
                    either += (replace(variant, taken=variant.taken + taken) for variant in found)
                variants = either
        # OpenAPI's way to allow null, which OpenAI's SDK uses for zod 3.
        return [*variants, Variant((), frozenset(["null"]))] if schema.get("nullable") is True else variants

    def _is_never(self, schema: Schema) -> bool:
        """Whether it is how zod writes `undefined`: not anything. For OpenAI, anything is all types but objects."""
        negated = schema.get("not")
        anything = self.target(negated) if isinstance(negated, dict) else None
        return negated in ({}, True) or (isinstance(anything, dict) and len(_list(anything, "type")) >= len(TYPES) - 1)

    def _merge_closed(self, variants: list[Variant]) -> list[Variant]:
        """Let closed objects have each other's keys, if they allow no value otherwise. zod intersects objects so."""
        merged = []
        for variant in variants:
            self.spend(len(variant.keys) * len(variant.parts))
            keys = {key: True for part in variant.parts for key in _mapping(part, "properties")}
            needed = keys.keys() & variant.required
            if all(needed.issubset(_mapping(part, "properties")) for part in variant.parts if _is_closed(part)):
                return variants
            parts = (
                p | {"properties": keys | _mapping(p, "properties")} if _is_closed(p) else p for p in variant.parts
            )
            merged.append(replace(variant, parts=tuple(parts)))
        return merged

    @cached_property
    def _named(self) -> dict[str, Schema]:
        """The schemas that have an `$id` or an `$anchor`."""
        marks, nodes = (("$id", ""), ("$anchor", "#")), _dicts(self.root, "#", self.root)
        return {f"{sign}{node[key]}": node for node, _, _ in nodes for key, sign in marks if key in node}

    @cached_property
    def _resources(self) -> dict[int, Schema]:
        """By the id of a schema with a `$ref`, what "#" means there: the nearest schema around it with an `$id`."""
        return {id(node): resource for node, _, resource in _dicts(self.root, "#", self.root) if "$ref" in node}


@lru_cache(2 * _MAX_PATTERNS)
def searcher(pattern: str) -> Callable[[str], bool] | None:
    """Compile a test for a match, by Rust's engine, which takes linear time. None if that cannot read the pattern."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")).isinstance_python
    except SchemaError:
        return None


def _is_closed(schema: Schema) -> bool:
    return schema.get("additionalProperties") is False and "patternProperties" not in schema


def _types_of(values: list[Any]) -> set[str]:
    types = set(map(type_of, values))
    return types | {"integer"} if "number" in types else types


def _dicts(node: Any, pointer: str, resource: Schema) -> Iterator[tuple[Schema, str, Schema]]:
    """Yield each object in the JSON, with its place and the resource that it is part of."""
    if isinstance(node, dict):
        if isinstance(name := node.get("$id"), str) and not name.startswith("#"):
            resource = node
        yield node, pointer, resource
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, dict | list):
            yield from _dicts(child, f"{pointer}/{str(step)[:64]}", resource)


def _mapping(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
