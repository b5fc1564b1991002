"""Reads answers as the router does, with no model."""

from types import SimpleNamespace

from ekiden.core.checkpoint import Checkpoint
from ekiden.router.chat.conversation import Conversation, ToolChoice
from ekiden.router.chat.splitter import Expectation, Splitter
from tests.checkpoints import TEMPLATE, write_tokenizer

VOCAB = 280


def expect(format_, tools, prompt_end="", choice=None, **options):
    """Of a model that may reason. The prompt may end by opening or closing the reasoning."""
    conversation = Conversation([], tools=tools, tool_choice=choice or ToolChoice())
    return Expectation.of(conversation, SimpleNamespace(reasons=True, format=format_), prompt_end, **options)


def split(expected, *pieces, **ending):
    """The reasoning, the content, and the calls without their ids."""
    splitter = Splitter(expected)
    parts = [*map(splitter.add, pieces), (last := splitter.finish(**ending))[:2]]
    return *map("".join, zip(*parts, strict=True)), [call[1:] for call in last[2]]


def checkpoint_with(folder, template=TEMPLATE, **tokens):
    write_tokenizer(folder, template, **tokens)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return Checkpoint(str(folder))
