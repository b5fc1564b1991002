"""Long work on the event loop goes in short slices, which take turns, so that streams go on between any two."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

SLICE_SECONDS = 0.002
SLICE_BYTES = 2**16
_LONGEST_GAP_SECONDS = 0.03  # A token takes several rounds of the loop, and a trip to its worker and back.


class Throttle:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def turn(self) -> None:
        """Wait for the event loop to go round. It lets one caller go on each time, however many there are."""
        async with self._lock:
            await asyncio.sleep(0)


class CopyPacer:
    """Makes gRPC's copies of the messages that it receives in a thread, with a gap after each long one.

    gRPC copies a message twice when its reader resumes. Only the first copy holds the GIL.
    """

    def __init__(self) -> None:
        self._thread, self._gap_end = ThreadPoolExecutor(1, "ekiden-receive"), 0.0

    async def receive(self, read: Awaitable[Any]) -> Any:
        """Await `read`, but resume it only in its turn. A slow sender holds nothing meanwhile."""
        step = _advance(steps := read.__await__())
        while asyncio.isfuture(step):
            try:
                await asyncio.wait([step])
            except asyncio.CancelledError:
                step.cancel()
                self._thread.submit(self._resume, steps)  # Only this frees a message that has come.
                raise
            step = await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._resume, steps)))
        return step

    def _resume(self, steps: Iterator[Any]) -> Any:
        if (gap := self._gap_end - time.monotonic()) > 0:
            time.sleep(gap)
        start, step = time.monotonic(), _advance(steps)
        if (seconds := time.monotonic() - start) > SLICE_SECONDS:
            self._gap_end = time.monotonic() + min(seconds, _LONGEST_GAP_SECONDS)
        return step


def _advance(steps: Iterator[Any]) -> Any:
    """Run a coroutine until it waits. Return the future that it waits for, or its result."""
    try:
        return next(steps)
    except StopIteration as end:
        return end.value


def in_slices(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join pieces that are made on demand into slices, each of which takes little time and memory."""
    held, size, due = [], 0, time.monotonic() + SLICE_SECONDS
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= SLICE_BYTES or time.monotonic() > due:
            yield b"".join(held)
            held, size, due = [], 0, time.monotonic() + SLICE_SECONDS
    if held:
        yield b"".join(held)
