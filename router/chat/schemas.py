"""What Ekiden itself reads in a tool's JSON schema, which may be malformed in any way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

import orjson
from pydantic_core import SchemaError, SchemaValidator, core_schema

Schema = dict[str, Any]
TYPES = "string", "integer", "number", "boolean", "null", "array", "object"
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# References may go in circles, and `allOf` multiplies the branches of `anyOf`.
_MAX_DEPTH, _MAX_STEPS, _MAX_PATTERNS = 64, 2**17, 32
# Below this depth, or past this many parts, any value will do in an outline.
_OUTLINE_DEPTH, _OUTLINE_PARTS = 8, 16384
_DEFINITIONS = "$defs", "definitions"
_SCHEMAS_BY_NAME = "properties", "patternProperties", "dependentSchemas"
_DATA = "const", "enum", "default", "examples"


class TooComplexError(Exception):
    """Following the schema would take too long."""


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


@dataclass(frozen=True)
class Variant:
    """One way to satisfy a schema: every one of `parts` holds. They keep a `$ref` only if it leads nowhere."""

    parts: tuple[Schema, ...] = ()
    types: frozenset[str] = frozenset(TYPES)  # With "number" comes "integer".
    enum: dict[bytes, Any] | None = None  # The only values allowed, by their JSON.

    def all(self, keyword: str) -> list[Any]:
        """Return the keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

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


class ToolSchema:
    """A tool's parameters, with `$ref`, `allOf`, `anyOf` and `oneOf` followed. It raises `TooComplexError`."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps, self._outline_parts = root, 0, 0
        self._expanded: dict[int, list[Variant]] = {}

    @cached_property
    def objects(self) -> list[Variant]:
        """The variants of the arguments as a whole."""
        return [variant for variant in self.variants([self._root]) if "object" in variant.types]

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
        self._spend(len(parent.parts) * (1 + len(parent.key_patterns)))
        if key is not None:
            patterns = [pattern for pattern in parent.key_patterns if (find := searcher(pattern)) and find(key)]
        schemas = []
        for part in parent.parts:
            named = _mapping(part, "properties")
            found = [named[key]] if key in named else []
            found += [schema for pattern, schema in _mapping(part, "patternProperties").items() if pattern in patterns]
            schemas += found or [part.get("additionalProperties", True)]
        return [schema for schema in schemas if schema is not True]

    def standalone(self, schemas: Sequence[Any]) -> Schema:
        """One schema for all of these parts of the root, with its own copy of what they refer to."""
        names: dict[str, str] = {}
        targets: list[Any] = []

        def copy(node: Any) -> Any:
            self._spend(1)
            if not isinstance(node, dict):
                return list(map(copy, node)) if isinstance(node, list) else node
            copied: Schema = {}
            for keyword, value in node.items():
                if keyword == "$ref" and (target := self._resolve(value)) is not None:
                    if value not in names:
                        names[value] = str(len(targets))
                        targets.append(target)
                    copied[keyword] = f"#/$defs/{names[value]}"
                elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                    copied[keyword] = {name: copy(schema) for name, schema in value.items()}
                elif keyword not in (*_DEFINITIONS, "$id", "$anchor", "$schema"):
                    copied[keyword] = value if keyword in _DATA else copy(value)
            return copied

        whole = {"allOf": copy([*schemas] or [True])}
        # `targets` grows while it is copied.
        return whole | {"$defs": {str(index): copy(target) for index, target in enumerate(targets)}}

    def outline(self) -> Schema:
        """Return a schema with only the types, keys and enums, which a grammar can always follow."""
        return self._outline([self._root], _OUTLINE_DEPTH, "object")

    def _outline(self, schemas: Sequence[Any], depth: int, only_type: str = "") -> Schema:
        try:
            variants = [v for v in self.variants(schemas) if not only_type or only_type in v.types] if depth else []
            size = sum(1 + len(variant.keys) + len(variant.enum or ()) for variant in variants)
            self._outline_parts += size
            if self._outline_parts > _OUTLINE_PARTS:
                return {}
            shapes = [self._outline_variant(variant, depth - 1) for variant in variants]
        except TooComplexError:
            return {}
        return {"anyOf": shapes} if len(shapes) > 1 else next(iter(shapes), {})

    def _outline_variant(self, variant: Variant, depth: int) -> Schema:
        if variant.values:
            return {"enum": variant.values}
        shape: Schema = {} if len(variant.types) == len(TYPES) else {"type": sorted(variant.types)}
        if (items := variant.all("items")) and not variant.all("prefixItems"):
            shape["items"] = self._outline(items, depth)
        others = variant.all("additionalProperties")
        if variant.all("properties") or variant.required or others:
            inner = {key: self._outline(self.property_schemas(variant, key), depth) for key in variant.keys}
            is_open = False not in others and bool(others or not variant.all("properties"))
            extra = bool(variant.key_patterns) or (is_open and self._outline(others, depth))
            shape |= {"properties": inner, "required": list(variant.required), "additionalProperties": extra}
        return shape

    def _expand(self, schema: Any, depth: int) -> list[Variant]:
        if not isinstance(schema, dict):
            return [] if schema is False else [Variant()]
        if id(schema) in self._expanded:
            return self._expanded[id(schema)]
        if depth > _MAX_DEPTH:
            raise TooComplexError
        self._expanded[id(schema)] = []  # A schema that leads back to itself gains nothing that way.
        try:
            self._expanded[id(schema)] = variants = self._apply_keywords(schema, depth + 1)
        except TooComplexError:
            del self._expanded[id(schema)]
            raise
        return variants

    def _apply_keywords(self, schema: Schema, depth: int) -> list[Variant]:
        target = self._resolve(schema.get("$ref"))
        part = schema if target is None else {key: value for key, value in schema.items() if key != "$ref"}
        named = _list(schema, "type") or [schema.get("type")]
        types = {kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)}
        variants = [Variant((part,), frozenset(types or TYPES))]
        for values in schema.get("enum"), [schema["const"]] if "const" in schema else None:
            if isinstance(values, list):
                enum = {orjson.dumps(value): value for value in values}
                variants = self._intersect(variants, [Variant((), frozenset(_types_of(values)), enum)])
        for inner in ([] if target is None else [target]) + _list(schema, "allOf"):
            variants = self._intersect(variants, self._expand(inner, depth))
        for branches in filter(None, (_list(schema, "anyOf"), _list(schema, "oneOf"))):
            either: list[Variant] = []
            for branch in branches:
                either += self._intersect(variants, self._expand(branch, depth))
            variants = either
        return variants

    def _intersect(self, lefts: list[Variant], rights: list[Variant]) -> list[Variant]:
        variants = []
        for left in lefts:
            for right in rights:
                self._spend(1 + len(left.parts) + len(right.parts))
                enum = right.enum if left.enum is None else left.enum
                if left.enum is not None and right.enum is not None:
                    self._spend(len(left.enum))
                    enum = {text: value for text, value in left.enum.items() if text in right.enum}
                if (types := left.types & right.types) and enum != {}:
                    variants.append(Variant(left.parts + right.parts, types, enum))
        return variants

    def _resolve(self, reference: Any) -> Any:
        """What a `$ref` points at within the root, or None."""
        if not isinstance(reference, str):
            return None
        base, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        node = self._named.get(base) if base else self._root
        for escaped in unquote(fragment).split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list) and step.isdecimal() and len(step) < 9:
                node = node[int(step)] if int(step) < len(node) else None
            else:
                node = node.get(step) if isinstance(node, dict) else None
        return node

    @cached_property
    def _named(self) -> dict[str, Schema]:
        """The schemas that have an `$id` or an `$anchor`."""
        marks = ("$id", ""), ("$anchor", "#")
        return {f"{sign}{node[key]}": node for node in _dicts(self._root) for key, sign in marks if key in node}

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise TooComplexError


@lru_cache(2 * _MAX_PATTERNS)
def searcher(pattern: str) -> Callable[[str], bool] | None:
    """Compile a test for a match, by Rust's engine, which takes linear time. None if that cannot read the pattern."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")).isinstance_python
    except SchemaError:
        return None


def _types_of(values: list[Any]) -> set[str]:
    types = set(map(type_of, values))
    return types | {"integer"} if "number" in types else types


def _dicts(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _dicts(child)


def _mapping(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
