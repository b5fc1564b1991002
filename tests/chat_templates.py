"""Chat templates with the habits of published ones, and conversations that try them."""

import itertools
import json
import random

from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, Turn
from ekiden.router.inputs.image_files import ImageSource
from tests.checkpoints import write_tokenizer

IMAGE, IMAGE_ID = "<|image|>", 258
_OPEN_ANSWER = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|image|>' if SEES else '' }}{% endfor %}"


def _loop(body, before="", where="true"):
    return (
        before + "{% for m in messages if " + where + " %}<|start|>{{ m.role }}\n" + body + "<|end|>{% endfor %}"
    ) + _OPEN_ANSWER


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('not like this') }}{% endif %}"


TEXT_TEMPLATES = {
    "everything": _loop("{{ m.name }}{{ '!' if m.is_error }} {{ m.tool_call_id }} {{ m.content }}" + _CALLS, _TOOLS),
    # As SmolLM2's.
    "roles and text": _loop("{{ m.content }}"),
    # As R1-Distill's: the last system message opens the prompt, and calls and earlier reasoning are left out.
    "last system only": _loop(
        "{{ m.content.split('</think>')[-1] }}",
        "{{ (messages | selectattr('role', '==', 'system') | map(attribute='content') | list or ['']) | last }}",
        "m.role != 'system'",
    ),
    # As Qwen3.5's.
    "refuses later systems": _loop(
        _refuse("m.role == 'system' and not loop.first") + "{{ m.content }}" + _CALLS, _TOOLS
    ),
    # As Llama 3's: one call a turn and no text beside it, and results as JSON strings.
    "one bare call": _loop(
        _refuse("m.tool_calls and m.tool_calls | length > 1") + "{% for c in m.tool_calls %}"
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
        "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endfor %}",
        _TOOLS,
    ),
    # As the first Mixtral's.
    "alternating": _loop(_refuse("m.role != loop.cycle('user', 'assistant')") + "{{ m.content }}"),
    # As later Mixtrals': roles alternate around the calls, beside which there is no text.
    "alternating around calls": _loop(
        "{{ m.content if not m.tool_calls }}" + _CALLS,
        "{% for m in messages[(messages[0].role == 'system') | int:] if m.role != 'tool' and not m.tool_calls %}"
        + _refuse("m.role != loop.cycle('user', 'assistant')") + "{% endfor %}" + _TOOLS,
    ),
    "wants parts": _loop(_PARTS.replace("SEES", "false")),
    # As Kimi K2.5's: only its id names a call, and the tools may come ready written.
    "calls by id": _loop(
        "{{ 'Of ' ~ m.tool_call_id ~ ': ' if m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        "{{ c.function.arguments | tojson }}<|tool_call_end|>{{ '<|tool_calls_section_end|>' if loop.last }}"
        "{% endfor %}",
        _TOOLS.replace("tools | tojson", "tools_ts_str or tools | tojson"),
    ),
    # No sample shows this.
    "drops a third result": _loop(
        "{{ m.content }}" + _CALLS, _TOOLS + "{% set results = messages | selectattr('role', '==', 'tool') | list %}",
        "results[2] is not sameas m",
    ),
}  # fmt: skip
VISION_TEMPLATES = {
    # As Qwen3-VL's.
    "first system only": _loop(
        _PARTS.replace("SEES", "m.role in ('user', 'tool')") + _CALLS, _TOOLS,
        "m.role != 'system' or m is sameas messages[0]",
    ),
    "parts only from the user": _loop(
        "{% if m.role == 'user' and m.content is not string %}" + _PARTS.replace("SEES", "true")
        + "{% else %}{{ m.content }}{% endif %}" + _CALLS,
        _TOOLS,
    ),
}  # fmt: skip
TEMPLATES = TEXT_TEMPLATES | VISION_TEMPLATES


def write_chat_folder(folder, template, vision=False):
    """A tokenizer and a config, without weights."""
    write_tokenizer(folder, template, specials=[IMAGE])
    config = {"model_type": "llama"} | ({"vision_config": {}, "image_token_id": IMAGE_ID} if vision else {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_conversation(seed, vision=False):
    """A conversation with any roles in any order, its tools' words, and the words and images of its turns in order."""
    rng, numbers, pieces, turns = random.Random(seed), itertools.count(), [], []

    def word():
        pieces.append(f"w{next(numbers)}x")
        return pieces[-1]

    def part():
        if vision and rng.random() < 0.25:
            pieces.append(IMAGE)
            return ImageSource("image", b"")
        return word() + rng.choice(["", " ", "\n", ' "é"', "<|end|>"])

    def turn(role, least=1, **fields):
        name = word() if rng.random() < 0.2 else ""
        return Turn(role, [part() for _ in range(rng.randint(least, 2))], name=name, **fields)

    tools = [
        Tool(name=word(), description=word(), parameters={"type": "object", "properties": {word(): {"type": "string"}}})
        for _ in range(rng.randint(0, 2))
    ]
    tool_words, pieces[:] = pieces[:], []
    for role in rng.choices(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"], k=6):
        if role != "calls":
            turns.append(turn(role))
            continue
        calling = turn("assistant", least=0)
        calls = [ToolCall(f"id{next(numbers)}", word(), {word(): word()}) for _ in range(rng.randint(1, 3))]
        turns += [calling._replace(calls=calls), *(turn("tool", answers=call.id) for call in calls)]
    return Conversation(turns, tools=tools), tool_words, pieces
