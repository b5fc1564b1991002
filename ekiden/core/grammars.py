"""Compiles grammars for one model's vocabulary."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import orjson
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import EkidenError, InvalidRequestError
from ekiden.core.threads import in_new_thread
from ekiden.core.tokenizer import Tokenizer

# An ambiguous grammar makes Earley items without end. An object takes four for each of its optional keys.
_LIMITS = LLParserLimits(max_items_in_row=8192, verbose_errors=False)
# llguidance recurses once for each key of an object. Only the pages that it touches take memory.
COMPILE_STACK_BYTES = 2**28
_ERROR_LENGTH = 300


class Grammars:
    """Makes matchers. Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, stack_bytes: int = COMPILE_STACK_BYTES) -> None:
        self._checkpoint, self._vocab_size, self._stack_bytes = checkpoint, vocab_size, stack_bytes
        self._tokenizer: LLTokenizer | str | None = None  # Or why there can be none.
        self._lock = threading.Lock()

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            self._tokenizer = self._tokenizer or self._load()
        if isinstance(self._tokenizer, str):
            raise InvalidRequestError("model", f"its tokenizer does not work with grammars: {self._tokenizer}")
        return self._tokenizer

    def prepare(self) -> None:
        """Load the tokenizer now, as a large one holds the GIL for seconds. An unusable one fails only grammars."""
        with suppress(InvalidRequestError):
            _ = self.tokenizer

    def matcher(self, grammar: str, generated: Sequence[int] = ()) -> LLMatcher:
        """Return a new matcher that has consumed the `generated` tokens.

        Its bitmasks depend only on the grammar and the tokens, so a sequence can resume on any worker. That
        takes compiling each anew, usually for a millisecond or two: copies share one lexer, with its limits and errors.
        """
        compile_ = partial(LLMatcher, self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher = in_new_thread(compile_, self._stack_bytes).result()
        if not generated:
            matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError("structured_outputs", " ".join(matcher.get_error().split())[:_ERROR_LENGTH])
        matcher.consume_tokens(list(generated))
        return matcher

    def _load(self) -> LLTokenizer | str:
        try:
            tokenizer = Tokenizer(self._checkpoint)
            eos_ids = [id_ for id_ in tokenizer.eos_token_ids if 0 <= id_ < self._vocab_size]
            return LLTokenizer(_within_vocabulary(tokenizer, self._vocab_size), self._vocab_size, eos_ids)
        except BaseException as error:
            # llguidance panics on some vocabularies, with a class that is no Exception and cannot be imported.
            if not isinstance(error, ValueError | EkidenError) and type(error).__name__ != "PanicException":
                raise
            return str(error)


def _within_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> str:
    """Return the tokenizer's JSON without the added tokens that the model has no logits for."""
    if not (beyond := {text for text, id_ in tokenizer.added_tokens.items() if id_ >= vocab_size}):
        return tokenizer.to_json()
    spelling = orjson.loads(tokenizer.to_json())
    spelling["added_tokens"] = [token for token in spelling["added_tokens"] if token["content"] not in beyond]
    if isinstance(vocab := spelling["model"]["vocab"], dict):
        spelling["model"]["vocab"] = {text: id_ for text, id_ in vocab.items() if text not in beyond}
    return orjson.dumps(spelling).decode()
