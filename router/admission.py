"""Admission control: the router's limits on the sequences and the bodies that it has at once."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ekiden.core.errors import OverloadedError
from ekiden.router.inputs.offload import SMALL_BODY_BYTES
from ekiden.router.metrics import Metrics
from ekiden.router.outputs.generation import Generation
from ekiden.router.record import RequestRecord

MAX_SEQUENCES = 4096
MAX_BODIES_BYTES = 2**29
LAG_SECONDS = 5.0


class Admission:
    """Counts active and queued sequences. A request is queued until its first token, wherever it waits."""

    def __init__(self, max_queue: int, metrics: Metrics) -> None:
        self._max_queue, self._metrics = max_queue, metrics
        self._generations: dict[Generation, RequestRecord] = {}
        self._leaving: dict[Generation, int] = {}  # The sizes of those that were evicted, and have yet to end.
        self._sequences = self._queued = self._bodies_bytes = 0
        metrics.sequences.set_function(lambda: self._sequences)
        metrics.queued.set_function(lambda: self._queued)

    def check(self, sequences: int = 1) -> None:
        """Raise OverloadedError if there is no room, even without the clients that lag behind their answers.

        An empty queue takes any request, which otherwise might never fit.
        """
        while self._sequences - sum(self._leaving.values()) + sequences > MAX_SEQUENCES:
            if not self._evict_laggard():
                raise OverloadedError(f"this router already has its limit of {MAX_SEQUENCES} sequences")
        if self._queued and self._queued + sequences > self._max_queue:
            raise OverloadedError(f"this router's queue has {self._queued} of at most {self._max_queue} sequences")

    @contextmanager
    def hold_body(self) -> Iterator[Callable[[int], None]]:
        """Give a function that counts a body's bytes as they arrive. Large bodies never keep a small one out."""
        held = 0

        def add(size: int) -> None:
            nonlocal held
            held, self._bodies_bytes = held + size, self._bodies_bytes + size
            if held > SMALL_BODY_BYTES and self._bodies_bytes > MAX_BODIES_BYTES:
                raise OverloadedError(f"this router already holds its limit of {MAX_BODIES_BYTES} bytes of bodies")

        try:
            yield add
        finally:
            self._bodies_bytes -= held

    @contextmanager
    def queue(self, sequences: int = 1) -> Iterator[Callable[[], None]]:
        """Count sequences while the `with` lasts. They are queued until the function that it gives is called."""
        self.check(sequences)
        queued = sequences

        def leave_queue() -> None:
            nonlocal queued
            self._queued, queued = self._queued - queued, 0

        self._sequences, self._queued = self._sequences + sequences, self._queued + sequences
        try:
            yield leave_queue
        finally:
            leave_queue()
            self._sequences -= sequences

    @contextmanager
    def admit(self, generation: Generation, record: RequestRecord) -> Iterator[None]:
        """Count a request while the `with` lasts, and cancel whatever it still runs at the end."""
        with self.queue(generation.size) as generation.on_first_update:
            self._generations[generation] = record
            try:
                yield
            finally:
                generation.cancel()
                self._generations.pop(generation, None)
                self._leaving.pop(generation, None)
                usage = generation.usage
                self._metrics.prompt_tokens.inc(usage.prompt_tokens)
                self._metrics.cached_tokens.inc(usage.cached_tokens)
                self._metrics.generated_tokens.inc(usage.completion_tokens)
                if len(generation.endings) == generation.size:
                    seconds = time.monotonic() - record.arrival
                    self._metrics.observe_answer(seconds, generation.prompt_lengths, generation.endings)

    def _evict_laggard(self) -> bool:
        """End the request whose client has been behind for longest, if that is long enough."""
        laggard = min(self._generations, key=lambda generation: generation.unread_since, default=None)
        if not laggard or time.monotonic() - laggard.unread_since < LAG_SECONDS:
            return False
        record = self._generations.pop(laggard)
        record.interrupt(OverloadedError(f"this router is full, and the client has been behind for {LAG_SECONDS:g} s"))
        self._leaving[laggard] = laggard.size
        return True
