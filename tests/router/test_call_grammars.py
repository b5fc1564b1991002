"""Whatever a grammar lets a model write is read as valid calls, and what is valid can be written."""

import json
import random
from functools import cache, lru_cache

import jsonschema
import numpy as np
import orjson
import pytest

from ekiden import InvalidRequestError
from ekiden.core.constraints import Structure, bundle
from ekiden.core.grammars import Grammars
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Tool, ToolChoice
from ekiden.router.chat.formats import FORMATS, GEMMA_QUOTE, KIMI_FORMAT
from ekiden.router.chat.grammar import AnswerGrammar
from tests.checkpoints import EOS
from tests.tool_calls import VOCAB, checkpoint_with, expect, split

REQUIRED = ToolChoice("required")
TOKENS = "<tool_call>", "</tool_call>", "<think>", "</think>", "<arg_key>", "</arg_value>", FORMATS["DeepSeek-V3"].first
TOKENS += "<minimax:tool_call>", "</minimax:tool_call>", *filter(None, KIMI_FORMAT.markup)
TOKENS += "<|tool_call>", "<tool_call|>", GEMMA_QUOTE
DSML = "\uff5cDSML\uff5c"
# What a model might write to slip out of a value, or to have it read as another type.
TRAPS = (
    "null", "None", "True", "12", " 7 ", "1.5", "[1]", "{}", '"', "\n", " ", "<think>", "</think>", "<tool_call>",
    "</parameter>", "\n</parameter>\n", "<parameter=v>\n", "</arg_value>", "<arg_key>v</arg_key>", "</tool_call>",
    f"</{DSML}parameter>", f"<{DSML}", '" string="false">', GEMMA_QUOTE,
)  # fmt: skip
STRING, NULL = {"type": "string"}, {"type": "null"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
unquoted_formats = pytest.mark.parametrize("form", [form for form in FORMATS.values() if form.pair])


class Model:
    """A tokenizer of single bytes, and the real llguidance."""

    def __init__(self, checkpoint):
        self.grammars, self.tokenizer = Grammars(checkpoint, VOCAB), Tokenizer(checkpoint)
        is_special = self.grammars.tokenizer.is_special_token
        self._by_id = {text: id_ for text, id_ in self.tokenizer.added_tokens.items() if is_special(id_)}
        self._encode, self._compile = cache(self.tokenizer.encode_markup), lru_cache(4)(self.grammars.matcher)

    def matcher(self, grammar):
        return self._compile(grammar).deep_copy()

    def grammar(self, expected, structure=None):
        content = {"content": structure.to_lark()} if structure else {}
        return bundle(AnswerGrammar(self._by_id).write(expected), **content)

    def spellings(self, text):
        """With its markup as tokens, and letter by letter."""
        return self._encode(text), [token for letter in text for token in self._encode(letter)]

    def can_write(self, grammar, text):
        matchers = ((self.matcher(grammar), tokens) for tokens in self.spellings(text))
        return any(matcher.consume_tokens(tokens) and matcher.is_accepting() for matcher, tokens in matchers)

    def walk(self, grammar, seed, phrases):
        """A random answer that the grammar allows."""
        matcher, rng, tokens = self.matcher(grammar), random.Random(seed), []
        spellings = [spelling for phrase in phrases for spelling in self.spellings(phrase)]
        while True:
            assert len(tokens) < 20_000
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (matcher.get_error(), self.tokenizer.decode(tokens))
            more = [rng.choice(np.flatnonzero(mask).tolist())]
            if more == [EOS] or (mask[EOS] and rng.random() < 0.2):
                return self.tokenizer.decode(tokens)
            if mask.sum() > 3 and rng.random() < 0.7:  # Free text would never end by chance.
                tries = rng.sample(spellings, 8)
                more = next((tokens for tokens in tries if matcher.validate_tokens(tokens) == len(tokens)), more)
            assert matcher.consume_tokens(more)
            tokens += more


@pytest.fixture(scope="module", params=[(), TOKENS], ids=["as text", "as tokens"])
def model(request, tmp_path_factory):
    # DeepSeek's token is in the middle of its markup. llguidance takes it for text, unless it is marked as special.
    dsml = {"specials": [DSML], "added": request.param} if request.param else {"added": [DSML]}
    return Model(checkpoint_with(tmp_path_factory.mktemp("markup"), **dsml))


def strict(schema):
    return [Tool(name="f", parameters=schema, strict=True)]


def of_value(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}


def assert_valid(calls, schema, answer):
    for _, arguments in calls:
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        assert validator.is_valid(json.loads(orjson.dumps(arguments))), answer


def tagged(tag, schema):
    return {"properties": {"tag": {"const": tag}, "v": schema}, "required": ["tag", "v"]}


# Each schema of a value, with some that it allows and some that it does not.
VALUES = [
    ({"anyOf": [{"type": "string", "enum": ["red"]}, NULL]}, ["red", None], ["purple"]),
    ({"type": ["string", "null"], "enum": ["red", None]}, ["red", None], ["purple"]),
    ({"enum": ["None", "1", "a", "a\nb", 2, None]}, ["None", "1", "a", "a\nb", 2, None], ["b", 3]),
    ({"oneOf": [{"const": "a"}, {"const": "b"}, DIGIT]}, ["a", "b", 3], ["c", 10]),
    ({"allOf": [{"enum": ["a", "bb", "c"]}, {"enum": ["bb", "c"]}], "minLength": 2}, ["bb"], ["a", "c"]),
    ({"anyOf": [STRING, DIGIT, {"type": "array", "items": DIGIT}]}, ["a", "12a", "", 3, [1]], [12, [10]]),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 5}, ["é\n", "nul", None], ["a", "abcdef"]),
    ({"type": "string", "pattern": r"^\d{2}/[a-c]$"}, ["12/a"], ["12/a\nb", "x12/a"]),
    ({"type": "string", "pattern": "^a|b[|$]|(^c|^d)e$", "maxLength": 4}, ["ax", "xb$x", "de"], ["xa", "dex"]),
    ({"type": "array", "items": STRING, "maxItems": 2}, [["</parameter>"]], [[1], ["", "", ""]]),
    ({"type": "array", "items": {"$ref": "#/properties/v"}, "maxItems": 1}, [[[[]]]], [[1]]),
    ({"type": "array", "items": {"enum": ["a", 1]}, "uniqueItems": True}, [[1, "a"]], [[1, 1]]),
    ({"type": "string", "allOf": [{"pattern": "^[a-z]*$"}, {"pattern": "^(?!b)[ab][0-9]*$"}]}, ["a"], ["b", "a1"]),
    ({}, ["a", '"a"', 1.5, {"a": None}], []),
]
FORMATTED = {
    "date": (["2024-02-29", "1999-12-31"], ["2024-04-31", "24-01-01"]),
    "time": (["23:59:01.5+01:00"], ["24:00:00Z", "12:00:00"]),
    "date-time": (["2024-01-31T10:00:00Z"], ["2024-01-31"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT5M", "P2W"], ["P", "P1H"]),
    "email": (["a.b+c@example.com"], ["a@", "a..b@example.com"]),
    "hostname": (["a-1.example.com"], ["-a.com"]),
    "ipv4": (["192.0.2.255"], ["192.0.2.256"]),
    "ipv6": (["::", "2001:db8::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "uri": (["https://me@example.com:80/a%20b?c=d#e", "urn:a:b"], ["example.com", "http://a b"]),
}
SCHEMAS = [
    *((of_value(schema), [{"v": v} for v in good], [{"v": v} for v in bad]) for schema, good, bad in VALUES),
    (
        {"properties": {"v": {"enum": ["red"]}, "w": False}, "additionalProperties": False},
        [{}, {"v": "red"}],
        [{"v": "purple"}, {"w": 1}],
    ),
    (
        {"allOf": [{"$ref": "#/$defs/a"}, {"required": ["v"]}], "$defs": {"a": {"properties": {"v": DIGIT}}}},
        [{"v": 1}],
        [{}, {"v": "a"}],
    ),
    (
        {"oneOf": [tagged("a", DIGIT), tagged("b", {"type": "string", "maxLength": 2})]},
        [{"tag": "a", "v": 1}, {"tag": "b", "v": "x"}],
        [{"tag": "a", "v": "x"}, {"tag": "b"}],
    ),
    (
        {"properties": {"v": DIGIT, "w": STRING}, "minProperties": 1, "maxProperties": 1},
        [{"v": 1}, {"w": "1"}],
        [{}, {"v": 1, "w": "a"}],
    ),
    (
        {"properties": {"v": DIGIT}, "patternProperties": {"^w": NULL}, "additionalProperties": STRING},
        [{"v": 1, "w1": None, "vv": "12"}],
        [{"v": "a"}, {"w1": "a"}],
    ),
]


@pytest.mark.parametrize(
    "form", [FORMATS["Qwen"], FORMATS["Gemma 4"], *(form for form in FORMATS.values() if form.pair)]
)
@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS)
def test_a_strict_schema_holds_and_allows_what_is_valid(model, form, schema, good, bad):
    expected = expect(form, strict(schema), "</think>", REQUIRED)
    grammar = model.grammar(expected)
    for arguments in good + bad:
        answer = form.write([("f", arguments)])
        assert model.can_write(grammar, answer) == (arguments in good), answer
        assert arguments in bad or split(expected, answer) == ("", "", [("f", arguments)])
    for seed in range(4):
        _, content, calls = split(expected, answer := model.walk(grammar, seed, [*TRAPS, "}", "]", form.after]))
        assert (bool(calls), content) == (True, ""), answer
        assert_valid(calls, schema, answer)


@unquoted_formats
@pytest.mark.parametrize("types", ["string", ["string", "null", "array"]])
def test_a_string_can_end_far_below_its_max_length(model, form, types):
    tools = strict(of_value({"type": types, "maxLength": 100_000}))
    grammar = model.grammar(expect(form, tools, "</think>", REQUIRED))
    matcher = model.grammars.matcher(grammar)
    for token in model.spellings(form.write([("f", {"v": "a <b>\n"})]))[0]:
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


@pytest.mark.parametrize("name", FORMATTED)
def test_a_strings_format_holds_without_quotes(model, name):
    form, (good, bad) = FORMATS["Qwen3-Coder and Nemotron 3"], FORMATTED[name]
    grammar = model.grammar(expect(form, strict(of_value(STRING | {"format": name})), "</think>", REQUIRED))
    assert [text for text in good + bad if model.can_write(grammar, form.write([("f", {"v": text})]))] == good


@unquoted_formats
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (of_value(STRING | {"pattern": "(?<!x)y"}), "pattern"),
        (of_value(STRING | {"format": "colour"}), "format"),
        (of_value(STRING | {"not": {"const": "a"}}), "not"),
        (of_value(STRING | {"maxLength": "2"}), "maxLength"),
        (of_value({"oneOf": [STRING, {"const": "a"}]}), "oneOf"),
        (of_value({"$ref": "#/nowhere"}), r"\$ref"),
        (of_value({"type": "array", "prefixItems": [{}], "uniqueItems": True}), "uniqueItems"),
        (of_value({"enum": [f"</parameter></arg_value></{DSML}parameter>"]}), "`required` at # has 'v'"),
        ({"required": ["a>b"]}, "`required` at # has 'a>b'"),
        ({"properties": {"a>b": STRING}, "additionalProperties": False, "minProperties": 1}, "minProperties"),
        ({"properties": {"v": STRING}, "dependentRequired": {"v": ["w"]}}, "dependentRequired"),
        ({"properties": {"v": STRING}, "oneOf": [{"required": ["v"]}, {}]}, "oneOf"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 40}, "too many branches"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name_if_strict(model, form, schema, keyword):
    with pytest.raises(InvalidRequestError, match=keyword):
        model.grammars.matcher(model.grammar(expect(form, strict(schema), choice=REQUIRED)))
    lax = expect(form, [Tool(name="f", parameters=schema)], "</think>", REQUIRED)
    assert split(lax, model.walk(model.grammar(lax), 0, [*TRAPS, "]"]))[2]


MIXED = {
    "properties": {"text": STRING, "v": {"$ref": "#/$defs/unit"}, "list": {"type": "array", "items": STRING}},
    "required": ["text", "v"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
GOOD, BAD = ("f", {"text": "a", "v": "C"}), ("f", {"v": "purple"})


@every_format
@pytest.mark.parametrize("mode", ["required", "auto"])
def test_no_spelling_of_markup_gets_an_invalid_call_past_the_grammar(model, form, mode):
    bad, called = form.write([BAD]), 0
    phrases = [*TRAPS, "]", form.opener, bad, f" {bad}", "".join(bad.split()), form.write([GOOD])]
    phrases += [form.opener] * 2  # So that prose often leads to a call.
    for seed in range(18):
        expected = expect(form, strict(MIXED), ["", "<think>", "</think>"][seed % 3], ToolChoice(mode))
        _, content, calls = split(expected, answer := model.walk(model.grammar(expected), seed, phrases))
        assert mode == "auto" or (calls and not content), answer
        assert_valid(calls, MIXED, answer)
        called += bool(calls)
        for end in random.Random(seed).choices(range(len(answer) + 1), k=20):  # As a stop string may end it.
            assert_valid(split(expected, answer[:end])[2], MIXED, answer[:end])
    assert called


@every_format
def test_prose_may_stand_alone_or_before_a_strict_call(model, form):
    expected = expect(form, strict(MIXED))
    grammar, call = model.grammar(expected), form.write([GOOD])
    for answer in "", 'So {"name": "Ada"}', call, f"So.\n{call}", f"<think>Hm.</think>\n\n{call}":
        assert model.can_write(grammar, answer), answer
        assert split(expected, answer)[2] == [GOOD] * (call in answer)
    for lead in "", " ", "So. ":
        assert not model.can_write(grammar, lead + form.write([BAD]))


@every_format
@pytest.mark.parametrize("prompt_end", ["", "<think>", "</think>"])
def test_an_answer_is_structured_content_or_valid_calls(model, form, prompt_end):
    expected = expect(form, strict(MIXED), prompt_end, structured=True)
    grammar = model.grammar(expected, Structure(json_object=True))
    lead = "Hm.</think>\n\n" if prompt_end == "<think>" else ""
    for answer in '{"name": "Ada"}', '{"name": "f"}', form.write([GOOD]):
        assert model.can_write(grammar, lead + answer), answer
    assert not model.can_write(grammar, lead + form.write([BAD]))
    for seed in range(8):
        answer = model.walk(grammar, seed, [*TRAPS, "}", "]", form.write([BAD]), form.write([GOOD])])
        _, content, calls = split(expected, answer)
        assert not content if calls else isinstance(json.loads(content), dict), answer
        assert_valid(calls, MIXED, answer)


@pytest.mark.parametrize("prompt_end", ["", "<think>"])
def test_structured_content_follows_the_reasoning(model, prompt_end):
    expected = expect(None, [], prompt_end)
    for seed in range(8):
        _, content, _ = split(expected, model.walk(model.grammar(expected, Structure(json=MIXED)), seed, [*TRAPS, "]"]))
        jsonschema.validate(json.loads(content), MIXED)


@pytest.mark.parametrize("name", ["f", "f:1", "functions.f"])
def test_kimi_numbers_its_own_calls_whatever_their_names(model, name):
    tools = [Tool(name=name) for name in ("f", "f:1", "functions.f")]
    expected = expect(KIMI_FORMAT, tools, "</think>", REQUIRED)
    grammar, answer = model.grammar(expected), KIMI_FORMAT.write([(name, {})] * 2).replace(":0<", ":107<")
    assert model.can_write(grammar, answer)
    assert split(expected, answer) == ("", "", [(name, {})] * 2)
    assert not model.can_write(grammar, answer.replace(":107<", ":<"))


@pytest.mark.parametrize("mode", ["required", "auto"])
@pytest.mark.parametrize(
    ("prompt_end", "start", "reasoning"), [("", "\n<think>Hm.</think>", "Hm."), ("</think>", "", "")]
)
def test_glm_may_begin_with_its_line_break(model, mode, prompt_end, start, reasoning):
    form = FORMATS["GLM 4.5"]
    expected = expect(form, strict(MIXED), prompt_end, ToolChoice(mode), lead="\n")
    grammar, answer = model.grammar(expected), f"{start}\n{form.write([GOOD])}"
    assert model.can_write(grammar, answer)
    assert split(expected, answer) == (reasoning, "", [GOOD])
    for seed in range(4):
        _, content, calls = split(expected, answer := model.walk(grammar, seed, [*TRAPS, "]", form.write([BAD])]))
        assert mode == "auto" or (calls and not content), answer
        assert_valid(calls, MIXED, answer)
