"""Grammar bitmasks for structured outputs: which tokens each sequence's grammar allows next."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple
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
_LARGE_GRAMMAR_CHARACTERS = 2**14  # Its masks are suspected of being slow from the start, and it gets no scout.
SLOW_MASK_SECONDS = 0.01
_USUAL_MASK_SECONDS = 0.0005


class _Copy(NamedTuple):
    """Tokens on their way to the host."""

    tokens: torch.Tensor
    copied: torch.cuda.Event | None

    @classmethod
    def of(cls, tokens: torch.Tensor) -> "_Copy":
        on_host = tokens.to("cpu", non_blocking=True)
        return cls(on_host, torch.cuda.current_stream().record_event() if tokens.is_cuda else None)

    def wait(self) -> list[int]:
        if self.copied:
            self.copied.synchronize()
        return self.tokens.tolist()


@dataclass(slots=True)
class _Grammar:
    """One sequence's place in its grammar."""

    matcher: LLMatcher
    # A second one, which runs ahead through drafts. A copy would share its lexer, so a rejected draft could fail both.
    scout: LLMatcher | None
    next_mask: bytes | None = None  # If it was made beside the steps.


class _Run(NamedTuple):
    """One sequence's samples in a step."""

    grammar: _Grammar
    first: int
    drafts: list[int]  # Those that have a mask after them.


class GrammarBitmasks:
    """Keeps each sequence's grammar matcher, under its `matcher_id`. Call it on the runner's thread.

    A step asks for its bitmasks after it has queued its forward pass, so the device works while they are made.
    """

    def __init__(self, grammars: Grammars, vocab_size: int, has_drafts: bool) -> None:
        self.suspects: set[int] = set()  # The matchers whose masks may be slow. Any thread may take them.
        self._grammars, self._vocab_size, self._has_drafts = grammars, vocab_size, has_drafts
        self._matchers: dict[int, Future[_Grammar | None]] = {}
        self._threads_by_grammar = WeakValueDictionary[str, threading.Semaphore]()
        self._allowances: dict[int, threading.Semaphore] = {}  # Each matcher's entry of those.
        self._rows: dict[int, int] = {}
        self._last_runs: list[_Run] = []
        self._drafts: _Copy | None = None
        self._pending_tokens: _Copy | None = None

    def prepare(self, id_: int, grammar: str, generated: list[int]) -> Future[_Grammar | None]:
        """Make a matcher, beside the steps. Its sequence may join once that is done."""
        threads = self._threads_by_grammar.setdefault(grammar, threading.Semaphore(_THREADS_FOR_A_GRAMMAR))
        self._allowances[id_], is_large = threads, len(grammar) > _LARGE_GRAMMAR_CHARACTERS

        def make() -> _Grammar | None:
            with threads:
                if id_ not in self._allowances:
                    return None
                matcher = self._grammars.matcher(grammar, generated)
                if is_large:
                    return _Grammar(matcher, None, matcher.compute_bitmask())
                return _Grammar(matcher, self._grammars.matcher(grammar, generated) if self._has_drafts else None)

        self._matchers[id_] = in_new_thread(make)
        if is_large:
            self.suspects.add(id_)
        return self._matchers[id_]

    def mask_ahead(self, id_: int) -> Future[bool]:
        """Make a matcher's next mask beside the steps, and say whether that was slow."""
        self._consume_pending()
        grammar, threads = self._grammar(id_), self._allowances[id_]

        def is_slow() -> bool:
            with threads:
                start = time.thread_time()
                if id_ in self._allowances and not grammar.next_mask:
                    grammar.next_mask = grammar.matcher.compute_bitmask()
                return time.thread_time() - start > SLOW_MASK_SECONDS

        return in_new_thread(is_slow)

    def forget(self, id_: int) -> None:
        del self._matchers[id_], self._allowances[id_]
        self.suspects.discard(id_)

    def join(self, sequence: Sequence) -> None:
        self._rows[sequence.row] = sequence.matcher_id

    def expect(self, drafts: torch.Tensor) -> None:
        """Queue what stands in the place of each sample of the next masks."""
        self._drafts = _Copy.of(drafts)

    def masks(self, rows: list[int]) -> tuple[NDArray[np.uint8], list[int], list[int]]:
        """Return a bit for each sample and token, the samples whose grammar has failed, and those that got no mask.

        A row is repeated for each of its drafts. `advance` must follow.
        """
        self._consume_pending()
        drafts, self._drafts, self._last_runs = self._drafts.wait() if self._drafts else [], None, []
        start, masks, work = time.monotonic(), allocate_token_bitmask(len(rows), self._vocab_size), []
        for row, (first, *later) in groupby(range(len(rows)), rows.__getitem__):
            grammar = self._grammar(self._rows[row])
            self._last_runs.append(_Run(grammar, first, drafts[first : first + len(later)]))
            if grammar.next_mask:
                masks[first], grammar.next_mask = np.frombuffer(grammar.next_mask, np.int32, masks.shape[1]), None
            else:
                work.append((grammar.matcher, first))
        self._fill(work, masks)
        failed = [first for grammar, first, _ in self._last_runs if grammar.matcher.is_error()]
        lacking = self._scout(masks) if drafts else []
        if time.monotonic() - start > 2 * SLOW_MASK_SECONDS + len(rows) * _USUAL_MASK_SECONDS:
            self.suspects.update(map(self._rows.__getitem__, rows))
        masks[failed + lacking] = -1
        return masks.view(np.uint8), failed, lacking

    def advance(self, tokens: torch.Tensor) -> None:
        """Queue the tokens that were sampled under the last masks. The matchers consume them before the next masks."""
        self._pending_tokens = _Copy.of(tokens)

    def _scout(self, masks: NDArray[np.int32]) -> list[int]:
        """Make the masks that follow drafts, until a grammar refuses one. Returns the samples after those."""
        runs = going = [run for run in self._last_runs if run.drafts]
        lacking, depth, consumed = [], 0, Counter[int]()
        while going := [run for run in going if depth < len(run.drafts)]:
            work = {
                first: scout
                for grammar, first, drafts in going
                if (scout := grammar.scout) and scout.try_consume_tokens([drafts[depth]])
            }
            consumed.update(work.keys())
            depth += 1
            self._fill([(scout, first + depth) for first, scout in work.items()], masks)
            for _, first, drafts in going:
                if first not in work or work[first].is_error():
                    lacking.append(first + depth)
                    del drafts[depth - 1 :]
        for grammar, first, _ in runs:
            if grammar.scout and (grammar.scout.is_error() or not grammar.scout.rollback(consumed[first])):
                grammar.scout = None
        return lacking

    def _fill(self, work: list[tuple[LLMatcher, int]], masks: NDArray[np.int32]) -> None:
        if work:
            fill_next_token_bitmask_par(self._threads, work, masks)

    def _grammar(self, id_: int) -> _Grammar:
        grammar = self._matchers[id_].result()
        assert grammar
        return grammar

    def _consume_pending(self) -> None:
        if not self._pending_tokens:
            return
        tokens, self._pending_tokens = self._pending_tokens.wait(), None
        for grammar, first, drafts in self._last_runs:
            accepted = next((at for at, draft in enumerate(drafts) if draft != tokens[first + at]), len(drafts))
            for token in tokens[first : first + accepted + 1]:
                grammar.matcher.consume_token(token)
                if grammar.scout:
                    grammar.scout.consume_token(token)

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
