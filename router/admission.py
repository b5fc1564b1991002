"""Admission control: the router's limits on the sequences that it has at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from ekiden.core.errors import EkidenError, OverloadedError
from ekiden.router.metrics import Metrics
from ekiden.router.outputs.generation import Generation

MAX_SEQUENCES = 4096


class Admission:
    """Counts active and queued sequences. A request is queued until its first token, wherever it waits."""

    def __init__(self, max_queue: int, metrics: Metrics) -> None:
        self._max_queue, self._metrics = max_queue, metrics
        self._generations: set[Generation] = set()
        self._sequences = self._queued = 0
        metrics.sequences.set_function(lambda: self._sequences)
        metrics.queued.set_function(lambda: self._queued)

    def check(self, sequences: int = 1) -> None:
        """Raise OverloadedError if there is no room.

        An empty queue takes any request, which otherwise might never fit.
        """
        if self._sequences + sequences > MAX_SEQUENCES:
            raise OverloadedError(f"this router already has its limit of {MAX_SEQUENCES} sequences")
        if self._queued and self._queued + sequences > self._max_queue:
            raise OverloadedError(f"this router's queue has {self._queued} of at most {self._max_queue} sequences")

    @contextmanager
    def admit(self, sequences: int) -> Iterator[Generation]:
        """Count a request while the `with` lasts, and cancel whatever it still runs at the end."""
        self.check(sequences)
        queued = sequences

        def leave_queue() -> None:
            nonlocal queued
            self._queued, queued = self._queued - queued, 0

        self._generations.add(generation := Generation(leave_queue))
        self._sequences, self._queued = self._sequences + sequences, self._queued + sequences
        try:
            yield generation
        finally:
            generation.cancel()
            leave_queue()
            self._generations.remove(generation)
            self._sequences -= sequences
            self._metrics.prompt_tokens.inc(generation.usage.prompt_tokens)
            self._metrics.cached_tokens.inc(generation.usage.cached_tokens)
            self._metrics.generated_tokens.inc(generation.usage.completion_tokens)

    def fail_all(self, error: EkidenError) -> None:
        for generation in self._generations:
            generation.fail(error)
