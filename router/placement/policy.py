"""The placement policy: which workers get a prompt, which of them computes it, and who has its prefix.

A worker's rank is its load, plus the prompt's blocks that its prefix cache lacks.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.router.placement.costs import Pace, handoff_cost, local_cost, local_limit
from ekiden.router.placement.prefix_index import PrefixIndex
from ekiden.scheduler.sequence import decode_load

# In blocks of load. A miss is work for the whole fleet and a second copy in its caches, where a queue is only a delay.
# Decode's loads differ by whole sequences, which a conversation should not move for.
PREFILL_MISS_COST, DECODE_MISS_COST = 2, 8
# Prefill's queues are often empty, and then the first worker to have a system prompt would get all its conversations.
PREFILL_RECENT_WORK_COST = 128


class Candidate(Protocol):
    id: str
    weights: str
    shared_device: str  # Equal for the workers that time-slice a device, or empty.
    pace: Pace

    def takes(self, length: int) -> bool: ...

    def can_borrow_from(self, lender: Any) -> bool: ...

    def block_seconds(self, lender: str) -> float:
        """How long it takes to read a block from that worker, or 0 if that is unknown."""


Decode = TypeVar("Decode", bound=Candidate)
Prefill = TypeVar("Prefill", bound=Candidate)


class Demand(NamedTuple):
    """What placement needs to know about a prompt."""

    keys: Sequence[int]  # The prefix cache keys of its whole, reusable blocks.
    tokens: int
    longest: int  # The length in tokens that it may grow to.
    choices: int = 1
    encoders: Collection[object] = ()  # The encoders that its images are offered to.
    avoid: object = None  # A prefill worker to take only if there is no other.
    weights: str | None = None  # The digest of the weights that have generated its answer so far.


class Route(NamedTuple, Generic[Decode, Prefill]):
    decode: Decode
    prefill: Prefill | None
    local_tokens: float = 0  # Decode computes up to this many uncached tokens itself.
    holder: Decode | Prefill | None = None  # A worker with a longer prefix than decode's,
    held_tokens: int = 0  # and its length.
    local_reason: str = ""  # Why it has no prefill worker, though one is up.


class Placement(Generic[Decode, Prefill]):
    def __init__(
        self, on_placement: Callable[[str, int], None], always_hand_off: bool = False, seed: int | None = None
    ) -> None:
        self.decodes, self.prefills = PrefixIndex[Decode](seed), PrefixIndex[Prefill](seed)
        self.always_hand_off, self._on_placement = always_hand_off, on_placement

    def place(self, demand: Demand, now: float) -> Route[Decode, Prefill] | None:
        """Choose the cheapest decode worker that fits, and the rest of its route, and add the load to them."""
        for _, decode, cached in self.decodes.rank(demand.keys, DECODE_MISS_COST):
            if not decode.takes(demand.longest) or (demand.weights and demand.weights != decode.weights):
                continue
            if not all(map(decode.can_borrow_from, demand.encoders)):
                continue
            prefill, at_prefill = self._choose_prefill(demand, decode)
            holder, held = self._find_holder(demand.keys, decode, cached, prefill, at_prefill)
            route = Route(decode, prefill, 0, holder, held * PAGE_TOKENS)
            route = route._replace(local_tokens=self._local_tokens(route, demand, cached, at_prefill))
            self._count(route, demand, now)
            return route
        return None

    def held_tokens(self, keys: Sequence[int]) -> int:
        """The longest prefix that any worker is known to hold."""
        longest = (next(index.holders(keys, 0), (None, 0))[1] for index in (self.decodes, self.prefills))
        return max(longest) * PAGE_TOKENS

    def note_placement(self, id_: str, blocks: int, now: float) -> None:
        """Count a placement that another router has made."""
        for index in self.decodes, self.prefills:
            index.note_placement(id_, blocks, now)

    def _choose_prefill(self, demand: Demand, decode: Decode) -> tuple[Prefill | None, int]:
        """Returns it with its count of cached blocks."""
        avoided: tuple[Prefill | None, int] = None, 0
        for _, prefill, cached in self.prefills.rank(demand.keys, PREFILL_MISS_COST, PREFILL_RECENT_WORK_COST):
            if not (decode.can_borrow_from(prefill) and prefill.takes(demand.longest)):
                continue
            if all(map(prefill.can_borrow_from, demand.encoders)):
                if prefill is not demand.avoid:
                    return prefill, cached
                avoided = prefill, cached
        return avoided

    def _find_holder(
        self, keys: Sequence[int], decode: Decode, cached: int, prefill: Prefill | None, at_prefill: int
    ) -> tuple[Decode | Prefill | None, int]:
        """The worker with the longest prefix, unless that is decode itself, and that prefix's blocks."""
        best: tuple[Decode | Prefill | None, int] = (prefill, at_prefill) if at_prefill > cached else (None, cached)
        for index in self.decodes, self.prefills:
            usable = (found for found in index.holders(keys, best[1]) if decode.can_borrow_from(found[0]))
            best = next(usable, best)
        return best

    def _local_tokens(self, route: Route[Decode, Prefill], demand: Demand, at_decode: int, at_prefill: int) -> float:
        decode, prefill, _, holder, held_tokens, _ = route
        if not prefill or self.always_hand_off:
            return 0
        if decode.shared_device and decode.shared_device == prefill.shared_device:
            return math.inf  # The streams pause for the prompt either way, so a hand-off would only add to that.

        def pull_seconds(borrower: Candidate, cached: int) -> float:
            block_seconds = min(
                borrower.block_seconds((holder or decode).id), borrower.pace.token_seconds * PAGE_TOKENS
            )
            return (held_tokens // PAGE_TOKENS - cached) * block_seconds

        block_seconds = decode.block_seconds(prefill.id)
        reading = pull_seconds(prefill, at_prefill) + (held_tokens // PAGE_TOKENS - at_decode) * block_seconds
        queue = replace(prefill.pace, prompt_tokens=self.prefills.load(prefill.id) * PAGE_TOKENS)
        handoff = handoff_cost(decode.pace, queue, reading, block_seconds / PAGE_TOKENS)
        return local_limit(
            local_cost(decode.pace, pull_seconds(decode, at_decode)), handoff, demand.tokens - held_tokens
        )

    def _count(self, route: Route[Decode, Prefill], demand: Demand, now: float) -> None:
        """Add the placement to the workers' loads, until they report it."""
        decode, prefill, new_tokens = route.decode, route.prefill, demand.tokens - 1 - route.held_tokens
        self._add(self.decodes, decode.id, decode_load(demand.tokens, PAGE_TOKENS) * demand.choices, now)
        decode.pace.sequences += demand.choices
        is_long = new_tokens > max(route.local_tokens, PAGE_TOKENS - 1)
        if prefill and is_long:
            self._add(self.prefills, prefill.id, new_tokens // PAGE_TOKENS, now)
        else:
            decode.pace.prompt_tokens += new_tokens

    def _add(self, index: PrefixIndex[Decode] | PrefixIndex[Prefill], id_: str, blocks: int, now: float) -> None:
        index.note_placement(id_, blocks, now)
        self._on_placement(id_, blocks)
