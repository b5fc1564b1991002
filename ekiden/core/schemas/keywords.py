"""JSON Schema's validating keywords: which types each constrains, what it may hold, and which no grammar enforces."""

from collections.abc import Callable
from typing import Any

from ekiden.core.schemas.resolver import TYPES, Schema, Variant

NUMBERS = frozenset(["integer", "number"])
# On a union, pydantic writes these and `multiple_of` by its own names.
PYDANTIC_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_STRING, _ARRAY, _OBJECT, _ALL = frozenset(["string"]), frozenset(["array"]), frozenset(["object"]), frozenset(TYPES)


class UnenforceableError(Exception):
    """No grammar can enforce this keyword of this part of the schema."""

    def __init__(self, keyword: str, part: Schema, reason: str = "cannot be enforced") -> None:
        super().__init__(keyword)
        self.keyword, self.part, self.reason = keyword, part, reason

    @classmethod
    def of(cls, variant: Variant, keyword: str, reason: str = "cannot be enforced") -> "UnenforceableError":
        return cls(keyword, next((part for part in variant.parts if keyword in part), {}), reason)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _are_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _are_branches(value: Any) -> bool:
    return _are_schemas(value) and bool(value)


def _are_named_schemas(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


def _are_types(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) and value else [value]))


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def _is_of(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


# With a test of its value, or None for one that is never enforced. All other keywords are annotations.
_KEYWORDS: dict[str, tuple[frozenset[str], Callable[[Any], bool] | None]] = {
    "type": (_ALL, _are_types),
    "enum": (_ALL, _is_of(list)),
    "const": (_ALL, lambda _: True),
    "$ref": (_ALL, _is_of(str)),
    "allOf": (_ALL, _are_schemas),
    **dict.fromkeys(["anyOf", "oneOf"], (_ALL, _are_branches)),
    **dict.fromkeys(["not", "if", "$dynamicRef", "$recursiveRef"], (_ALL, None)),
    **dict.fromkeys(["minimum", "maximum"], (NUMBERS, _is_of(int, float))),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (NUMBERS, _is_of(int, float, bool))),
    **dict.fromkeys(["multipleOf", "multiple_of"], (NUMBERS, lambda value: type(value) in (int, float) and value > 0)),
    **dict.fromkeys(PYDANTIC_BOUNDS, (NUMBERS, _is_of(int, float))),
    **dict.fromkeys(["minLength", "maxLength"], (_STRING, _is_count)),
    **dict.fromkeys(["pattern", "format", "contentEncoding", "contentMediaType"], (_STRING, _is_of(str))),
    "items": (_ARRAY, lambda value: _is_schema(value) or _are_schemas(value)),
    "prefixItems": (_ARRAY, _are_schemas),
    "additionalItems": (_ARRAY, _is_schema),
    "uniqueItems": (_ARRAY, _is_of(bool)),
    **dict.fromkeys(["minItems", "maxItems"], (_ARRAY, _is_count)),
    **dict.fromkeys(["contains", "unevaluatedItems"], (_ARRAY, None)),
    **dict.fromkeys(["properties", "patternProperties"], (_OBJECT, _are_named_schemas)),
    **dict.fromkeys(["additionalProperties", "propertyNames", "unevaluatedProperties"], (_OBJECT, _is_schema)),
    "required": (_OBJECT, lambda value: isinstance(value, list) and all(isinstance(key, str) for key in value)),
    **dict.fromkeys(["minProperties", "maxProperties"], (_OBJECT, _is_count)),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], (_OBJECT, None)),
}
# A variant's types, enum and other parts say all that these do.
_RESOLVED = frozenset(["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"])
_MAX_COUNT = 2**31 - 1


def check_keywords(part: Schema, types: frozenset[str]) -> None:
    """Refuse a keyword for any of these types that is malformed, or never enforced."""
    for keyword, value in part.items():
        constrained, is_valid = _KEYWORDS.get(keyword, (frozenset(), None))
        if constrained & types and not (is_valid and is_valid(value)):
            raise UnenforceableError(keyword, part, "is malformed" if is_valid else "cannot be enforced")


def is_free(schema: Any) -> bool:
    """Whether the schema has only annotations."""
    return schema is True or (isinstance(schema, dict) and _KEYWORDS.keys().isdisjoint(schema))


def constrains(variant: Variant, kind: str) -> bool:
    """Whether the variant has a keyword that narrows this type, apart from its enum."""
    keywords = {keyword for part in variant.parts for keyword in part if keyword in _KEYWORDS} - _RESOLVED
    return any(kind in _KEYWORDS[keyword][0] for keyword in keywords)


def count_range(variant: Variant, name: str) -> tuple[int, int | None]:
    """Return the least and the most "Length", "Items" or "Properties" that the variant allows."""
    least, most = max(variant.all(f"min{name}"), default=0), min(variant.all(f"max{name}"), default=_MAX_COUNT)
    if least > _MAX_COUNT:
        raise UnenforceableError.of(variant, f"min{name}", "is too large")
    return int(least), int(most) if most < _MAX_COUNT else None
