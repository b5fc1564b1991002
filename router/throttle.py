"""Long work on the event loop goes in short slices, which take turns, so that streams go on between any two."""

import asyncio
import time
from collections.abc import Iterable, Iterator

SLICE_SECONDS = 0.002
SLICE_BYTES = 2**16


class Throttle:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def turn(self) -> None:
        """Wait for the event loop to go round. It lets one caller go on each time, however many there are."""
        async with self._lock:
            await asyncio.sleep(0)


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
