"""A model's chat without the model: its prompts, its grammars, and its answers as a router reads them."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from ekiden import SamplingParams
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import bundle
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.grammars import Grammars
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation, Turn
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.grammar import AnswerGrammar
from ekiden.router.chat.splitter import Expectation, Splitter
from ekiden.router.chat.xtml_splitter import XtmlSplitter
from ekiden.router.outputs.generation import OutputProcessor

USER = Turn("user", ["Hi"])


class Chat:
    def __init__(self, folder):
        checkpoint = Checkpoint(str(folder))
        self.folder, self.tokenizer = folder, Tokenizer(checkpoint)
        self.dialect = Dialect(self.tokenizer)
        self.grammars = Grammars(checkpoint, max(self.tokenizer.added_tokens.values()) + 300)

    def encode(self, conversation):
        return self.dialect.encode(conversation, 10**6, on_fallback=lambda: pytest.fail("it fell back"))

    def prompt(self, *turns, **options):
        return self.tokenizer.decode(self.encode(Conversation(turns, **options)))

    def expect(self, *turns, **options):
        conversation = Conversation(turns or [USER], **options)
        end = self.tokenizer.decode(self.encode(conversation)[-16:])
        return Expectation.of(conversation, self.dialect, end, conversation.structure is not None)

    def tokens(self, text):
        """A caret parts two tokens, so that markup can be spelt."""
        return [token for piece in text.split("^") for token in self.tokenizer.encode_markup(piece)]

    def read(self, expected, answer, end="stop", **params):
        """The reasoning, the content and the calls. An incomplete call has its arguments as text."""
        tokens = self.tokens(answer) if isinstance(answer, str) else answer
        text = Detokenizer(self.tokenizer, SamplingParams(**params), shown=self.dialect.markup_ids)
        splitter = XtmlSplitter(expected, self.tokenizer) if expected.is_xtml else Splitter(expected)
        choice = SimpleNamespace(tokens=tokens, end=end, read_until=lambda _: [])
        delta = OutputProcessor(text, splitter).read(choice, len(tokens))
        assert list(delta.call_pieces) == delta.calls
        calls = [(c.name, json.loads(c.arguments) if c.status == "completed" else c.arguments) for c in delta.calls]
        return delta.reasoning, delta.text + delta.epilogue, calls

    def matcher(self, expected, structure=None):
        by_id = {text: id_ for text, id_ in self.tokenizer.added_tokens.items() if id_ in self.dialect.markup_ids}
        content = {"content": structure.to_lark()} if structure else {}
        return self.grammars.matcher(bundle(AnswerGrammar(by_id).write(expected), **content))

    def can_write(self, matcher, answer):
        """Whether the masks allow each of its tokens, and then its end."""
        matcher = matcher.deep_copy()
        for token in [*self.tokens(answer), self.tokenizer.eos_token_ids[-1]]:
            if token not in _allowed(matcher):
                return False
            assert matcher.consume_token(token)
        return True

    def walk(self, matcher, seed):
        """A random answer that the grammar allows. It leans to markup and to closing what is open."""
        matcher, rng, tokens = matcher.deep_copy(), random.Random(seed), []
        ends = {*self.tokenizer.eos_token_ids, *self.dialect.markup_ids, *self.tokens('"^}^]^,^:')}
        while not (tokens and tokens[-1] in self.tokenizer.eos_token_ids):
            allowed = _allowed(matcher)
            tokens.append(rng.choice(sorted(ends.intersection(allowed) if rng.random() < 0.5 else ()) or allowed))
            assert matcher.consume_token(tokens[-1])
            assert len(tokens) < 5000
        return tokens


def _allowed(matcher):
    mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    assert not matcher.is_error(), matcher.get_error()
    return np.flatnonzero(mask).tolist()
