"""A link to a paired peer. It reads in pieces of a size that suits its rate, so a slow link is no stalled one."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ekiden.kv_transfer.transport import Connection, Piece, Read, TransferError, Transport
from ekiden.protos import internal_pb2
from ekiden.protos.internal_pb2_grpc import LenderStub

log = logging.getLogger(__name__)

STALL_SECONDS = 10.0
SLOW_FOR_GPUS = 2e9  # In bytes per second.
# A piece grows fourfold while that is quick, and shrinks once it is slow.
_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 1.0
_LEAST_PIECE, _FIRST_PIECE = 2**15, 2**18
# The largest that crosses a network still ends within a minute if the link drops to 5 Mbit/s.
_MOST_PIECE, _MOST_MAPPED_PIECE = 2**25, 2**30
# The rate is the best of the last pieces, as one may have waited for the event loop. A link that has been avoided for
# being slow is tried again once that is old.
_RATE_PIECES, _RATE_SECONDS = 4, 60
_TELLING_PIECE = 2**22  # A smaller one measures little but latency.


@dataclass
class Traffic:
    """What a worker has read over all its links."""

    received_bytes: int = 0
    read_seconds: float = 0.0


class _Meter:
    """The rate at which one of a peer's tiers is read, and the size of piece that suits it."""

    def __init__(self) -> None:
        self.piece_bytes, self.most_piece_bytes = _FIRST_PIECE, _MOST_PIECE
        self.rates: deque[float] = deque(maxlen=_RATE_PIECES)
        self._read_at = 0.0

    @property
    def rate(self) -> float:
        is_known = len(self.rates) == _RATE_PIECES and time.monotonic() - self._read_at < _RATE_SECONDS
        return max(self.rates) if is_known else 0.0

    def note(self, size: int, seconds: float) -> None:
        if time.monotonic() - self._read_at > _RATE_SECONDS:
            self.rates.clear()
        self.rates.append(size / seconds)
        self._read_at = time.monotonic()
        if seconds > _SLOW_SECONDS:
            self.piece_bytes = max(_LEAST_PIECE, int(size * _SLOW_SECONDS / 2 / seconds))
        elif seconds < _QUICK_SECONDS:
            self.piece_bytes = min(max(self.piece_bytes, 4 * size), self.most_piece_bytes)


class Link:
    """One piece is read at a time, and the transfers take turns. A failed or stalled read breaks it for all of them."""

    def __init__(
        self,
        peer: str,
        stub: LenderStub,
        transport: Transport,
        connection: Connection,
        traffic: Traffic,
        on_change: Callable[[], None],
    ) -> None:
        self.peer, self.stub, self.connection, self.block_bytes = peer, stub, connection, connection.block_bytes
        self.users = 0
        self.broken = ""  # Why.
        self._traffic, self._on_change = traffic, on_change
        self._turn = asyncio.Lock()
        self._meters = _Meter(), _Meter()  # Of the device and the host cache, which UCX may reach in different ways.
        self._mapped: bool | None = None
        self._announced, self._may_warn = 0.0, transport.device.type == "cuda"

    def rate(self, from_host: bool = False) -> float:
        """Its recent bytes per second, or 0 if they are unknown."""
        return self._meters[from_host].rate

    def status(self) -> internal_pb2.Link:
        last_rate, is_recent = max(self._meters[0].rates or self._meters[1].rates, default=0), bool(self.rate())
        return internal_pb2.Link(peer=self.peer, bytes_per_second=last_rate, recent=is_recent, mapped=self._mapped)

    def announce_rate(self) -> None:
        """Tell the routers if the rate is no longer what they know, to within a factor of two."""
        if not self._announced / 2 <= self.rate() <= 2 * self._announced:
            self._announced = self.rate()
            self._on_change()

    async def read_next(self, blocks: Piece, done: int, on_start: Callable[[Read], None]) -> int:
        """Read the piece that follows the first `done` bytes of these blocks, and return its size."""
        async with self._turn:
            if self.broken:
                raise TransferError(self.broken)
            piece, size = self._cut(blocks, done)
            try:
                on_start(read := self.connection.read(piece))
                async with asyncio.timeout(STALL_SECONDS):
                    await read.wait()
            except (TimeoutError, TransferError) as error:
                self.broken = str(error) or f"a read of {size} bytes has stalled for {STALL_SECONDS:.0f} s"
                raise TransferError(self.broken) from None
            self._note_read(blocks.from_host, size, time.monotonic() - read.started)
            return size

    def _cut(self, blocks: Piece, done: int) -> tuple[Piece, int]:
        block_bytes, piece_bytes = self.block_bytes[blocks.group], self._meters[blocks.from_host].piece_bytes
        index, offset = divmod(done, block_bytes)
        if offset or piece_bytes < block_bytes:
            count, size = 1, min(piece_bytes, block_bytes - offset)
            blocks = blocks._replace(part=(offset, size))
        else:
            count = min(piece_bytes // block_bytes, len(blocks.sources) - index)
            size = count * block_bytes
        some = slice(index, index + count)
        return blocks._replace(sources=blocks.sources[some], targets=blocks.targets[some]), size

    def _note_read(self, from_host: bool, size: int, seconds: float) -> None:
        self._traffic.received_bytes += size
        self._traffic.read_seconds += seconds
        self._mapped = self.connection.keep_mapped()
        self._meters[0].most_piece_bytes = _MOST_MAPPED_PIECE if self._mapped else _MOST_PIECE
        self._meters[from_host].note(size, seconds)
        if self._may_warn and not self._mapped and size >= _TELLING_PIECE and 0 < self.rate() < SLOW_FOR_GPUS:
            self._may_warn = False
            log.warning("%s is read at %.2f GB/s: NIXL is probably using TCP, not RDMA", self.peer, self.rate() / 1e9)
        self.announce_rate()
