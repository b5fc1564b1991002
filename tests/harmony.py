"""Checkpoints that speak Harmony."""

import json
import re
from collections import Counter
from itertools import pairwise

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.harmony import TOKENS
from tests.checkpoints import write_tokenizer
from tests.scripted import write_reciter

RETURN_ID = 256 + 6
# Like the published one, it fails on a default that it cannot join to a string, and shows too little of the turns.
TEMPLATE = (
    "{% macro head() %}{% if reasoning_effort is not defined %}{% set reasoning_effort = 'medium' %}{% endif %}"
    "Reasoning: {{ reasoning_effort }}{% endmacro %}<|start|>system<|message|>{{ head() }}<|end|>"
    "{% set rules = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% if rules or tools %}<|start|>developer<|message|>{{ rules }}{% for t in tools or [] %}"
    "[{{ t.function.name }}{{ t.function.description }}"
    "{% for key, p in (t.function.parameters.properties or {}).items() %}"
    " {{ key }}{{ '=' + p.default if p.enum and p.default is defined }}{% endfor %}]{% endfor %}<|end|>{% endif %}"
    "{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}\n"
)


def write_harmony(folder, added=()):
    """A tokenizer and a config, without weights. As at gpt-oss's release, they do not say that a call ends a turn."""
    write_tokenizer(folder, TEMPLATE, [token for token in TOKENS if token not in ("<|start|>", "<|end|>")], added)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "<|return|>"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt_oss", "eos_token_id": RETURN_ID}))
    return Checkpoint(str(folder))


def write_scripted_harmony(folder, script):
    """A model that gives this answer, in which a caret parts the tokens of a text.

    Markup leads to several tokens. They are ranked, and a penalty on repeats takes the model through them in order.
    """
    pieces = ["assistant", *filter(None, re.split(r"(<\|\w+\|>)|\^", script))]
    write_harmony(folder, [piece for piece in dict.fromkeys(pieces) if piece not in TOKENS])
    ids = {
        token["content"]: token["id"] for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    }
    steps, ranks = {}, Counter()
    for token, following in dict.fromkeys(pairwise(map(ids.get, pieces))):
        steps[token, following] = 9 - ranks[token]
        ranks[token] += 1
    write_reciter(folder, steps, max(ids.values()) + 1, RETURN_ID)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 2.0, "temperature": 0.0}')
    return folder
