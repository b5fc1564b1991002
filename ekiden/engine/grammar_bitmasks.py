"""Grammar bitmasks for structured outputs: which tokens each sequence's grammar allows next."""

import os
from functools import cached_property

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from ekiden.core.grammars import Grammars
from ekiden.scheduler.sequence import Sequence

_MAX_THREADS = 8


class GrammarBitmasks:
    """Keeps each row's grammar matcher.

    A step asks for its bitmasks after it has queued its forward pass, so the device works while they are made.
    """

    def __init__(self, grammars: Grammars, vocab_size: int) -> None:
        self._grammars, self._vocab_size = grammars, vocab_size
        self._matchers: dict[int, LLMatcher] = {}  # By row.
        self._last_matchers: list[LLMatcher] = []
        self._pending_tokens: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def join(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence.row, None)
        if sequence.sampling and (grammar := sequence.sampling.grammar):
            generated = sequence.tokens[sequence.prompt_length :]
            self._matchers[sequence.row] = sequence.matcher or self._grammars.matcher(grammar, generated)

    def masks(self, rows: list[int]) -> tuple[NDArray[np.uint8], list[bool]]:
        """Return a bit for each row and token, and whether each row's grammar has failed. `advance` must follow."""
        if self._pending_tokens:
            tokens, copied = self._pending_tokens
            if copied:
                copied.synchronize()
            for matcher, token in zip(self._last_matchers, tokens.tolist(), strict=True):
                matcher.consume_token(token)
        self._last_matchers = [self._matchers[row] for row in rows]
        masks = allocate_token_bitmask(len(rows), self._vocab_size)
        fill_next_token_bitmask_par(
            self._threads, [(matcher, index) for index, matcher in enumerate(self._last_matchers)], masks
        )
        masks[failed := [matcher.is_error() for matcher in self._last_matchers]] = -1
        return masks.view(np.uint8), failed

    def advance(self, tokens: torch.Tensor) -> None:
        """Queue the tokens that were sampled under the last masks. The matchers consume them before the next masks."""
        on_host = tokens.to("cpu", non_blocking=True)
        self._pending_tokens = on_host, torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
