"""Tool calls and reasoning, in every format, with no model."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden import InvalidRequestError
from ekiden.core.constraints import bundle
from ekiden.core.grammars import Grammars
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, ToolChoice, Turn
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.formats import DEFAULT_FORMAT, FORMATS
from ekiden.router.chat.grammar import AnswerGrammar
from ekiden.router.chat.splitter import Expectation, PackedTool, Stage
from tests.checkpoints import EOS
from tests.tool_calls import VOCAB, checkpoint_with, split

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [Tool(name="get_weather", parameters=SCHEMA, strict=True), Tool(name="now")]
CALL = "get_weather", {"city": "12", "unit": "C", "days": 3, "flags": [True]}
BEGIN, END, SEP = (f"<\uff5ctool\u2581{name}\uff5c>" for name in ("call%s\u2581begin", "call%s\u2581end", "sep"))
DSML = "\uff5cDSML\uff5c"
ARGUMENTS = '{"city": "12", "unit": "C", "days": 3, "flags": [true]}'
OBJECT = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
PAIRS = {"city": "12", "unit": "C", "days": "3", "flags": "[true]"}.items()
# As each family's own chat template writes it.
WRITTEN = {
    "Qwen": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "Qwen3-Coder and Nemotron 3": "<tool_call>\n<function=get_weather>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in PAIRS)
    + "</function>\n</tool_call>",
    "GLM 4.5": "<tool_call>get_weather\n"
    + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in PAIRS)
    + "</tool_call>",
    "GLM 5": "<tool_call>get_weather"
    + "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in PAIRS)
    + "</tool_call>",
    "DeepSeek-V3": f"{BEGIN % 's'}{BEGIN % ''}function{SEP}get_weather\n```json\n{ARGUMENTS}\n```{END % ''}{END % 's'}",
    "DeepSeek-V3.1": f"{BEGIN % 's'}{BEGIN % ''}get_weather{SEP}{ARGUMENTS}{END % ''}{END % 's'}",
    "DeepSeek-V3.2": f'<{DSML}function_calls>\n<{DSML}invoke name="get_weather">\n'
    + "".join(
        f'<{DSML}parameter name="{key}" string="{str(key in ("city", "unit")).lower()}">{value}</{DSML}parameter>\n'
        for key, value in PAIRS
    )
    + f"</{DSML}invoke>\n</{DSML}function_calls>",
    "MiniMax-M2": '<minimax:tool_call>\n<invoke name="get_weather">\n'
    + "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in PAIRS)
    + "</invoke>\n</minimax:tool_call>",
    "Kimi K2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "Gemma 4": '<|tool_call>call:get_weather{city:<|"|>12<|"|>,days:3,flags:[true],unit:<|"|>C<|"|>}<tool_call|>',
    "Nemotron 2": f"<TOOLCALL>[{OBJECT}]</TOOLCALL>",
    "Mixtral": f"[TOOL_CALLS] [{OBJECT}]",
    "Llama 3": OBJECT.replace("arguments", "parameters"),
}


def expectation(form=DEFAULT_FORMAT, stage=Stage.UNDECIDED, **choice):
    return Expectation(stage, form, list(map(PackedTool.of, TOOLS)), ToolChoice(**choice))


@pytest.mark.parametrize("name", FORMATS)
def test_each_familys_calls_are_read_and_written(name):
    form = FORMATS[name]
    assert form.write([CALL]) == WRITTEN[name]
    answer = f"<think>\nSo.\n</think>\n\n{'' if form.is_bare else 'Wait. '}{WRITTEN[name]}\n"
    wanted = "So.", "" if form.is_bare else "Wait.", [CALL]
    assert split(expectation(form), answer) == split(expectation(form), *answer) == wanted


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.separator is not None])
@settings(max_examples=30)
@given(st.lists(st.text(' \n"{}<>\\aé', max_size=12), min_size=1, max_size=3))
def test_any_text_survives_as_an_argument_of_several_calls(name, cities):
    calls = [*(("get_weather", {"city": city, "days": None}) for city in cities), ("now", {})]
    text = FORMATS[name].write(calls)
    assert split(expectation(FORMATS[name]), text) == ("", "", calls)
    _, rest, first = split(expectation(FORMATS[name], parallel=False), text)
    assert (first, text.endswith(rest), "now" in rest) == (calls[:1], True, True)


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        (" a <b> <think>", ("", " a <b> <think>", [])),
        ("<thin", ("", "<thin", [])),
        ("<think>cut short", ("cut short", "", [])),
        ("a\n<tool_call>\n{not JSON}</tool_call>", ("", "a\n<tool_call>\n{not JSON}</tool_call>", [])),
        ('<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}', ("", None, [])),
        ('<tool_call>{"arguments": "{}", "name": "now"}', ("", "", [("now", {})])),
        ('a<tool_call>{"name": "now"}</tool_call> b', ("", "a\nb", [("now", {})])),
        ('<tool_call>{"name": "now"}</tool_call><tool_call>{"na', ("", '<tool_call>{"na', [("now", {})])),
        ('<think><tool_call>{"name": "now"}</think>', ('<tool_call>{"name": "now"}', "", [])),
    ],
)
def test_what_is_no_whole_call_stays_text(answer, wanted):
    reasoning, content, calls = wanted
    assert split(expectation(), *answer) == (reasoning, answer if content is None else content, calls)


@pytest.mark.parametrize("answer", ['{"a": 1}', '{"name": "Ada"}', 'so {"name": "now"}'])
def test_other_json_from_llama_is_content(answer):
    assert split(expectation(FORMATS["Llama 3"]), *answer) == ("", answer, [])


@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([Stage.UNDECIDED, Stage.REASONING, Stage.CONTENT]),
    st.lists(st.sampled_from(["<think>", "</think>", "\n", " ", "a", "<", "{", "<tool_call>", *WRITTEN.values()])),
)
def test_how_the_text_is_cut_changes_nothing(name, stage, pieces):
    expected, text = expectation(FORMATS[name], stage), "".join(pieces)
    assert split(expected, text) == split(expected, *pieces) == split(expected, *text)


@pytest.mark.parametrize("name", ["Qwen", "GLM 5"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}, "required": ["a", "unlisted"]},
        {
            "properties": {"a": {"type": "integer", "maximum": 2**63 - 1}, "b": {"$ref": "#/properties/a"}},
            "required": ["a"],
        },
        {
            "properties": {"a": {"type": "king", "items": 7, "enum": []}, "b": False},
            "required": ["a", 5],
            "anyOf": [{}],
        },
        {
            "$ref": "#/$defs/A",
            "$defs": {"A": {"properties": {"a": {"const": 1}, "b": {"$ref": "#"}}, "required": ["a"]}},
        },
    ],
)
def test_any_schema_of_a_tool_that_is_not_strict_makes_a_grammar(tmp_path, name, schema):
    tools = [PackedTool.of(Tool(name="f", parameters=schema))]
    source = AnswerGrammar({}).write(Expectation(Stage.CONTENT, FORMATS[name], tools, ToolChoice("required")))
    grammars = Grammars(checkpoint_with(tmp_path), VOCAB)
    empty = grammars.tokenizer.tokenize_str(FORMATS[name].write([("f", {})]))
    assert grammars.matcher(bundle(source)).validate_tokens(empty) < len(empty)


def test_a_schema_cannot_blow_its_grammar_up():
    wide = {f"key{at}": {"items": {"anyOf": [{"$ref": "#/$defs/big"}, {"const": at}]}} for at in range(2000)}
    tool = Tool(name="f", parameters={"properties": wide, "$defs": {"big": {"const": "a" * 10**5}}}, strict=True)
    with pytest.raises(InvalidRequestError, match="tools: must make a grammar of at most"):
        AnswerGrammar({}).write(Expectation(Stage.CONTENT, FORMATS["GLM 5"], [PackedTool.of(tool)]))


HISTORY = [
    Turn("user", ["Weather?"]),
    Turn("assistant", [], calls=[ToolCall("x", *CALL), ToolCall("y", "now", {})]),
    Turn("tool", ["sun<|end|>"], answers="x"),
    Turn("tool", ["noon"], answers="y"),
]


def test_a_template_without_tools_has_them_told_in_text(tmp_path):
    tokenizer = Tokenizer(checkpoint_with(tmp_path))
    ids = Dialect(tokenizer).encode(Conversation(HISTORY, tools=TOOLS), 9999)
    system, _, assistant, results, _ = tokenizer.decode(ids).split("<|start|>")[1:]
    assert system.startswith("system\nYou can call") and json.dumps(SCHEMA) in system  # noqa: PT018
    assert assistant.startswith(f"assistant\n{WRITTEN['Qwen']}\n<tool_call>")
    assert results.startswith("user\n<tool_response>\nsun<|end|>\n</tool_response>\n<tool_response>\nnoon")
    assert ids.count(EOS) == 4


def test_a_templates_own_format_is_found_and_ids_change_no_prompt(tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{{ m.name }}"
        "{% for c in m.tool_calls %}{{ '[TOOL_CALLS] [' if loop.first else ', ' }}"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments + "" }}, "id": "{{ c.id }}"}'
        "{% endfor %}{% endfor %}"
    )
    tokenizer = Tokenizer(checkpoint_with(tmp_path, template, specials=["[TOOL_CALLS]"]))
    dialect = Dialect(tokenizer)
    assert (dialect.format, dialect.markup_ids) == (FORMATS["Mixtral"], {258})
    tools = [Tool(name="now", parameters={"properties": {"[TOOL_CALLS]": {"description": "[TOOL_CALLS]"}}})]
    ids = dialect.encode(Conversation(HISTORY, tools=tools), 9999)
    assert ids.count(258) == 1
    assert tokenizer.decode(ids).endswith('"id": "call00001"}sun<|end|>call00000get_weathernooncall00001now')
