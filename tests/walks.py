"""Writes random answers under the real llguidance, with a tokenizer of single bytes."""

import random
from functools import cache

from llguidance import LLMatcher, LLTokenizer

_TOKENIZER = LLTokenizer("byte")
_ENDINGS = b'"]},'


@cache
def _compiled(grammar):
    matcher = LLMatcher(_TOKENIZER, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(grammar, text):
    matcher = _compiled(grammar).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def walk(grammar, seed):
    """A random answer. It leans to closing what is open, and to a few characters so that values repeat."""
    matcher, rng, text = _compiled(grammar).deep_copy(), random.Random(seed), bytearray()
    while True:
        mask = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        assert not matcher.is_error(), (matcher.get_error(), text)
        assert len(text) < 20_000, text[:200]
        if matcher.is_accepting() and (not mask or rng.random() < 0.3):
            return text.decode()
        favoured = rng.choices([_ENDINGS, b"a1,@./:=", range(32, 127), ()], [3 + len(text) // 50, 3, 3, 1])[0]
        allowed = [byte for byte in favoured if mask >> byte & 1] or [byte for byte in range(256) if mask >> byte & 1]
        text.append(rng.choice(allowed))
        assert matcher.consume_token(text[-1])
