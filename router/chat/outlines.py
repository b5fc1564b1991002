"""What holds of a tool's schema when the tool is not strict: its types, keys and enums."""

from collections.abc import Sequence
from typing import Any

from ekiden.core.schemas.resolver import MAX_STEPS, TYPES, Resolver, Schema, TooComplexError, Variant

# Below this depth, or past this many parts or steps in all of a request's tools, any value will do.
_MAX_DEPTH, _MAX_PARTS, _MAX_STEPS = 8, 16384, 4 * MAX_STEPS
_MAX_OPTIONAL_KEYS = 1024  # With many more, a matcher has too many ways to go on.


class Outliner:
    """Outlines the schemas of one request."""

    def __init__(self) -> None:
        self._parts_left, self._steps_left = _MAX_PARTS, _MAX_STEPS

    def outline(self, schema: Schema) -> Schema:
        """Return a well-formed schema with only the types, keys and enums of this one."""
        resolver = Resolver(schema, steps := min(MAX_STEPS, self._steps_left))
        outline = self._outline(resolver, [schema, {"type": "object"}], _MAX_DEPTH)
        self._steps_left -= steps - max(resolver.steps_left, 0)
        return outline

    def _outline(self, resolver: Resolver, schemas: Sequence[Any], depth: int) -> Schema:
        try:
            variants = resolver.variants(schemas) if depth else []
            size = sum(1 + len(variant.keys) + len(variant.enum or ()) for variant in variants)
            if size > self._parts_left or sum(len(v.keys) - len(v.required) for v in variants) > _MAX_OPTIONAL_KEYS:
                return {}
            self._parts_left -= size
            shapes = [self._outline_variant(resolver, variant, depth - 1) for variant in variants]
        except TooComplexError:
            return {}
        return {"anyOf": shapes} if len(shapes) > 1 else next(iter(shapes), {})

    def _outline_variant(self, resolver: Resolver, variant: Variant, depth: int) -> Schema:
        if variant.values:
            return {"enum": variant.values}
        shape: Schema = {} if len(variant.types) == len(TYPES) else {"type": sorted(variant.types)}
        if variant.all("items") or variant.all("prefixItems"):
            leading, rest = variant.item_schemas
            shape["prefixItems"] = [self._outline(resolver, schemas, depth) for schemas in leading]
            shape["items"] = False not in rest and self._outline(resolver, rest, depth)
        if names := variant.all("propertyNames"):
            shape["propertyNames"] = self._outline(resolver, names, depth)
        others = variant.all("additionalProperties")
        if variant.all("properties") or variant.required or others:
            schemas = {key: resolver.property_schemas(variant, key) for key in variant.keys}
            inner = {key: self._outline(resolver, schemas[key], depth) for key in variant.keys}
            is_open = False not in others and bool(others or not variant.all("properties"))
            extra = bool(variant.key_patterns) or (is_open and self._outline(resolver, others, depth))
            shape |= {"properties": inner, "required": list(variant.required), "additionalProperties": extra}
        return shape
