"""Asks llguidance about a single string or number: whether it compiles, has any value, or matches a text."""

from collections.abc import Callable
from functools import cache, lru_cache

import orjson
from llguidance import LLMatcher, LLTokenizer

from ekiden.core.lark import LarkBuilder
from ekiden.core.schemas.resolver import Schema

_CACHED = 1024
# Where any whitespace is allowed, a model may write nothing else until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_leaf(schema: Schema) -> str:
    """Return the body of a Lark rule for which llguidance itself reads the schema."""
    return f"%json {orjson.dumps(schema | {'x-guidance': _SPACING}).decode()}"


@lru_cache(_CACHED)
def error_of(rule: str) -> str:
    """Return why llguidance cannot compile this body of a rule, or ""."""
    return LLMatcher.validate_grammar(LarkBuilder().source(rule))


@lru_cache(_CACHED)
def has_match(terminal: str) -> bool | None:
    """Whether any text matches the terminal. None if llguidance cannot compile it."""
    matcher = _matcher(terminal)
    return None if matcher.is_error() else any(matcher.compute_bitmask()[: 256 // 8])


def match_test(terminal: str) -> Callable[[str], bool]:
    """Compile a test of whether the terminal matches a text."""
    matcher = _matcher(terminal)

    def test(text: str) -> bool:
        tokens, copy = list(f'"{text}"'.encode()), matcher.deep_copy()
        return copy.validate_tokens(tokens) == len(tokens) and copy.consume_tokens(tokens) and copy.is_accepting()

    return test


def _matcher(terminal: str) -> LLMatcher:
    """Make a matcher of bytes for the terminal between quotes, so that it takes a byte even for an empty text."""
    grammar = LarkBuilder().source(f'QUOTED\nQUOTED: "\\"" ({terminal}) "\\""')
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
