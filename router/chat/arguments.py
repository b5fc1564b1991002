"""Parses the values of a tool call's arguments. Where strings have no quotes, only the schema says if 12 is one."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import orjson

from ekiden.core.schemas.resolver import Resolver, TooComplexError, Variant, type_of
from ekiden.router.chat.formats import Arguments

SPACE = " \t\r\n"
# Some templates print values as Python does.
PYTHON_WORDS = {"True": True, "False": False, "None": None}


def _integer(text: str) -> int | orjson.Fragment:
    """Parse an integer. orjson writes the replies, and takes what 64 bits cannot hold only as ready JSON."""
    return int(text) if len(text) <= 20 and -(2**63) <= int(text) < 2**64 else orjson.Fragment(text)


def _float(text: str) -> float | orjson.Fragment:
    """Parse a number. One that a double might round keeps its digits."""
    value = float(text)
    return value if repr(value) == text or (len(text) <= 15 and math.isfinite(value)) else orjson.Fragment(text)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


JSON = json.JSONDecoder(strict=False, parse_int=_integer, parse_float=_float, parse_constant=_refuse)


def read_arguments(texts: Mapping[str, str], schema: Resolver) -> Arguments:
    """Gives each text the type that its property has."""
    try:
        options = [{key: value_variants(schema, parent, key) for key in texts} for parent in schema.objects]
    except TooComplexError:
        options = []
    # In a tagged union, the tag decides the types of the rest.
    fitting = [option for option in options if all(_may_be(texts[key], option[key]) for key in texts)] or options
    return {key: read_value(text, [v for option in fitting for v in option[key]]) for key, text in texts.items()}


def declared_arguments(schema: Resolver) -> set[str]:
    with suppress(TooComplexError):
        return {key for parent in schema.objects for key in parent.keys}
    return set()


def types_of_argument(schema: Resolver, key: str) -> set[str] | None:
    """Return the types that an argument may have, or None if they depend on the other arguments."""
    with suppress(TooComplexError):
        if len(schema.objects) == 1:
            return {kind for variant in value_variants(schema, schema.objects[0], key) for kind in variant.types}
    return None


def value_variants(schema: Resolver, parent: Variant, key: str | None, patterns: Sequence[str] = ()) -> list[Variant]:
    """Return the variants of a property's schema. One that has a string's keywords and no type is a string."""
    variants = schema.variants(schema.property_schemas(parent, key, patterns))
    is_untyped = len(variants) == 1 and not variants[0].all("type") and variants[0].enum is None
    if is_untyped and any(map(variants[0].all, ("pattern", "minLength", "maxLength"))):
        return [replace(variants[0], types=frozenset(["string"]))]
    return variants


def read_value(text: str, variants: Sequence[Variant]) -> Any:
    """Return the text itself, unless it spells a value of another type that is allowed, or no string is allowed."""
    word = text.strip(SPACE)
    if word in PYTHON_WORDS and any(orjson.dumps(text) in (variant.enum or ()) for variant in variants):
        return text
    with suppress(ValueError, RecursionError):
        value = PYTHON_WORDS[word] if word in PYTHON_WORDS else JSON.decode(word)
        kind = type_of(value)
        if isinstance(value, orjson.Fragment):
            kind = "integer" if word.lstrip("-").isdigit() else "number"
        if not any("string" in variant.types for variant in variants) or (
            kind != "string" and any(kind in v.types and (v.values is None or value in v.values) for v in variants)
        ):
            return value
    return text


def _may_be(text: str, variants: Sequence[Variant]) -> bool:
    """Whether the text may be the value. It may not if only other strings are allowed."""
    return any(v.enum is None or v.types != {"string"} or orjson.dumps(text) in v.enum for v in variants)
