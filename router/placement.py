"""Which workers get a sequence."""

from collections.abc import Iterable, Mapping, Set
from itertools import count
from typing import NamedTuple, TypeVar

from ekiden.router.links import DecodeLink, WorkerLink

# How long a request under way waits for a worker, and how often it looks.
WORKER_WAIT_SECONDS = 60.0
RETRY_SECONDS = 0.1
_Link = TypeVar("_Link", bound=WorkerLink)


class Route(NamedTuple):
    decode: DecodeLink
    prefill: WorkerLink | None


class Placement:
    """The least loaded worker of each role. Equals take turns."""

    def __init__(self, decodes: Mapping[str, DecodeLink], prefills: Mapping[str, WorkerLink]) -> None:
        self._decodes, self._prefills = decodes, prefills
        self._clock = count(1)

    def place(self, length: int, avoid: WorkerLink | None = None, encoders: Set[str] = frozenset()) -> Route | None:
        """For a sequence that may grow to `length`, with its images on these encoders.

        `avoid` is chosen only if there is no other.
        """
        decode = self._choose(self._decodes.values(), length, avoid)
        if not decode:
            return None
        paired = filter(None, map(self._prefills.get, decode.peers))
        return Route(decode, self._choose((one for one in paired if encoders <= set(one.peers)), length, avoid))

    def _choose(self, workers: Iterable[_Link], length: int, avoid: WorkerLink | None) -> _Link | None:
        fitting = (worker for worker in workers if worker.status.max_model_len >= length)
        best = min(fitting, key=lambda worker: (worker is avoid, worker.load, worker.last_chosen), default=None)
        if best:
            best.last_chosen = next(self._clock)
        return best
