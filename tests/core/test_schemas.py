"""Whatever a schema's grammar lets a model write is valid, and what people expect to be written can be."""

import json
import random
import re
from datetime import date, datetime, time, timedelta
from enum import Enum, IntEnum
from fractions import Fraction
from ipaddress import IPv4Network, IPv6Interface, IPv6Network
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Discriminator, Field, Tag
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ekiden import InvalidRequestError
from ekiden.core.constraints import Structure, bundle
from ekiden.core.grammars import Grammars
from tests.rude import wide_schema
from tests.tool_calls import checkpoint_with
from tests.walks import allows, walk

STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))
Colour, Size = Enum("Colour", {"RED": "red", "BLUE": "blue"}), IntEnum("Size", ["SMALL", "LARGE"])


class Cat(BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel, frozen=True):
    kind: Literal["dog", "puppy"] = "dog"
    name: str


class Box(BaseModel):
    kind: Literal["box"] = "box"
    holds: "Annotated[Box | Cat, Field(discriminator='kind')] | None" = None


class Point(NamedTuple):
    x: int
    y: int = 0


def grammar_of(schema):
    return Structure(json=schema).to_lark()


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def unique(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


def tag_of(value):
    return "number" if isinstance(value, int) else "dog"


# Each type, with a value that a model must be able to write.
TYPES = [
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy", "name": "Rex"}),
    (Annotated[Annotated[Dog, Tag("dog")] | Annotated[int, Tag("number")], Discriminator(tag_of)], 3),
    (Box, {"holds": {"kind": "box", "holds": {"kind": "cat"}}}),
    (Point, [1]),
    (Path, "C:\\My files\\é.txt"),
    (pydantic.UUID4, "0f8fad5b-d9cb-469f-a165-70867728950e"),
    (pydantic.conbytes(max_length=3), "abc"),
    (pydantic.Base64Bytes, "aGk="),
    (pydantic.SecretStr, "hush"),
    (pydantic.AnyUrl, "https://example.com:8080/a?b=c"),
    (pydantic.IPvAnyAddress, "2001:db8::1"),
    (pydantic.Json, '{"a": [1]}'),
    (IPv4Network, "192.0.2.0/24"),
    (IPv6Network, "2001:db8::/32"),
    (IPv6Interface, "2001:db8::1/64"),
    (re.Pattern, r"^[a-z]+\d{2}$"),
    (Fraction, "2/3"),
    (date, "2024-02-29"),
    (time, "23:59:59Z"),
    (datetime, "2024-01-31T10:00:00.5+01:00"),
    (timedelta, "P1DT2H"),
    (pydantic.confloat(gt=0, le=9.99), 9.9),
    (pydantic.confloat(ge=-1, lt=2, multiple_of=0.25), -0.75),
    (pydantic.conint(gt=2**60, lt=2**63), 2**60 + 1),
    (Annotated[int | float, Field(ge=0, lt=1)], 0.5),
    (Annotated[int | float | None, Field(gt=0, le=9, multiple_of=2)], 8),
    (set[str], ["apple", "pear", "", "é"]),
    (set[Colour], ["blue", "red"]),
    (set[date], ["2024-01-01", "2024-01-02"]),
    (set[Dog], [{"name": "Rex"}, {"name": "Fido"}]),
    (frozenset[tuple[int, int]], [[1, 2], [2, 1]]),
    (pydantic.conset(float | None, min_length=2, max_length=3), [1.5, None, 15.25]),
    (pydantic.conset(pydantic.constr(min_length=1, max_length=2), min_length=3), ["a", "ab", "b"]),
    (dict[Colour, int], {"blue": 1}),
    (dict[Size, bool], {"1": True, "2": False}),
    (Annotated[dict[Colour, int], Field(min_length=1, max_length=1)], {"red": 1}),
    (dict[pydantic.UUID4, None], {"0f8fad5b-d9cb-469f-a165-70867728950e": None}),
    (dict[pydantic.constr(pattern="^k[0-9]$"), int], {"k1": 1, "k2": 2}),
]


@pytest.mark.parametrize(("kind", "value"), TYPES)
def test_pydantic_accepts_what_the_grammar_of_its_schema_allows(kind, value):
    model = pydantic.create_model("Answer", v=(kind, ...), __config__={"extra": "forbid"})
    grammar = grammar_of(model.model_json_schema())
    assert allows(grammar, json.dumps({"v": value}, ensure_ascii=False))
    for seed in range(8):
        model.model_validate_json(walk(grammar, seed))


# Each schema, with values that it allows and values that it does not. Most are in the manner of zod 3 or 4.
SCHEMAS = [
    (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, [0, 2**53 - 1], [2**53, 1.5]),
    (INTEGER | {"enum": [1.0, 2**53 + 1, "a"]}, [1, 2**53 + 1], [2**53, "a"]),
    ({"type": "number", "exclusiveMinimum": -2.5, "exclusiveMaximum": 0}, [-2.49, -0.001], [-2.5, 0, -0.0]),
    (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.org$"}, ["a.b@c.org"], [".a@c.org"]),
    (STRING | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, ["a1"], ["A"]),
    (STRING | {"format": "time", "pattern": r"^[01]\d:[0-5]\d$"}, ["12:30"], ["12:30:00Z"]),
    (STRING | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,6}$"}, ["aB1c"], ["ab1c", "aB1"]),
    (STRING | {"allOf": [{"pattern": r"^a\..*"}, {"pattern": ".*1$"}]}, ['a."1'], ["ab1", "a.2"]),
    (STRING | {"pattern": r"(?x) ^ \[ [^]]{,2} \] $  # In brackets."}, ["[]", "[ab]"], ["[]]", "[abc]"]),
    ({"type": "array", "items": {"anyOf": [{"not": {}}, NULL]}}, [[None]], [[1]]),
    (unique({"enum": [1, True, "a"]}, minItems=2), [["a", 1], [1, True, "a"]], [[1], [1, 1]]),
    (unique({"anyOf": [{"const": "a1"}, STRING | {"pattern": "^[a1]{1,2}$"}]}), [["a1", "a"]], [["a1", "a1"]]),
    (unique(INTEGER), [[10, 2, -33]], [[10, 10]]),
    (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NULL, "required": ["a"]},
        [{"a": None}, {"a": None, "b": None}],
        [{}, {"a": None, "c": None}],
    ),
    (
        {"oneOf": [closed(a=closed(tag={"const": tag})) for tag in "xy"] + [STRING]},
        [{"a": {"tag": "y"}}, "z"],
        [{"a": {"tag": "z"}}],
    ),
    (
        closed(a=NULL, b=NULL) | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": None}, {"b": None}],
        [{}, {"a": None, "b": None}],
    ),
    (
        {"$id": "https://example.com/a", "$ref": "b#/$defs/c", "$defs": {"b": {"$id": "b", "$defs": {"c": NULL}}}},
        [None],
        [1],
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS)
def test_a_schema_holds_and_allows_what_is_valid(schema, good, bad):
    grammar, validator = grammar_of(schema), jsonschema.Draft202012Validator(schema)
    assert [value for value in good + bad if allows(grammar, json.dumps(value))] == good
    for seed in range(8):
        validator.validate(json.loads(walk(grammar, seed)))


ANYTHING = {"type": ["string", "number", "integer", "boolean", "array", "null"]}
DEFAULTED = {"type": "object", "properties": {"tag": {"const": "a", "default": "a"}}}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": [closed(a=NULL), {"anyOf": [closed(b=NULL), closed(c=NULL)]}]}, {"a": None, "c": None}, {"a": None}),
        ({"anyOf": [DEFAULTED, closed(tag={"const": "b"})]}, {"tag": "a"}, {}),
        ({"anyOf": [{"not": {"$ref": "#/$defs/any"}}, NULL], "$defs": {"any": ANYTHING}}, None, 1),
        (STRING | {"nullable": True}, None, 1),
        ({"type": "array", "items": [STRING], "additionalItems": False}, ["a"], ["a", "b"]),
        (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        (STRING | {"pattern": DECIMAL}, "12.5", "12 apples"),
        (STRING | {"format": "zoneinfo"}, "Europe/Lisbon", "Lisbon"),
    ],
)
def test_a_schema_is_read_as_the_library_that_wrote_it_means(schema, good, bad):
    grammar = grammar_of(schema)
    assert (allows(grammar, json.dumps(good)), allows(grammar, json.dumps(bad))) == (True, False)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {"const": 1}}, "`not` at #/properties/v cannot be enforced"),
        ({"contains": NULL}, "`contains` at #/properties/v"),
        ({"minimum": "1"}, "`minimum` at #/properties/v is malformed"),
        ({"pattern": r"(a)\1"}, "`pattern` .* has a backreference"),
        ({"pattern": "[z-a]"}, "`pattern` .* is not a valid regular expression"),
        ({"format": "colour"}, "`format` .* is 'colour', which is not known"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "`oneOf` .* may match the same value"),
        (unique(STRING, minItems=65), "`uniqueItems` .* for 65 such items"),
        ({"$ref": "other.json"}, "points at no schema within this one"),
        (wide_schema(200, required=False) | {"maxProperties": 100}, "`maxProperties` .* among 200 optional keys"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "allows no value at #/properties/v$"),
        ({"$ref": "#"}, "allows no value"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(schema, cause):
    with pytest.raises(InvalidRequestError, match=f"^structured_outputs: the schema .*{cause}"):
        grammar_of(closed(v=schema))


@pytest.fixture(scope="module")
def many_words():
    """A vocabulary with long tokens, each of which a mask must follow through the lexer."""
    rng, letters = random.Random(0), "abcdefghijklmnopqrstuvwxyz./:"
    words = ("".join(rng.choices(letters, k=rng.randint(2, 40))) for _ in range(10_000))
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return LLTokenizer(tokenizer.to_str(), eos_token=len(tokens))


@pytest.mark.parametrize("keywords", [{}, {"maxLength": 50}, {"format": "uri", "maxLength": 2083}])
def test_a_set_of_strings_does_not_exhaust_the_lexer(many_words, keywords):
    matcher = LLMatcher(many_words, grammar_of(unique(STRING | keywords)), log_level=0)
    for token in many_words.tokenize_str('["http://a.org", "urn:b"]'):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


def test_an_added_token_beyond_the_models_vocabulary_is_never_written(tmp_path):
    grammars = Grammars(checkpoint_with(tmp_path, added=["beyond"]), vocab_size=258)
    matcher = grammars.matcher(bundle(Structure(json_object=True).to_lark()))
    tokens = grammars.tokenizer.tokenize_str('{"beyond": 1}')
    assert max(tokens) < grammars.tokenizer.vocab_size == 258
    assert matcher.consume_tokens(tokens)
    assert matcher.is_accepting()
