"""Long work on the event loop goes in short slices, which take turns, so that streams go on between any two."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress
from typing import Any

SLICE_SECONDS = 0.002
SLICE_BYTES = 2**16


class Throttle:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def turn(self) -> None:
        """Wait for the event loop to go round. It lets one caller go on each time, however many there are."""
        async with self._lock:
            await asyncio.sleep(0)


class CopyPacer:
    """Leaves a gap between the copies of large messages. gRPC makes each in one go, when its reader resumes."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def receive(self, read: Awaitable[Any]) -> Any:
        """Await `read`, but resume it only in its turn. A slow sender holds nothing meanwhile."""
        steps = read.__await__()
        try:
            arrival = next(steps)
            while True:
                try:
                    await asyncio.wait([arrival])
                    await self._lock.acquire()
                except asyncio.CancelledError:
                    arrival.cancel()
                    with suppress(Exception, asyncio.CancelledError):  # Only this frees a message that has come.
                        next(steps)
                    raise
                arrival = self._resume(steps)
        except StopIteration as end:
            return end.value

    def _resume(self, steps: Iterator[Any]) -> Any:
        start = time.monotonic()
        try:
            return next(steps)
        finally:
            if time.monotonic() - start > SLICE_SECONDS:
                asyncio.get_running_loop().call_later(SLICE_SECONDS, self._lock.release)
            else:
                self._lock.release()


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
