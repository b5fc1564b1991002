"""Reads answers as the router does, with no model."""

import json
from types import SimpleNamespace

from ekiden.core.checkpoint import Checkpoint
from ekiden.router.chat.conversation import Conversation, ToolChoice
from ekiden.router.chat.formats import THINK_TAGS
from ekiden.router.chat.splitter import Expectation, Splitter
from tests.checkpoints import TEMPLATE, write_tokenizer

VOCAB = 280


def expect(format_, tools, prompt_end="", choice=None, lead="", **options):
    """Of a model that may reason. The prompt may end by opening or closing the reasoning."""
    conversation = Conversation([], tools=tools, tool_choice=choice or ToolChoice())
    dialect = SimpleNamespace(reasons=True, think=THINK_TAGS, format=format_, lead=lead)
    return Expectation.of(conversation, dialect, prompt_end, **options)


def split(expected, *pieces, **ending):
    """The reasoning, the content, and the calls without their ids. An incomplete call has its arguments as text."""
    splitter = Splitter(expected)
    splits = [*map(splitter.add, pieces), splitter.finish(**ending)]
    streamed = [piece for part in splits for piece in part.calls]
    for call in splitter.calls:
        own = [piece for piece in streamed if piece.position == call.position]
        assert [piece.is_first for piece in own] == [True] + [False] * (len(own) - 1)
        assert own[-1]._replace(arguments="".join(piece.arguments for piece in own), is_first=True) == call
    assert {piece.position for piece in streamed} == set(range(len(splitter.calls)))
    calls = [
        (call.name, json.loads(call.arguments) if call.status == "completed" else call.arguments)
        for call in splitter.calls
    ]
    return "".join(part.reasoning for part in splits), "".join(part.content + part.epilogue for part in splits), calls


def checkpoint_with(folder, template=TEMPLATE, **tokens):
    write_tokenizer(folder, template, **tokens)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return Checkpoint(str(folder))
