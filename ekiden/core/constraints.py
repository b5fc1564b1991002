"""Structured outputs: the constraints that users give, and the grammars that llguidance takes for them."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated, Any, Self

import orjson
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from ekiden.core.errors import InvalidRequestError
from ekiden.core.lark import LarkBuilder, quote
from ekiden.core.schemas.json_grammar import JsonGrammar
from ekiden.core.schemas.rewriter import SchemaRefusedError, rewrite

MAX_JSON_DEPTH = 64
_MAX_SOURCE_BYTES = 2**20
_MAX_CHOICES = 16384
_WIDEST_BOUNDS: dict[str, tuple[Callable[[int, int], int], int]] = {
    **dict.fromkeys(("maximum", "exclusiveMaximum"), (min, 2**64 - 1)),
    **dict.fromkeys(("minimum", "exclusiveMinimum"), (max, -(2**63))),
}


def _check_json(value: dict[str, Any], dump: Callable[[Any], bytes]) -> dict[str, Any]:
    try:
        size = len(dump(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"must be JSON, at most {MAX_JSON_DEPTH} deep, with integers of 64 bits ({error})") from None
    if size > _MAX_SOURCE_BYTES:
        raise ValueError(f"must be at most {_MAX_SOURCE_BYTES} bytes")
    if next(islice(_levels(value), MAX_JSON_DEPTH, None), None):
        raise ValueError(f"must be at most {MAX_JSON_DEPTH} deep")
    return value


def _levels(value: dict[str, Any]) -> Iterator[list[Any]]:
    """Yield the objects and arrays at each depth."""
    level: list[Any] = [value]
    while level:
        yield level
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]


def _dump_schema(schema: dict[str, Any]) -> bytes:
    """Serialise it. Bounds beyond 64 bits, as those of a u128, are narrowed in place to what can be."""
    with suppress(TypeError):
        return orjson.dumps(schema)
    for part in chain.from_iterable(islice(_levels(schema), MAX_JSON_DEPTH)):
        for keyword, (narrow, widest) in _WIDEST_BOUNDS.items():
            if isinstance(part, dict) and type(part.get(keyword)) is int:
                part[keyword] = narrow(part[keyword], widest)
    return orjson.dumps(schema)


def _check_schema(value: dict[str, Any]) -> dict[str, Any]:
    return _check_json(value, _dump_schema)


def _check_arguments(value: dict[str, Any]) -> dict[str, Any]:
    return _check_json(value, lambda value: json.dumps(value, ensure_ascii=False, allow_nan=False).encode())


def parse_json(text: str) -> Any:
    """Parse JSON with every digit of its integers, where orjson would round those beyond 64 bits."""
    return from_json(text, allow_inf_nan=False)


def _parse_text(value: object) -> object:
    return parse_json(value) if isinstance(value, str) else value


# A JSON object of bounded size and depth, which may also be given as text.
JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_text), AfterValidator(_check_schema)]
# The same for a call's arguments, whose integers may have any size.
JsonArguments = Annotated[dict[str, Any], BeforeValidator(_parse_text), AfterValidator(_check_arguments)]
_Source = Annotated[str, Field(max_length=_MAX_SOURCE_BYTES)]


class Structure(BaseModel):
    """The `structured_outputs` of a request."""

    model_config = ConfigDict(frozen=True)

    json_schema: Annotated[JsonObject | None, Field(alias="json")] = None
    json_object: bool | None = None
    regex: _Source | None = None
    choice: Annotated[list[_Source], Field(min_length=1, max_length=_MAX_CHOICES, fail_fast=True)] | None = None
    grammar: _Source | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None and value is not False for _, value in self) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        if sum(map(len, self.choice or ())) > _MAX_SOURCE_BYTES:
            raise ValueError(f"the choices must have at most {_MAX_SOURCE_BYTES} characters in all")
        return self

    def pack(self) -> str:
        """Return it as JSON, for the process that compiles it."""
        return self.model_dump_json(by_alias=True)

    def to_lark(self) -> str:
        """Return the constraint as a Lark grammar, which for a schema may take seconds. One in GBNF stays so."""
        if self.grammar is not None:
            return self.grammar
        if self.choice:
            return f"start: CHOICE\nCHOICE: {' | '.join(map(quote, self.choice))}"
        if self.regex is not None:
            return f"start: /{regex_to_lark(self.regex, use_ascii='d')}/"
        try:
            root = rewrite({"type": "object"} if self.json_schema is None else self.json_schema)
        except SchemaRefusedError as error:
            raise InvalidRequestError("structured_outputs", f"the schema {error}") from None
        lark = LarkBuilder()
        return lark.source(JsonGrammar(lark).write(root))


def bundle(start: str, cache_salt: str = "", **parts: str) -> str:
    """Join grammars in Lark or GBNF, which refer to each other as @name. A salt makes the result unlike any other."""
    named = [{"name": name, "lark_grammar": _as_lark(source)} for name, source in {"start": start, **parts}.items()]
    if cache_salt:
        named[0]["lark_grammar"] += f"\n// {quote(cache_salt)}"
    return orjson.dumps({"grammars": named}).decode()


def _as_lark(source: str) -> str:
    try:
        return any_to_lark(source) if "::=" in source else source
    except Exception as error:  # llguidance raises a bare Exception.
        raise InvalidRequestError("structured_outputs", f"is not valid GBNF: {str(error)[:200]}") from None
