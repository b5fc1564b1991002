"""The paths that a request can take through a fleet, and which of them a bounded run takes."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Literal, NamedTuple

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.router.fleet.links import DecodeLink, EncoderLink, WorkerLink

_SPARE_BLOCKS = 3  # A prompt's last, its answer's, and the one that admission leaves free.
_SLOTS = 4  # Of recurrent state: the live one, and snapshots of the prefix, the prompt and the answer.


class Path(NamedTuple):
    kind: Literal["local", "hand-off", "pull", "image"]
    target: WorkerLink
    source: WorkerLink | None = None  # The worker whose memory the target reads.

    def __str__(self) -> str:
        return f"{self.kind} {self.source.id} -> {self.target.id}" if self.source else f"{self.kind} {self.target.id}"


class Group(NamedTuple):
    """Workers that pair with each other, and the encoders that pair with them."""

    decodes: list[DecodeLink]
    prefills: list[WorkerLink]
    encoders: list[EncoderLink]

    @property
    def num_links(self) -> int:
        engines, caching = len(self.decodes) + len(self.prefills), len(self._caching)
        return len(self.decodes) * len(self.prefills) + caching * (caching - 1) + len(self.encoders) * engines

    def links(self) -> Iterator[list[Path]]:
        """Yield every link once, in rounds. Each round has every worker in each of its parts."""
        engines, caching = [*self.decodes, *self.prefills], self._caching
        for turn in count():
            paths = [Path("hand-off", *pair) for pair in _pairs(self.decodes, self.prefills, turn)]
            paths += [Path("pull", *pair) for pair in _pairs(caching, caching, turn + 1)]
            paths += [Path("image", *pair) for pair in _pairs(engines, self.encoders, turn)]
            if not paths:
                return
            yield paths

    @property
    def _caching(self) -> list[WorkerLink]:
        return [worker for worker in (*self.decodes, *self.prefills) if worker.status.prefix_cache]


def group_workers(workers: Sequence[WorkerLink]) -> list[Group]:
    """Return the groups that have a decode worker, the one with most of them first."""
    groups: list[Group] = []
    for decode in (worker for worker in workers if isinstance(worker, DecodeLink)):
        if not (group := next((group for group in groups if group.decodes[0].is_like(decode)), None)):
            lenders = [worker for worker in workers if decode.is_like(worker)]
            prefills = [lender for lender in lenders if lender.status.role == "prefill"]
            groups.append(group := Group([], prefills, [link for link in lenders if isinstance(link, EncoderLink)]))
        group.decodes.append(decode)
    return sorted(groups, key=lambda group: -len(group.decodes))


def choose_links(group: Group, most: int) -> list[Path]:
    """Return up to `most` links, but never less than the first round."""
    rounds = group.links()
    first = next(rounds, [])
    return first + list(islice((path for paths in rounds for path in paths), max(0, most - len(first))))


def cache_room(path: Path, tokens: int) -> int:
    """How many prompts this long the path's workers can keep cached while they run, and at least one."""
    blocks = tokens // PAGE_TOKENS + _SPARE_BLOCKS
    statuses = [worker.status for worker in (path.source, path.target) if worker]
    needs = [need for s in statuses for need in ((s.blocks, blocks), (s.window_blocks, blocks), (s.slots, _SLOTS))]
    return max(1, min(pool["total"] // each for pool, each in needs if pool))


def _pairs(
    targets: Sequence[WorkerLink], sources: Sequence[WorkerLink], shift: int
) -> list[tuple[WorkerLink, WorkerLink]]:
    """One diagonal of the table of all pairs, or none once `shift` is past the last."""
    if shift >= min(len(targets), len(sources)):
        return []
    if len(targets) >= len(sources):
        return [(target, sources[(index + shift) % len(sources)]) for index, target in enumerate(targets)]
    return [(targets[(index + shift) % len(targets)], source) for index, source in enumerate(sources)]
