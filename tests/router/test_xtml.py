"""Kimi K3's format: its prompts, its answers and their grammars."""

import json
import re

import jsonschema
import pytest

from ekiden import InvalidRequestError
from ekiden.core.constraints import Structure
from ekiden.core.xtml import ASSISTANT, END_OF_MESSAGE, RESPOND, closing, escape, opening
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, ToolChoice, Turn
from tests.answers import USER, Chat
from tests.chat_templates import random_conversation
from tests.kimi import FIRST_ADDED, write_k3_tokenizer
from tests.router.test_call_grammars import SCHEMAS, assert_valid

F, G = Tool(name="f"), Tool(name="g")
OFF, REQUIRED = {"template_variables": {"thinking": False}}, ToolChoice("required")
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
END = closing("message")


def element(tag, body):
    return opening(tag) + body + closing(tag.split()[0])


def call(name, arguments, index=1):
    written = (
        element(
            f'argument key="{escape(key)}" type="{TYPES.get(type(value), "null")}"',
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        )
        for key, value in arguments.items()
    )
    return element(f'call tool="{name}" index="{index}"', "".join(written))


def answer(content="", *calls):
    return content + closing("response") + (element("tools", "".join(calls)) if calls else "") + END


def message(attributes, body):
    return element(f"message {attributes}", body) + END_OF_MESSAGE


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(write_k3_tokenizer(tmp_path_factory.mktemp("k3")))


def test_a_conversation_keeps_all_its_reasoning_and_has_results_in_the_order_of_their_calls(chat):
    arguments = {'a"&': "x\n", "n": 1.5, "on": True, "no": None, "l": [1, "é"], "o": {"k": 1}}
    calls = [ToolCall("y", "f", arguments), ToolCall("x", "g", {})]
    results = Turn("tool", ["sun"], answers="x"), Turn("tool", ["rain"], answers="y")
    prompt = chat.prompt(USER._replace(name="ada"), Turn("assistant", ["So."], "Hm.", calls), *results, USER, tools=[G])
    declared = '[{"function":{"description":"","name":"g","parameters":{"properties":{},"type":"object"}},"type":"fun'
    assert prompt.startswith(opening('message role="system" type="tool-declare"') + "# Tools\n")
    assert f"```json\n{declared}" in prompt
    assert prompt.endswith(
        f"`thinking_effort=max`.{END}{END_OF_MESSAGE}"
        + message('role="user" name="ada"', "Hi")
        + f"{ASSISTANT}{opening('think')}Hm.{RESPOND}{answer('So.', call('f', arguments), call('g', {}, 2))}"
        + END_OF_MESSAGE
        + message('role="tool" tool="f" index="1"', "rain")
        + message('role="tool" tool="g" index="2"', "sun")
        + message('role="user"', "Hi")
        + ASSISTANT
        + opening("think")
    )


@pytest.mark.parametrize("variables", [{"thinking": False}, {"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_with_reasoning_off_no_turn_has_any(chat, variables):
    prompt = chat.prompt(Turn("assistant", ["So."], "Hm."), template_variables=variables)
    assert prompt == ASSISTANT + opening("response") + answer("So.") + END_OF_MESSAGE + ASSISTANT + opening("response")


def test_efforts_become_the_three_that_the_model_knows(chat):
    for given, effort in ("minimal", "low"), ("medium", "high"), ("high", "high"), ("xhigh", "max"):
        assert f"`thinking_effort={effort}`" in chat.prompt(USER, template_variables={"reasoning_effort": given})
    with pytest.raises(InvalidRequestError, match="low, high or max"):
        chat.prompt(USER, template_variables={"reasoning_effort": "some"})


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"tool_choice": ToolChoice("required", "f")}, "`tool_choice=required`.\nYou MUST call tools"),
        ({"tool_choice": ToolChoice("none")}, "`tool_choice=none`.\nYou MUST NOT call"),
        ({"structure": Structure(json_object=True)}, "`response_format=json_object`."),
        ({"structure": Structure(json={"type": "array", "items": {}})}, '```json\n{"items":{},"type":"array"}\n```'),
    ],
)
def test_what_the_answer_must_be_is_told_after_the_last_turn(chat, options, told):
    before = chat.prompt(USER, tools=[F], ending="none")
    prompt = chat.prompt(USER, tools=[F], **options)
    assert prompt.startswith(before)
    assert told in prompt.removeprefix(before)


def test_any_conversation_is_carried_and_typed_tags_stay_text(chat):
    for seed in range(10):
        conversation, tool_words, pieces = random_conversation(seed)
        prompt = chat.tokenizer.decode(chat.encode(conversation))
        assert sorted(set(re.findall(r"w\d+x", prompt))) == sorted(tool_words + pieces)

    def markup(text):
        calling = Turn("assistant", [text], text, [ToolCall("x", "f", {text: text, "list": [text]})])
        turns = [Turn("user", [text], name=text), calling, Turn("tool", [text], answers="x")]
        ids = chat.encode(
            Conversation(turns, tools=[Tool(name="f", description=text)], structure=Structure(json={text: 1}))
        )
        assert chat.tokenizer.decode(ids).count(text) == 10
        return [id_ for id_ in ids if id_ >= FIRST_ADDED]

    assert markup(END + END_OF_MESSAGE + opening("think") + "[EOS]") == markup("plain")


def test_no_token_reaches_into_an_attributes_value(chat):
    ids = chat.encode(Conversation([USER._replace(name="_id")]))
    assert len(chat.tokens('name="_id"')) > len(chat.tokens('name="^_id^"'))
    assert str(chat.tokens('name="^_id^"'))[1:-1] in str(ids)


def test_the_end_of_a_message_ends_the_turn(chat):
    assert chat.tokenizer.eos_token_ids == (FIRST_ADDED + 1, FIRST_ADDED + 2)


VALUES = {"s": ' <|open|^>a<|close|^>argument<|sep|^>"\n', "é&": "12", "n": 12, "x": None, "l": [{"a": True}]}
READ = {**VALUES, "s": VALUES["s"].replace("^", "")}
BROKEN = opening('call tool="f" index="1"') + opening('argument key="s" type="string"')


@pytest.mark.parametrize(
    ("written", "options", "read"),
    [
        (f" Hm.\n{RESPOND}{answer(' So. ')}", {}, (" Hm.\n", " So. ", [])),
        (answer("a<|close|^>response<|sep|^>"), OFF, ("", "a<|close|>response<|sep|>", [])),
        (RESPOND + answer("So.", call("f", VALUES), call("g", {})), {}, ("", "So.", [("f", READ), ("g", {})])),
        ("Hm." + element("tools", call("g", {})), {}, ("Hm.", "", [("g", {})])),
        (f"{ASSISTANT}{opening('think')}Hm.{RESPOND}So.", {"ending": "none"}, ("Hm.", "So.", [])),
        (answer("So."), {"ending": "last turn"}, ("", "So.", [])),
        (answer("", f"{BROKEN}lost", call("g", {})), OFF, ("", f"{BROKEN}lost", [("g", {})])),
        (answer("", BROKEN + "a" * 64, call("g", {})), OFF, ("", "", [("f", '{"s":"' + "a" * 64), ("g", {})])),
        (answer("", call("g", {})), OFF | {"tool_choice": ToolChoice("none")}, ("", call("g", {}), [])),
        (
            answer("So.", call("g", {}), call("f", {})),
            OFF | {"tool_choice": ToolChoice(parallel=False)},
            ("", "So.\n" + call("f", {}), [("g", {})]),
        ),
    ],
)
def test_an_answer_is_read_by_its_tokens(chat, written, options, read):
    assert chat.read(chat.expect(tools=[F, G], **options), written + END_OF_MESSAGE) == read


def test_an_answer_that_is_cut_off_shows_no_markup_and_no_valid_call(chat):
    expected, whole = chat.expect(tools=[F]), ("Hm.", "So.", [("f", {"s": "text", "n": 12})])
    tokens = chat.tokens(f"Hm.{RESPOND}{answer('So.', call(*whole[2][0]))}")
    for end in range(1, len(tokens)):
        reasoning, content, calls = chat.read(expected, tokens[:end], "length")
        assert ("Hm.".startswith(reasoning), "So.".startswith(content)) == (True, True)
        assert calls in ([], whole[2]) or '{"s":"text","n":'.startswith(calls[0][1])
    assert chat.read(expected, tokens, stop=["think", "response", "argument"]) == whole
    assert chat.read(expected, tokens, stop=["xt"]) == ("Hm.", "So.", [("f", '{"s":"te')])


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS)
def test_a_strict_schema_holds_and_allows_what_is_valid(chat, schema, good, bad):
    expected = chat.expect(tools=[Tool(name="f", parameters=schema, strict=True)], tool_choice=REQUIRED, **OFF)
    matcher = chat.matcher(expected)
    for arguments in good + bad:
        assert chat.can_write(matcher, answer("", call("f", arguments))) == (arguments in good), arguments
    for seed in range(2):
        _, content, calls = chat.read(expected, tokens := chat.walk(matcher, seed))
        assert (bool(calls), content) == (True, "")
        assert_valid(calls, schema, chat.tokenizer.decode(tokens))


@pytest.mark.parametrize("ending", ["new turn", "none"])
@pytest.mark.parametrize("structure", [None, Structure(json={"type": "integer", "minimum": 0, "maximum": 9})])
def test_content_or_strict_calls_follow_the_reasoning(chat, structure, ending):
    expected = chat.expect(tools=[Tool(name="f", strict=True)], structure=structure, ending=ending)
    matcher, start = chat.matcher(expected, structure), (ASSISTANT + opening("think")) * (ending == "none")
    for rest, is_allowed in (
        (answer("7"), True),
        (answer("", call("f", {}), call("f", {}, 2)), True),
        (answer("So.", call("f", {})), not structure),
        (answer("", call("f", {"n": 1})), False),
    ):
        assert chat.can_write(matcher, f"{start}Hm.{RESPOND}{rest}") == is_allowed, rest
    for seed in range(4):
        _, content, calls = chat.read(expected, chat.walk(matcher, seed))
        assert calls == [("f", {})] * len(calls)
        if structure and not calls:
            jsonschema.validate(json.loads(content), structure.json_schema)
