"""What Ekiden itself reads in a tool's JSON schema, which may be malformed in any way."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = dict[str, Any]
_TYPES = "string", "integer", "number", "boolean", "null", "array", "object"
# Below this depth, or past this many parts, any value will do. References may go in circles.
_OUTLINE_DEPTH, _OUTLINE_PARTS = 8, 16384


def resolve(schema: Any, root: Mapping[str, Any]) -> Schema:
    """Follows one reference within `root`, as pydantic writes for an enum or a model."""
    if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#"):
        path, schema = schema["$ref"].split("/")[1:], root
        for step in path:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def properties(schema: Mapping[str, Any]) -> Schema:
    return own if isinstance(own := schema.get("properties"), dict) else {}


def listed(schema: Mapping[str, Any], *keywords: str) -> list[Any]:
    return next((schema[keyword] for keyword in keywords if isinstance(schema.get(keyword), list)), [])


def values(schema: Mapping[str, Any]) -> list[Any]:
    """Empty unless it allows only certain ones."""
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def value_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that it names, or its branches do. None means any."""
    own = resolve(schema, root)
    branches = own, *(resolve(branch, root) for branch in listed(own, "anyOf", "oneOf"))
    has_words = any(str in map(type, values(branch)) for branch in branches)
    return {kind for branch in branches for kind in _types(branch)} | ({"string"} if has_words else set())


def outline(root: Schema) -> Schema:
    """Only its types, keys and enums, which a grammar can always follow."""
    return _outline(root, root, _OUTLINE_DEPTH, iter(range(_OUTLINE_PARTS)))


def _outline(schema: Any, root: Schema, depth: int, parts: Iterator[int]) -> Schema:
    def inner(own: Any) -> Schema:
        return _outline(own, root, depth - 1, parts)

    schema = resolve(schema, root)
    size = 1 + len(properties(schema)) + len(listed(schema, "anyOf", "oneOf")) + len(values(schema))
    if not depth or len(list(islice(parts, size))) < size:
        return {}
    if allowed := values(schema):
        return {"enum": allowed}
    if (branches := listed(schema, "anyOf", "oneOf")) and not properties(schema):
        return {"anyOf": list(map(inner, branches))}
    shape: Schema = {"type": types} if (types := _types(schema)) else {}
    if "items" in schema:
        shape["items"] = inner(schema["items"])
    if isinstance(keys := schema.get("properties"), dict):
        required = dict.fromkeys(key for key in listed(schema, "required") if isinstance(key, str))
        shape["properties"] = {key: inner(keys.get(key)) for key in {**keys, **required}}
        is_open = schema.get("additionalProperties", bool(branches)) is not False
        shape |= {"required": list(required), "additionalProperties": is_open}
    return shape


def _types(schema: Mapping[str, Any]) -> list[str]:
    named = listed(schema, "type") or [schema.get("type")]
    return [kind for kind in _TYPES if kind in named]
