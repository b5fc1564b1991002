"""Drives the engine from the event loop, so that coroutines can own sequences without locks."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from ekiden.engine.engine import Engine
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import StepResult


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self.busy_since: float | None = None  # When the oldest step in flight became the oldest.
        self._wake = asyncio.Event()
        self._listeners: dict[Sequence, Callable[[], None]] = {}
        self._waiters: dict[Sequence, dict[asyncio.Event, Callable[[], bool]]] = {}

    @contextmanager
    def hold(self, sequence: Sequence, on_change: Callable[[], None] | None = None) -> Iterator[None]:
        """Add the sequence to the scheduler, and remove it when the `with` ends. Only meanwhile may it have blocks."""
        if on_change:
            self._listeners[sequence] = on_change
        self._scheduler.add(sequence)
        self._wake.set()
        try:
            yield
        finally:
            self._listeners.pop(sequence, None)
            self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, even one that was never held, so that its siblings stop waiting for it."""
        self._scheduler.remove(sequence)
        self._wake.set()

    async def until(self, sequence: Sequence, condition: Callable[[], bool]) -> None:
        """Wait for `condition`, which is tested whenever the sequence changes."""
        if condition():
            return
        waiters = self._waiters.setdefault(sequence, {})
        waiters[met := asyncio.Event()] = condition
        try:
            await met.wait()
        finally:
            del waiters[met]
            if not waiters:
                del self._waiters[sequence]

    @contextmanager
    def embed(self, sequence: Sequence, rows: Mapping[int, int], end: int) -> Iterator[None]:
        """Let steps that are scheduled during the `with` compute up to `end`, from these embedding pool rows."""
        self._scheduler.set_embeddings(sequence, rows, end)
        self._wake.set()
        try:
            yield
        finally:
            self._scheduler.set_embeddings(sequence, {}, 0)

    def hold_back(self, sequence: Sequence, masked_length: float) -> None:
        """Give the sequence no step while it is longer than this."""
        self._scheduler.hold_back(sequence, masked_length)
        self._wake.set()

    def received(self, sequence: Sequence, cached_tokens: int = 0, scores: Iterable[bytes] = ()) -> None:
        """Note that a sequence's transfer is complete."""
        self._scheduler.received(sequence, cached_tokens, scores)
        self._wake.set()

    @contextmanager
    def receiving(self, sequence: Sequence) -> Iterator[None]:
        """Give up the sequence's transfer as soon as the `with` fails, though a read may still hold its blocks."""
        try:
            yield
        except BaseException:
            self._scheduler.abandon(sequence)
            self._wake.set()
            raise

    async def run(self) -> None:
        """Schedule and commit steps for ever. A failed step ends this, and with it the worker."""
        engine, event_loop = self._engine, asyncio.get_running_loop()
        watched: Future[StepResult] | None = None

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # A step can outlast the event loop.
                event_loop.call_soon_threadsafe(self._wake.set)

        engine.host_cache.on_done = wake
        while True:
            self._wake.clear()
            while engine.in_flight and engine.in_flight[0].done():
                engine.collect()
            engine.fill()
            self._notify()
            if not engine.in_flight:
                self.busy_since = None
            elif engine.in_flight[0] is not watched:
                watched, self.busy_since = engine.in_flight[0], time.monotonic()
                watched.add_done_callback(wake)
            await self._wake.wait()

    def _notify(self) -> None:
        for sequence in self._scheduler.take_changed():
            if listener := self._listeners.get(sequence):
                listener()
            for met, condition in self._waiters.get(sequence, {}).items():
                if condition():
                    met.set()
