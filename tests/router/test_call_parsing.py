"""Every well-formed call is returned with its schema's types, and all else that the model wrote stays text."""

import random
import time
from itertools import pairwise

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.router.chat.conversation import Tool, ToolChoice
from ekiden.router.chat.formats import DEFAULT_FORMAT, FORMATS
from ekiden.router.chat.splitter import Splitter
from tests.tool_calls import expect, split

TYPES = {"text": "string", "count": "integer", "ratio": "number", "flag": "boolean", "list": "array", "map": "object"}
TOOLS = [
    Tool(name="f", parameters={"properties": {key: {"type": kind} for key, kind in TYPES.items()}}),
    Tool(name="g"),
]
F, G = ("f", {"text": "1.10", "count": 2}), ("g", {})
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
unquoted_formats = pytest.mark.parametrize(
    "form", [form for form in FORMATS.values() if form.pair and not form.pair.before_json]
)


def malformed(form):
    """A call that breaks off inside its first value."""
    return form.write([("f", {"text": "lost|"})]).partition("|")[0]


def read(form, answer, prompt_end="", tools=TOOLS, **options):
    expected = expect(form, tools, prompt_end, **options)
    whole = split(expected, answer)
    assert whole == split(expected, *answer)
    return whole


@every_format
def test_prose_between_two_calls_loses_neither(form):
    answer = f"First.\n{form.write([F])}\nAnd then:\n{form.write([G])}\nDone."
    assert read(form, answer) == ("", "First.\nAnd then:\nDone.", [F, G])


@every_format
def test_a_malformed_call_stays_text_and_harms_no_later_one(form):
    assert read(form, f"{malformed(form)}\n{form.write([F])}") == ("", malformed(form), [F])


@pytest.mark.parametrize("name", ["Mixtral", "Nemotron 2", "DeepSeek-V3.1", "Kimi K2"])
def test_a_malformed_call_harms_no_other_of_its_list(name):
    answer = FORMATS[name].write([F, ("f", {"count": 7}), G]).replace("7", "seven")
    _, content, calls = read(FORMATS[name], answer)
    assert (calls, '{"count": seven}' in content) == ([F, G], True)


@every_format
@pytest.mark.parametrize(("prompt_end", "start"), [("", "<think>"), ("<think>", "")])
def test_a_call_ends_reasoning_that_is_never_closed(form, prompt_end, start):
    assert read(form, f"{start}\nSo.\n{form.write([F])}\nDone.", prompt_end) == ("So.", "Done.", [F])


@every_format
def test_a_call_in_reasoning_that_is_closed_or_cut_off_is_only_a_draft(form):
    draft = f"Maybe {form.write([F])} or not."
    assert read(form, f"{draft}\n</think>\n\n{form.write([G])}", "<think>") == (draft, "", [G])
    assert split(expect(form, TOOLS, "<think>"), draft, cut_off=True) == (draft, "", [])


@every_format
def test_the_reasonings_closing_within_a_whole_call_is_part_of_its_argument(form):
    call = ("f", {"text": "s.split('</think>')[1]"})
    assert read(form, f"So.\n{form.write([call])}\nDone.", "<think>") == ("So.", "Done.", [call])
    draft = f"Maybe {form.write([call])} or not."
    assert read(form, f"{draft}</think>Yes.\n{form.write([G])}\nDone.", "<think>") == (draft, "Yes.\nDone.", [G])
    assert read(form, f"{malformed(form)}</think>No.\n{form.write([F])}", "<think>") == (malformed(form), "No.", [F])


@pytest.mark.parametrize("form", [form for form in FORMATS.values() if form.pair])
@pytest.mark.parametrize("first", [{"text": "a.py"}, {"text": "long\n" * 20}, {"count": 3}, {"list": [1]}])
def test_an_argument_whose_closing_is_left_out_ends_where_the_next_begins(form, first):
    call, closing = ("f", first | {"flag": True}), form.pair.after.strip()
    answer = form.write([call]).replace(f"\n{closing}" if form.pair.after[0] == "\n" else closing, "", 1)
    assert read(form, answer) == ("", "", [call])


@unquoted_formats
@pytest.mark.parametrize("key", ["text", "count", "undeclared"])
def test_the_markup_of_any_other_argument_stays_in_a_value(form, key):
    call = ("f", {"count": 1, "text": f"a\n{form.pair.before}{key}{form.pair.between}b"})
    assert read(form, form.write([call])) == ("", "", [call])


@unquoted_formats
def test_prose_after_a_long_value_that_is_never_closed_stays_content(form):
    answer = form.write([("f", {"text": "a" * 70})]).replace(form.pair.after, "") + "\nAll done!"
    _, content, calls = read(form, answer)
    assert (content.endswith("\nAll done!"), calls) == (True, [("f", '{"text":"' + "a" * 70)])


@pytest.mark.parametrize("form", [FORMATS["GLM 4.5"], FORMATS["GLM 5"]])
def test_prose_about_the_markup_calls_no_tool(form):
    for answer in "Calls go between <tool_call> and </tool_call> tags.", "Write <tool_call>...</tool_call>.":
        assert read(form, answer) == ("", answer, [])
    assert split(expect(form, TOOLS), "Use a <tool_call> tag ", cut_off=True) == ("", "Use a <tool_call> tag ", [])
    assert read(form, form.write([("unknown", {"a": "b"})])) == ("", "", [("unknown", {"a": "b"})])


@every_format
def test_calls_beyond_the_one_allowed_stay_text(form):
    answer = f"{form.write([F])}\nAlso: {form.write([G])}"
    assert read(form, answer, choice=ToolChoice(parallel=False)) == ("", f"Also: {form.write([G])}", [F])


@every_format
def test_structured_content_is_never_searched_for_calls(form):
    content = f'{{"example": {orjson.dumps(form.write([G])).decode()}, "call": {{"name": "g", "parameters": {{}}}}}}'
    assert read(form, content, structured=True) == ("", content, [])
    assert read(form, form.write([F]), structured=True) == ("", "", [F])


@pytest.mark.parametrize(
    ("name", "answer", "content", "calls"),
    [
        ("Llama 3", '{"name": "g", "parameters": {}}; {"type": "function", "name": "g", "parameters": {}}', "", [G, G]),
        ("Qwen", '<tool_call>{"name": "g"}<tool_call>{"name": "g", "arguments": null}</tool_c', "", [G, G]),
        ("Kimi K2", FORMATS["Kimi K2"].write([G, G]).replace("functions.g:0", " g:0 ").replace(":1", ""), "", [G, G]),
        ("Qwen", '<tool_call>{"name": "f", "text": "beside its place"}</tool_call>', None, []),
        ("Qwen", '<tool_call>{"name": "f", "arguments": {"ratio": NaN}}</tool_call>', None, []),
    ],
)
def test_untidy_calls_are_read_unless_that_would_lose_something(name, answer, content, calls):
    assert read(FORMATS[name], answer) == ("", answer if content is None else content, calls)


@every_format
@pytest.mark.parametrize(
    "number", ["123456789012345678901234567890", "-9223372036854775809", "1e999", "0.1234567890123456789"]
)
def test_numbers_beyond_64_bits_keep_their_digits(form, number):
    (splitter := Splitter(expect(form, TOOLS))).add(form.write([("f", {"ratio": 7})]).replace("7", number))
    splitter.finish()
    assert splitter.calls[0].arguments == f'{{"ratio":{number}}}'


STRING, REF = {"type": "string"}, {"$ref": "#/$defs/string"}
DEFINITIONS = {
    "string": STRING, "alias": {"allOf": [REF]}, "a/b~c d": STRING, "list": {"anyOf": [STRING]},
    "anchored": {"$anchor": "here", **STRING}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]},
}  # fmt: skip


def tagged(tag, kind):
    return {"properties": {"tag": {"const": tag}, "v": {"type": kind}}}


def value_read(form, schema, text):
    tools = [Tool(name="f", parameters=schema | {"$defs": DEFINITIONS})]
    ((_, arguments),) = read(form, form.write([("f", {"tag": "b", "v": text})]), tools=tools)[2]
    return arguments["v"]


@unquoted_formats
@pytest.mark.parametrize(
    "schema",
    [
        *(
            {"properties": {"v": schema}}
            for schema in (
                {"allOf": [REF], "description": "As pydantic 1 writes it."},
                *({"$ref": f"#/$defs/{path}"} for path in ("alias", "a~1b~0c%20d", "list/anyOf/0", "loop")),
                {"$ref": "#here"},
                {"anyOf": [{"oneOf": [{"allOf": [REF]}, {"type": "null"}]}, {"type": "array"}]},
                {"type": ["string", "integer"]},
                {"type": ["string", "number"], "allOf": [STRING]},
                {"enum": ["1.10", 2.5]},
                {"allOf": [{"const": "1.10"}]},
                {"pattern": "^[0-9.]+$"},
            )
        ),
        {"additionalProperties": REF},
        {"patternProperties": {"^(a+)+$": {"type": "number"}, "^v": REF}, "additionalProperties": {"type": "number"}},
        {"allOf": [{"properties": {"tag": STRING}}, {"properties": {"v": STRING}}]},
        {"oneOf": [tagged("a", "number"), tagged("b", "string")]},
    ],
)
def test_a_string_that_looks_like_a_number_stays_a_string(form, schema):
    assert value_read(form, schema, "1.10") == "1.10"


@unquoted_formats
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "12", 12),
        ({"anyOf": [REF, {"enum": [12]}]}, "12", 12),
        ({"anyOf": [REF, {"type": "null"}]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_other_values_have_their_schemas_types(form, schema, text, value):
    assert repr(value_read(form, {"properties": {"v": schema}}, text)) == repr(value)


WORDS = "a", "é", " ", "\n", '"', "\\", "{", "]", "<", ">", "1.10", "null", "<tool_call>", "</tool_call>"
texts = st.lists(st.sampled_from(WORDS), max_size=5).map("".join)
nested = st.lists(st.sampled_from([*WORDS, "</parameter>", "</arg_value>", "<arg_key>", None, 1.5]), max_size=3)
VALUES = {
    "text": texts, "count": st.integers(-(2**63), 2**63), "ratio": st.floats(allow_nan=False, allow_infinity=False),
    "flag": st.booleans(), "list": nested, "map": st.fixed_dictionaries({"name": st.just("g"), "arguments": nested}),
}  # fmt: skip
calls = st.lists(
    st.tuples(st.just("f"), st.fixed_dictionaries({}, optional=VALUES)) | st.just(G), min_size=1, max_size=3
)
prose = st.sampled_from(["So.", "a < b", "Use {x}, or\n[y].", '{"name": "Ada"}', "</tool_call>", "<think"])


@every_format
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(calls | prose | st.none(), max_size=6), st.sampled_from(["", "<think>Hm.</think>"]), st.randoms())
def test_calls_that_are_written_among_prose_and_junk_are_read_back(form, parts, reasoning, rng):
    written, wanted_text, wanted_calls = [], [], []
    for part in parts:
        if isinstance(part, list):
            wanted_calls += part
            written += [form.write([call]) for call in part] if form.is_bare else [form.write(part)]
        else:
            written.append(part or f"{form.opener}?!")
            wanted_text += written[-1].split()
    answer = reasoning + "\n".join(written)
    cuts = sorted(rng.randint(0, len(answer)) for _ in range(8))
    pieces = [answer[start:end] for start, end in pairwise([0, *cuts, len(answer)])]
    thought, content, found = split(expect(form, TOOLS), *pieces)
    assert (thought, content.split(), found) == (reasoning and "Hm.", wanted_text, wanted_calls)


@every_format
def test_how_any_mix_of_markup_is_cut_changes_nothing(form):
    call, rng = form.write([F]), random.Random(0)
    pieces = "<think>", "</think>", "\n", " ", "\xa0", "a", "<", "{", form.opener, call, call[:-9], call[9:]
    for _ in range(300):
        answer = "".join(rng.choices(pieces, k=rng.randrange(8)))
        read(form, answer, rng.choice(["", "<think>", "</think>"]), structured=rng.random() < 0.2)


# Those two are read by the same code as DeepSeek's.
@pytest.mark.parametrize("form", [form for name, form in FORMATS.items() if name not in ("MiniMax-M2", "Kimi K2")])
def test_a_model_that_repeats_a_broken_call_costs_linear_time(form):
    def seconds(repeats):
        start = time.process_time()
        assert split(expect(form, TOOLS), f"{malformed(form)}\n" * repeats + form.write([F]))[2] == [F]
        return time.process_time() - start

    assert seconds(16_000) < 30 * seconds(2_000)


@pytest.mark.parametrize("start", ["", "a", "<think>", "<think><tool_call>", "<tool_call>"])
def test_a_model_that_writes_only_space_costs_linear_time(start):
    began = time.process_time()
    split(expect(DEFAULT_FORMAT, TOOLS), start, *[" " * 8] * 50_000)
    assert time.process_time() - began < 2
