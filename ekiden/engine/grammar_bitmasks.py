"""Which tokens each sequence's grammar allows next."""

import os
from functools import cached_property

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from ekiden.core.grammars import Grammars
from ekiden.scheduler.sequence import Sequence

_MOST_THREADS = 8


class GrammarBitmasks:
    """A step asks for its masks after it has queued its forward pass, so the device works while they are made."""

    def __init__(self, grammars: Grammars, vocab_size: int) -> None:
        self._grammars, self._vocab_size = grammars, vocab_size
        self._matchers: dict[int, LLMatcher] = {}  # By row.
        self._last: list[LLMatcher] = []
        self._unread: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def join(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence.row, None)
        if sequence.sampling and (grammar := sequence.sampling.grammar):
            generated = sequence.tokens[sequence.prompt_length :]
            self._matchers[sequence.row] = sequence.matcher or self._grammars.matcher(grammar, generated)

    def masks(self, rows: list[int]) -> tuple[NDArray[np.uint8], list[bool]]:
        """A bit for each row and token, and whether the row's grammar has failed. `advance` must follow."""
        if self._unread:
            tokens, arrived = self._unread
            if arrived:
                arrived.synchronize()
            for matcher, token in zip(self._last, tokens.tolist(), strict=True):
                matcher.consume_token(token)
        self._last = [self._matchers[row] for row in rows]
        masks = allocate_token_bitmask(len(rows), self._vocab_size)
        fill_next_token_bitmask_par(self._threads, [(one, index) for index, one in enumerate(self._last)], masks)
        masks[failed := [matcher.is_error() for matcher in self._last]] = -1
        return masks.view(np.uint8), failed

    def advance(self, tokens: torch.Tensor) -> None:
        """By the tokens that were drawn under the last masks. They are read only when the next masks are wanted."""
        on_host = tokens.to("cpu", non_blocking=True)
        self._unread = on_host, torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
