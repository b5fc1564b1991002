"""The placement policy. A worker's cost is its load, plus the prompt's blocks that its prefix cache lacks."""

from collections.abc import Callable, Sequence, Set
from typing import Generic, NamedTuple, Protocol, TypeVar

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.router.placement.prefix_index import PrefixIndex
from ekiden.scheduler.sequence import decode_load

# In blocks of load. A miss is work for the whole fleet and a second copy in its caches, where a queue is only a delay.
# Decode's loads differ by whole sequences, which a conversation should not move for.
PREFILL_MISS_COST, DECODE_MISS_COST = 2, 8
# Prefill's queues are often empty, and then the first worker to have a system prompt would get all its conversations.
PREFILL_RECENT_WORK_COST = 128


class Candidate(Protocol):
    weights: str
    peers: Set[str]  # The workers that it has paired with, to borrow their blocks.

    def takes(self, length: int) -> bool: ...


Decode = TypeVar("Decode", bound=Candidate)
Prefill = TypeVar("Prefill", bound=Candidate)


class Demand(NamedTuple):
    """What placement needs to know about a prompt."""

    keys: Sequence[int]  # The prefix cache keys of its whole, reusable blocks.
    tokens: int
    longest: int  # The length in tokens that it may grow to.
    choices: int = 1
    encoders: Set[str] = frozenset()  # The encoders that hold its images.
    avoid: object = None  # A prefill worker to take only if there is no other.
    weights: str | None = None  # The digest of the weights that have generated its answer so far.


class Placement(Generic[Decode, Prefill]):
    def __init__(self, on_placement: Callable[[str, int], None], seed: int | None = None) -> None:
        self.decodes, self.prefills = PrefixIndex[Decode](seed), PrefixIndex[Prefill](seed)
        self._on_placement = on_placement

    def place(self, demand: Demand, now: float, needs_prefill: bool = False) -> tuple[Decode, Prefill | None] | None:
        """Choose the cheapest decode worker that fits and a prefill worker paired with it, and add the load to them."""
        for id_, decode, cached in self.decodes.rank(demand.keys, DECODE_MISS_COST):
            if not decode.takes(demand.longest) or (demand.weights and demand.weights != decode.weights):
                continue
            chosen = self._choose_prefill(demand, decode)
            if chosen or not needs_prefill:
                self._add(self.decodes, id_, decode_load(demand.tokens, PAGE_TOKENS) * demand.choices, now)
                if chosen and cached < len(demand.keys):
                    self._add(self.prefills, chosen[0], len(demand.keys) - chosen[2], now)
                return decode, chosen[1] if chosen else None
        return None

    def note_placement(self, id_: str, blocks: int, now: float) -> None:
        """Count a placement that another router has made."""
        for index in self.decodes, self.prefills:
            index.note_placement(id_, blocks, now)

    def _choose_prefill(self, demand: Demand, decode: Decode) -> tuple[str, Prefill, int] | None:
        avoided = None
        for entry in (
            self.prefills.rank(demand.keys, PREFILL_MISS_COST, PREFILL_RECENT_WORK_COST) if decode.peers else ()
        ):
            id_, prefill, _ = entry
            if id_ in decode.peers and prefill.takes(demand.longest) and demand.encoders <= prefill.peers:
                if prefill is not demand.avoid:
                    return entry
                avoided = entry
        return avoided

    def _add(self, index: PrefixIndex[Decode] | PrefixIndex[Prefill], id_: str, blocks: int, now: float) -> None:
        index.note_placement(id_, blocks, now)
        self._on_placement(id_, blocks)
