"""The chat of Gemma 3 and 4. The tests of all call formats have Gemma 4's too."""

import json

import pytest
from transformers import AutoTokenizer

from ekiden import InvalidRequestError
from ekiden.core.constraints import Structure
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, ToolChoice, Turn
from ekiden.router.chat.formats import DEFAULT_FORMAT, FORMATS
from tests.answers import USER, Chat
from tests.gemma import SPECIALS, write_gemma_tokenizer

Q, F, GEMMA = '<|"|>', Tool(name="f"), FORMATS["Gemma 4"]
THINKING, THOUGHT = {"template_variables": {"enable_thinking": True}}, "<|channel>thought\nHm.\n<channel|>"
CALLED = [USER, Turn("assistant", ["So."], "Hm.", [ToolCall("x", "f", {"k": "v"})]), Turn("tool", ["ok"], answers="x")]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {family: Chat(write_gemma_tokenizer(tmp_path_factory.mktemp(family), family)) for family in SPECIALS}


@pytest.fixture
def chat(chats):
    return chats["gemma4"]


@pytest.mark.parametrize(
    ("family", "ends"), [("gemma3", ["<eos>", "<end_of_turn>"]), ("gemma4", ["<eos>", "<turn|>", "<|tool_response>"])]
)
def test_a_prompt_has_transformers_tokens_and_the_turns_end_ends_an_answer(chats, family, ends):
    chat, said = chats[family], [("system", "Be brief."), ("user", " a é\n"), ("assistant", "b <"), ("user", "a a")]
    messages = [{"role": role, "content": text} for role, text in said]
    expected = AutoTokenizer.from_pretrained(chat.folder).apply_chat_template(messages, add_generation_prompt=True)
    assert chat.encode(Conversation([Turn(role, [text]) for role, text in said])) == expected["input_ids"]
    assert list(map(chat.tokenizer.spell, chat.tokenizer.eos_token_ids)) == ends
    assert list(map(chat.tokenizer.spell, chat.tokenizer.completion_eos_token_ids)) == ["<eos>"]


def test_gemma_3_has_its_tools_and_calls_as_text(chats):
    chat, call = chats["gemma3"], DEFAULT_FORMAT.write([("f", {"k": "v"})])
    prompt = chat.prompt(*CALLED, tools=[F])
    assert prompt.startswith("<bos><start_of_turn>user\nYou can call these functions:")
    assert f"model\nSo.\n{call}<end_of_turn>\n<start_of_turn>user\n<tool_response>\nok" in prompt
    expected = chat.expect(tools=[F], tool_choice=ToolChoice("required"))
    assert chat.can_write(chat.matcher(expected), DEFAULT_FORMAT.write([("f", {})]))
    assert chat.read(expected, f"{call}<end_of_turn>") == ("", "", [("f", {"k": "v"})])


def test_text_beside_a_call_stays_before_it(chat):
    assert chat.prompt(*CALLED, **THINKING).endswith(
        f"model\n{THOUGHT}So.<|tool_call>call:f{{k:{Q}v{Q}}}<tool_call|><|tool_response>ok<tool_response|>"
        "<|channel>thought\n"
    )


@pytest.mark.parametrize("texts", [["".join(SPECIALS["gemma4"])], ["a <|tu ", " rn>"], ["<", "|", "turn>"]])
def test_typed_tokens_stay_text_though_the_template_joins_turns(chat, texts):
    def specials(texts):
        ids = chat.encode(Conversation([USER, *(Turn("assistant", [text]) for text in texts), USER]))
        assert "".join(map(str.strip, texts)) in chat.tokenizer.decode(ids)
        return [id_ for id_ in ids if id_ in chat.tokenizer.special_ids]

    assert specials(texts) == specials(["plain"])


@pytest.mark.parametrize(
    ("turns", "options", "start", "reasoning"),
    [
        ([USER], THINKING, THOUGHT, "Hm."),
        ([USER], THINKING, "", ""),
        ([USER], {}, "", ""),
        (CALLED, THINKING, "Hm.<channel|>", "Hm."),
        (CALLED, {}, "<|channel>thought\n<channel|>", ""),
    ],
)
def test_calls_and_structured_content_follow_the_reasoning_wherever_it_opens(chat, turns, options, start, reasoning):
    structure, calls = Structure(json={"enum": ["a"]}), [("f", {})] * 2
    for more, rest, read in (
        ({"tool_choice": ToolChoice("required")}, GEMMA.write(calls), ("", calls)),
        ({"structure": structure}, '"a"', ('"a"', [])),
    ):
        expected = chat.expect(*turns, tools=[F], **options, **more)
        assert chat.read(expected, f"{start}{rest}<|tool_response>") == (reasoning, *read)
        matcher = chat.matcher(expected, more.get("structure"))
        assert chat.can_write(matcher, start + rest)
        assert not chat.can_write(matcher, f"{start}So.")


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (f'{{a:[{{b c:{Q}}},"\\n{Q}}},[],-1.5],é:null}}', {"a": [{"b c": '},"\\n'}, [], -1.5], "é": None}),
        (f'{{ {Q}a:b{Q}: None, "c": "d\\n", e : True }}', {"a:b": None, "c": "d\n", "e": True}),
        ("{a:b}", None),
        ("{a,b:1}", None),
    ],
)
def test_arguments_are_read_as_json_or_stay_text(chat, written, arguments):
    answer = f"<|tool_call>call:f{written}<tool_call|>"
    assert chat.read(chat.expect(tools=[F]), answer)[1:] == (("", [("f", arguments)]) if arguments else (answer, []))


def test_a_grammar_has_keys_in_the_order_that_the_model_has_seen(chat):
    inner = {"type": "object", "additionalProperties": {"type": "integer"}}
    schema = {"properties": {"z": inner, "B": {}, "a:b": {"const": 1}}, "required": ["z"]}
    expected = chat.expect(tools=[Tool(name="f", parameters=schema, strict=True)], tool_choice=ToolChoice("required"))
    matcher, arguments = chat.matcher(expected), {"z": {"k": 1, " {": 2}, "B": [{"x": "y"}, None], "a:b": 1}
    assert chat.can_write(matcher, answer := GEMMA.write([("f", arguments)]))
    assert (
        json.dumps(chat.read(expected, answer)[2][0][1])
        == '{"a:b": 1, "B": [{"x": "y"}, null], "z": {" {": 2, "k": 1}}'
    )
    assert not chat.can_write(matcher, "<|tool_call>call:f{z:{},B:1}<tool_call|>")


def test_a_strict_value_that_holds_the_quote_is_refused(chat):
    tool = Tool(name="f", parameters={"properties": {"v": {"const": Q}}}, strict=True)
    with pytest.raises(InvalidRequestError, match="cannot be written"):
        chat.matcher(chat.expect(tools=[tool]))
