"""Everything in a conversation reaches the prompt, whatever the chat template."""

import json
import re
import time
from dataclasses import replace
from datetime import UTC, date, datetime

import pytest
from transformers import AutoTokenizer

from ekiden import InvalidRequestError
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, Turn
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.splitter import Expectation
from ekiden.router.inputs.image_files import ImageSource
from tests.chat_templates import IMAGE, IMAGE_ID, TEMPLATES, VISION_TEMPLATES, random_conversation, write_chat_folder
from tests.tool_calls import split

TOOL = Tool(name="weather", description="Looks outside.")
CALLS = [ToolCall("x", "weather", {"city": "Oslo"}), ToolCall("y", "weather", {"city": "Rome"})]
USER, ANSWER = Turn("user", ["Hello"]), Turn("assistant", ["Hi"])


class Model:
    def __init__(self, folder, template):
        self.folder = write_chat_folder(folder, TEMPLATES.get(template, template), template in VISION_TEMPLATES)
        self.tokenizer = Tokenizer(Checkpoint(str(folder)))
        self.dialect = Dialect(self.tokenizer)

    def prompt(self, *turns, **fields):
        return self.render(Conversation(turns, **fields))

    def render(self, conversation, *arguments):
        return self.tokenizer.decode(self.dialect.encode(conversation, 10**6, *arguments))


@pytest.fixture
def model(tmp_path):
    return lambda template: Model(tmp_path, template)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_piece_reaches_the_prompt_in_order(model, name):
    chat = model(name)
    for seed in range(60):
        conversation, tool_words, pieces = random_conversation(seed, name in VISION_TEMPLATES)
        prompt = chat.render(conversation)
        assert all(word in prompt for word in tool_words + pieces), (seed, prompt)
        assert prompt.count(IMAGE) == pieces.count(IMAGE)
        assert "'type'" not in prompt
        # This template moves a system message to the front, which loses nothing.
        moved = repr([turn for turn in conversation.turns if turn.role in ("system", "developer")])
        ordered = [word for word in pieces if word != IMAGE and (name != "last system only" or word not in moved)]
        assert sorted(ordered, key=prompt.index) == ordered, (seed, prompt)


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"drops a third result"}))
def test_a_new_turn_leaves_the_prompt_before_it_alone(model, name):
    chat = model(name)
    rounds = [
        [Turn("system", ["Be brief."]), USER],
        [ANSWER, USER._replace(name="ada")],
        [Turn("assistant", [], calls=CALLS[:1]), Turn("tool", ["rain"], answers="x", is_error=True)],
        [ANSWER, USER],
        [Turn("assistant", [], calls=CALLS), Turn("tool", ["rain"], answers="x"), Turn("tool", ["sun"], answers="y")],
        [ANSWER, Turn("developer", ["Be kind."]), USER],
        [Turn("assistant", ["Wait."], calls=CALLS[:1]), Turn("tool", ["hail"], answers="x")],
        [ANSWER, USER, USER],
    ]
    turns, before = [], ""
    for more in rounds:
        turns += more
        prompt = chat.prompt(*turns, tools=[TOOL])
        assert prompt.startswith(before)
        before = prompt


@pytest.mark.parametrize("name", ["everything", "refuses later systems", "one bare call", "alternating around calls"])
def test_what_a_template_handles_is_rendered_as_by_transformers(model, name):
    chat = model(name)
    call = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_call_id": "call00000", "name": "weather"},
    ]
    result = Turn("tool", ["rain"], answers="x", name="weather")
    turns = [Turn("developer", ["Be brief."]), USER, Turn("assistant", [], calls=CALLS[:1]), result]
    reference = AutoTokenizer.from_pretrained(chat.folder)
    expected = reference.apply_chat_template(messages, [TOOL.describe()], add_generation_prompt=True)["input_ids"]
    assert chat.dialect.encode(Conversation(turns, tools=[TOOL]), 9999) == expected


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_system_message_keeps_its_place(model, role):
    prompt = model("first system only").prompt(USER, ANSWER, Turn(role, ["Be kind."]), USER)
    assert "Hi<|end|><|start|>user\n<system>\nBe kind.\n</system><|end|>" in prompt


def test_two_system_messages_and_tools_all_reach_a_template_that_keeps_the_last(model):
    prompt = model("last system only").prompt(Turn("system", ["One."]), Turn("system", ["Two."]), USER, tools=[TOOL])
    assert re.match(r"One\..*Looks outside\..*Two\.<\|start\|>user", prompt, re.DOTALL)


def test_a_template_that_carries_one_conversation_of_a_kind_is_left_to_it(model):
    assert model("last system only").prompt(USER, Turn("system", ["Late."])).startswith("Late.<|start|>user\nHello")


@pytest.mark.parametrize(
    ("name", "user", "result"),
    [("everything", "ada  Hello", "weather! call00000 rain"), ("refuses later systems", "ada: Hello", "Error: rain")],
)
def test_names_and_failures_are_the_templates_own_or_text(model, name, user, result):
    failed = Turn("tool", ["rain"], answers="x", is_error=True)
    prompt = model(name).prompt(USER._replace(name="ada"), Turn("assistant", [], calls=CALLS[:1]), failed)
    assert f"user\n{user}<|end|>" in prompt
    assert f"tool\n{result}<|end|>" in prompt


def test_results_out_of_order_say_which_call_they_answer(model):
    results = Turn("tool", ["sun"], answers="y"), Turn("tool", ["rain"], answers="x")
    prompt = model("refuses later systems").prompt(USER, Turn("assistant", [], calls=CALLS), *results)
    assert "weather (call 2): sun<|end|><|start|>tool\nweather (call 1): rain" in prompt


def test_kimis_ids_count_the_calls_of_the_whole_conversation(model):
    results = Turn("tool", ["sun"], answers="y"), Turn("tool", ["rain"], answers="x")
    prompt = model("calls by id").prompt(USER, *[Turn("assistant", [], calls=CALLS), *results] * 2)
    assert re.findall(r"<\|tool_call_begin\|>functions\.weather:(\d)<", prompt) == list("0123")
    assert re.findall(r"Of functions\.weather:(\d): ", prompt) == list("1032")


@pytest.mark.parametrize("lead", ["\n", ""])
def test_a_line_break_that_a_template_puts_before_the_reasoning_is_no_content(model, lead):
    chat = model(
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}{{ '" + lead + "' }}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% endfor %}"
        "{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    for ending, content in ("new turn", "\nHi".removeprefix(lead)), ("last turn", "\nHi"):
        expected = Expectation.of(Conversation([USER, ANSWER], ending=ending), chat.dialect, "</think>")
        assert split(expected, *"\nHi") == ("", content, [])
        assert expected.is_plain == (content == "\nHi")


def test_a_template_may_drop_earlier_reasoning_but_not_the_name_beside_it(model):
    prompt = model("last system only").prompt(USER, Turn("assistant", ["<think>Hm.</think>Hi"], name="bob"), USER)
    assert "assistant\nbob: Hi<|end|>" in prompt


def test_the_last_turn_is_continued_after_a_rewrite(model):
    turns = Turn("system", ["Be brief."]), USER, Turn("assistant", ["{'text': '"])
    prompt = model("alternating").prompt(*turns, ending="last turn")
    assert prompt == "<|start|>user\nBe brief.\n\nHello<|end|><|start|>assistant\n{'text': '"


def test_a_typed_image_token_does_not_stand_in_for_a_lost_image(model):
    turns = [Turn("system", [ImageSource("image", b"")]), Turn("user", [IMAGE])]
    assert model("first system only").dialect.encode(Conversation(turns), 9999).count(IMAGE_ID) == 1


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages[-1].content }}", "leaves out messages.0"),
        ("{% for m in messages %}{{ m.content[:3] }}{% endfor %}", "leaves out messages.0"),
        ("{{ raise_exception('not ' + messages[0].content) }}", "refused them: not Hello$"),
    ],
)
def test_what_cannot_be_carried_is_refused(model, template, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        model(template).prompt(USER, ANSWER, USER)


def test_the_template_for_tools_is_used_only_with_tools(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("Tools!" + TEMPLATES["everything"])
    chat = Model(tmp_path, "roles and text")
    assert chat.prompt(USER, tools=[TOOL]).startswith("Tools!<|start|>tools")
    assert chat.prompt(USER) == "<|start|>user\nHello<|end|><|start|>assistant\n"


@pytest.mark.parametrize(
    ("files", "used"),
    [(["chat_template.json"], "chat_template.json"), (["chat_template.json", "processor_config.json"], "processor")],
)
def test_a_vision_model_has_its_processors_template(tmp_path, files, used):
    for file in files:
        (tmp_path / file).write_text(json.dumps({"chat_template": file + TEMPLATES["first system only"]}))
    assert Model(tmp_path, "first system only").prompt(USER).startswith(used)


DATED = (
    "\n{% set today = strftime_now(format or '%d %b %Y') %}{% if messages[0].role != 'system' %}{{ today }}{% endif %}"
    + TEMPLATES["roles and text"]
)


@pytest.mark.parametrize("zone", ["AAA-14", "BBB+12"])
def test_the_date_is_utcs_in_every_time_zone(model, monkeypatch, zone):
    chat, days = model(DATED), [datetime.now(UTC)]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        prompt = chat.prompt(USER)
    time.tzset()
    assert prompt.startswith(tuple(f"\n{day:%d %b %Y}<" for day in (*days, datetime.now(UTC))))


@pytest.mark.parametrize(
    ("form", "printed"),
    [("", "05 Mar 2024"), ("%A %-d, %H:%M:%S.%f %Z", "Tuesday 5, 00:00:00.000000 UTC"), ("%%d %s", "%d 1709596800")],
)
def test_a_template_sees_midnight_of_the_day_which_is_recorded_only_if_it_shows(model, form, printed):
    chat, facts, day = model(DATED), [], date(2024, 3, 5)
    conversation = Conversation([USER], {"format": form})
    chat.render(replace(conversation, turns=[Turn("system", ["Be brief."]), USER]), day, facts.append)
    assert facts == []
    assert chat.render(conversation, day, facts.append).startswith(f"\n{printed}<|start|>")
    assert facts == ["date 2024-03-05"]
