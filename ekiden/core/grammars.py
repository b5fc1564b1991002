"""Compiles grammars for one model's vocabulary."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import EkidenError, InvalidRequestError
from ekiden.core.tokenizer import Tokenizer

# A step waits for its slowest bitmask, and an ambiguous grammar makes Earley items without end.
_LIMITS = LLParserLimits(max_items_in_row=1024, verbose_errors=False)
_ERROR_LENGTH = 300


class Grammars:
    """An LRU cache of compiled grammars, safe to call from several threads.

    It reads the tokenizer at `prepare`, or when a grammar first needs it.
    """

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, cache_size: int = 64) -> None:
        self._checkpoint, self._vocab_size = checkpoint, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.RLock()
        # The second cache is behind the lock, so that a request's choices compile their grammar once.
        self._compiled, self._compiled_under_lock = (
            lru_cache(cache_size)(self._compile_locked),
            lru_cache(cache_size)(self._compile),
        )

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            self._tokenizer = self._tokenizer or self._load()
            return self._tokenizer

    def prepare(self) -> None:
        """Load the tokenizer now, as a large one holds the GIL for seconds. An unusable one fails only grammars."""
        with suppress(InvalidRequestError):
            _ = self.tokenizer

    def matcher(self, grammar: str, generated: Sequence[int] = ()) -> LLMatcher:
        """Return a new matcher that has consumed the `generated` tokens.

        Its bitmasks depend only on the grammar and the tokens, so a sequence can resume on any worker.
        """
        matcher = self._compiled(grammar).deep_copy()
        matcher.consume_tokens(list(generated))
        return matcher

    def _load(self) -> LLTokenizer:
        try:
            tokenizer = Tokenizer(self._checkpoint)
            eos_ids = [id_ for id_ in tokenizer.eos_token_ids if 0 <= id_ < self._vocab_size]
            return LLTokenizer(tokenizer.to_json(), self._vocab_size, eos_ids)
        except BaseException as error:
            # llguidance panics on some vocabularies, with a class that is no Exception and cannot be imported.
            if not isinstance(error, ValueError | EkidenError) and type(error).__name__ != "PanicException":
                raise
            raise InvalidRequestError("model", f"its tokenizer does not work with grammars: {error}") from None

    def _compile_locked(self, grammar: str) -> LLMatcher:
        with self._lock:
            return self._compiled_under_lock(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError("structured_outputs", " ".join(matcher.get_error().split())[:_ERROR_LENGTH])
        return matcher
