"""Grammar bitmasks for structured outputs: which tokens each sequence's grammar allows next."""

import os
import threading
import time
from concurrent.futures import Future
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from ekiden.core.grammars import Grammars
from ekiden.core.threads import in_new_thread
from ekiden.scheduler.sequence import Sequence

_MAX_THREADS = 8
# Beside the steps. So many choices with one grammar take the cores neither from those nor from other grammars.
_THREADS_FOR_A_GRAMMAR = max(1, min(_MAX_THREADS, len(os.sched_getaffinity(0)) // 4))
_LARGE_GRAMMAR_CHARACTERS = 2**14  # Its masks are suspected of being slow from the start.
SLOW_MASK_SECONDS = 0.01
_USUAL_MASK_SECONDS = 0.0005


class GrammarBitmasks:
    """Keeps each sequence's grammar matcher, under its `matcher_id`. Call it on the runner's thread.

    A step asks for its bitmasks after it has queued its forward pass, so the device works while they are made.
    """

    def __init__(self, grammars: Grammars, vocab_size: int) -> None:
        self.suspects: set[int] = set()  # The matchers whose masks may be slow. Any thread may take them.
        self._grammars, self._vocab_size = grammars, vocab_size
        self._matchers: dict[int, Future[LLMatcher | None]] = {}
        self._threads_by_grammar = WeakValueDictionary[str, threading.Semaphore]()
        self._allowances: dict[int, threading.Semaphore] = {}  # Each matcher's entry of those.
        self._rows: dict[int, int] = {}
        self._last_matchers: list[LLMatcher] = []
        self._pending_tokens: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def prepare(self, id_: int, grammar: str, generated: list[int]) -> Future[LLMatcher | None]:
        """Make a matcher, beside the steps. Its sequence may join once that is done."""
        threads = self._threads_by_grammar.setdefault(grammar, threading.Semaphore(_THREADS_FOR_A_GRAMMAR))
        self._allowances[id_] = threads

        def make() -> LLMatcher | None:
            with threads:
                return self._grammars.matcher(grammar, generated) if id_ in self._allowances else None

        self._matchers[id_] = in_new_thread(make)
        if len(grammar) > _LARGE_GRAMMAR_CHARACTERS:
            self.suspects.add(id_)
        return self._matchers[id_]

    def mask_ahead(self, id_: int) -> Future[bool]:
        """Make a matcher's next mask beside the steps, and say whether that was slow. The matcher keeps it."""
        self._consume_pending()
        matcher, threads = self._matcher(id_), self._allowances[id_]

        def is_slow() -> bool:
            with threads:
                start = time.thread_time()
                if id_ in self._allowances:
                    matcher.compute_bitmask()
                return time.thread_time() - start > SLOW_MASK_SECONDS

        return in_new_thread(is_slow)

    def forget(self, id_: int) -> None:
        del self._matchers[id_], self._allowances[id_]
        self.suspects.discard(id_)

    def join(self, sequence: Sequence) -> None:
        self._rows[sequence.row] = sequence.matcher_id

    def masks(self, rows: list[int]) -> tuple[NDArray[np.uint8], list[bool]]:
        """Return a bit for each row and token, and whether each row's grammar has failed. `advance` must follow."""
        self._consume_pending()
        ids, start = [self._rows[row] for row in rows], time.monotonic()
        self._last_matchers = list(map(self._matcher, ids))
        masks = allocate_token_bitmask(len(rows), self._vocab_size)
        fill_next_token_bitmask_par(
            self._threads, [(matcher, index) for index, matcher in enumerate(self._last_matchers)], masks
        )
        if time.monotonic() - start > 2 * SLOW_MASK_SECONDS + len(rows) * _USUAL_MASK_SECONDS:
            self.suspects.update(ids)
        masks[failed := [matcher.is_error() for matcher in self._last_matchers]] = -1
        return masks.view(np.uint8), failed

    def advance(self, tokens: torch.Tensor) -> None:
        """Queue the tokens that were sampled under the last masks. The matchers consume them before the next masks."""
        on_host = tokens.to("cpu", non_blocking=True)
        self._pending_tokens = on_host, torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def _matcher(self, id_: int) -> LLMatcher:
        matcher = self._matchers[id_].result()
        assert matcher
        return matcher

    def _consume_pending(self) -> None:
        if self._pending_tokens:
            (tokens, copied), self._pending_tokens = self._pending_tokens, None
            if copied:
                copied.synchronize()
            for matcher, token in zip(self._last_matchers, tokens.tolist(), strict=True):
                matcher.consume_token(token)

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
