"""Follows the references and branches of a JSON schema, which may be malformed in any way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote, urljoin

import orjson
from pydantic_core import SchemaError, SchemaValidator, core_schema

Schema = dict[str, Any]
TYPES = "string", "integer", "number", "boolean", "null", "array", "object"
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# References may go in circles, and `allOf` multiplies the branches of `anyOf`.
MAX_STEPS = 2**17
_MAX_DEPTH, _MAX_PATTERNS, _MAX_URI_LENGTH = 64, 32, 2048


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
        bases, named = self._identified
        address, _, fragment = _join(bases.get(id(schema), ""), reference).partition("#")
        if fragment and not fragment.startswith("/"):
            return named.get(f"{address}#{fragment}")
        node: Any = named.get(address)
        for escaped in unquote(fragment).split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list) and step.isdecimal() and len(step) < 9:
                node = node[int(step)] if int(step) < len(node) else None
            else:
                node = node.get(step) if isinstance(node, dict) else None
        return node

    def place(self, schema: Schema) -> str:
        """Return where a part of the root is, as a `$ref` would point at it."""
        return next((pointer for node, pointer, _ in _dicts(self.root) if node is schema), "#")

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
                enum = {orjson.dumps(value): value for value in map(_as_integer, values)}
                variants = self._intersect(variants, [Variant((), frozenset(_types_of(enum.values())), enum)])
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
    def _identified(self) -> tuple[dict[int, str], dict[str, Schema]]:
        """The base URI of each schema by its id, and by their URIs those that have an `$id` or an `$anchor`."""
        bases, named, text = {}, {"": self.root}, orjson.dumps(self.root)
        if b'"$id"' in text or b'"$anchor"' in text:  # Most have neither, and are spared the walk.
            for node, _, base in _dicts(self.root):
                bases[id(node)] = base
                named.setdefault(base, node)
                for anchor in _join("", node.get("$id")).partition("#")[2], node.get("$anchor"):
                    if anchor and isinstance(anchor, str):
                        named[f"{base}#{anchor}"] = node
        return bases, named


@lru_cache(2 * _MAX_PATTERNS)
def searcher(pattern: str) -> Callable[[str], bool] | None:
    """Compile a test for a match, by Rust's engine, which takes linear time. None if that cannot read the pattern."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")).isinstance_python
    except SchemaError:
        return None


def _is_closed(schema: Schema) -> bool:
    return schema.get("additionalProperties") is False and "patternProperties" not in schema


def _as_integer(value: Any) -> Any:
    """To JSON Schema, 1.0 is the integer 1."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _types_of(values: Iterable[Any]) -> set[str]:
    types = set(map(type_of, values))
    return types | {"integer"} if "number" in types else types


def _dicts(node: Any, pointer: str = "#", base: str = "") -> Iterator[tuple[Schema, str, str]]:
    """Yield each object in the JSON, with its place and its base URI."""
    if isinstance(node, dict):
        base = _join(base, node.get("$id")).partition("#")[0][:_MAX_URI_LENGTH]
        yield node, pointer, base
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, dict | list):
            yield from _dicts(child, f"{pointer}/{str(step)[:64]}", base)


def _join(base: str, reference: Any) -> str:
    """Resolve a URI against a base. What is no string leaves the base."""
    if not isinstance(reference, str):
        return base
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _mapping(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
