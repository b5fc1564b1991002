"""Admission: which of the waiting sequences start in a step.

They go in queue order, but one that must wait holds up no other that could run.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, filterfalse, islice

from ekiden.scheduler.kv_cache.group import Admission
from ekiden.scheduler.kv_cache.manager import KVCacheManager
from ekiden.scheduler.limits import SchedulerLimits
from ekiden.scheduler.sequence import Sequence, State, queue_order
from ekiden.scheduler.token_budget import TokenBudget

# Hashing a prompt, and writing it to the device, takes time. A step stops doing so after this many tokens.
WORK_TOKENS = 2**17


@dataclass(slots=True)
class _Entry:
    """A waiting sequence, with what spares later steps from looking it up again."""

    sequence: Sequence
    leader: Sequence | None = None  # It waits until this one has computed
    shared: int = 0  # this many tokens, which they have in common.
    new_tokens: int | None = None  # These two are from its last look-up.
    receives: bool = False
    overtaken_by: int = 0  # Tokens admitted while it has waited for memory.

    def has_pulled(self) -> bool:
        """Whether its own pull has just brought its prefix."""
        return any(pull is self.leader and pull.computed >= self.shared for pull in self.sequence.pulls.values())

    def awaits_leader(self, starved: set[Sequence]) -> bool:
        if (leader := self.leader) and (
            not leader.is_going_on
            or leader.computed >= self.shared
            or (leader in starved and leader is not self.sequence.sibling)
        ):
            self.leader = None
        return self.leader is not None

    def memory_credit(self) -> int:
        """The most new tokens of a sequence that may pass it: half its own, and in all no more than its own."""
        assert self.new_tokens is not None
        return min(self.new_tokens // 2, self.new_tokens - self.overtaken_by)


class WaitingQueue:
    def __init__(self, limits: SchedulerLimits, kv_cache: KVCacheManager) -> None:
        self._limits, self._kv_cache = limits, kv_cache
        self._entries: list[_Entry] = []
        self.deferred = False  # Whether the last step left work for the next.

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Sequence]:
        return (entry.sequence for entry in self._entries)

    def add(self, sequence: Sequence) -> None:
        entry = _Entry(sequence, sequence.sibling, sequence.reusable)
        insort(self._entries, entry, key=lambda entry: queue_order(entry.sequence))

    def discard(self, sequence: Sequence) -> None:
        start = bisect_left(self._entries, queue_order(sequence), key=lambda entry: queue_order(entry.sequence))
        for index in range(start, len(self._entries)):
            if self._entries[index].sequence is sequence:
                del self._entries[index]
                return

    def take(
        self, rows: int, running: list[Sequence], receiving: list[Sequence], budget: TokenBudget
    ) -> Iterator[Admission]:
        """Remove and yield up to `rows` sequences that can start. The caller admits each before it asks for more."""
        self.deferred, work = False, 0
        for admission in islice(self._take_pulled(), rows):
            yield admission
            rows -= 1
        if not (rows and self._entries):
            return
        spares = sum(sequence.sampling is not None for sequence in (*running, *receiving))
        # By whether it receives: the most new tokens with which a sequence still stands a chance in this step.
        largest = {False: math.inf, True: math.inf}
        short_of_memory: list[_Entry] = []
        starved = budget.starved()  # Nothing waits for these, as it might overtake them.

        def has_turn(entry: _Entry) -> bool:
            """Judge it by its last look-up. If it has no turn, neither has any larger one after it."""
            if (tokens := entry.new_tokens) is None:
                return True
            if self._may_receive(tokens, receiving) if entry.receives else budget.would_serve(entry.sequence, tokens):
                return True
            largest[entry.receives] = tokens - 1
            return False

        for entry in list(self._entries):
            sequence = entry.sequence
            if (entry.new_tokens or -1) > largest[entry.receives] or entry.awaits_leader(starved):
                continue
            if not rows or (short_of_memory and sequence.priority > short_of_memory[0].sequence.priority):
                return
            if work >= WORK_TOKENS:
                self.deferred = True
                return
            if largest[entry.receives] < math.inf and not has_turn(entry):  # Or falling lengths would all be looked up.
                continue
            # Repeated look-ups are cheap. If they counted, a sequence that waits for memory could use up every step.
            is_new = entry.new_tokens is None
            work += len(sequence.tokens) * is_new
            admission = self._kv_cache.look_up(sequence)
            if self._follow_leader(entry, admission, filterfalse(starved.__contains__, chain(running, receiving))):
                continue
            admission = self._kv_cache.plan_pull(admission) or admission
            entry.new_tokens, entry.receives = tokens, receives = admission.new_tokens, admission.receives
            if tokens > largest[receives] or not has_turn(entry):
                continue
            if self._kv_cache.fits(admission, spares):
                if admission.stands_in_for:  # It keeps its place, and waits for its pull.
                    entry.leader, entry.shared, entry.new_tokens = admission.sequence, admission.sequence.reusable, None
                else:
                    self.discard(sequence)
                yield admission
                rows, spares = rows - 1, spares + (sequence.sampling is not None)
                work += len(sequence.tokens) * (not is_new)
                for passed in short_of_memory:
                    passed.overtaken_by += max(tokens, self._limits.page_tokens)
            else:
                short_of_memory.append(entry)
            if short_of_memory:
                if (credit := min(passed.memory_credit() for passed in short_of_memory)) < 1:
                    return
                largest = {lane: min(most, credit) for lane, most in largest.items()}

    def _take_pulled(self) -> Iterator[Admission]:
        """Give sequences the room that their pulls were admitted to. If they waited, their prefix would be evicted."""
        for sequence in [entry.sequence for entry in self._entries if entry.leader and entry.has_pulled()]:
            admission = self._kv_cache.look_up(sequence)
            if not (admission.receives or self._kv_cache.plan_pull(admission)) and self._kv_cache.fits(admission, 0):
                self.discard(sequence)
                yield admission

    def _may_receive(self, tokens: int, receiving: list[Sequence]) -> bool:
        """Whether another transfer may begin. Half of them are kept for prompts that one step can compute."""
        most, step_tokens = self._limits.max_receiving, self._limits.max_step_tokens
        num_long = sum(len(other.tokens) - other.cached > step_tokens for other in receiving)
        return len(receiving) < most and (tokens <= step_tokens or 2 * num_long < most)

    def _follow_leader(self, entry: _Entry, admission: Admission, others: Iterable[Sequence]) -> bool:
        """Let the sequence wait for one that is about to cache more of its prefix, if there is any."""
        if admission.cached == len(admission.keys) * self._limits.page_tokens or admission.sibling:
            return False
        for other in (other for other in others if other.computed < other.reusable and other.is_going_on):
            if (shared := self._awaited_tokens(admission, other)) > (entry.shared if entry.leader else 0):
                entry.leader, entry.shared, entry.new_tokens = other, shared, None
        if entry.leader:
            entry.leader.resume_points.add(entry.shared)
        return entry.leader is not None

    def _awaited_tokens(self, admission: Admission, other: Sequence) -> int:
        """The length of the prefix that both have in common, or 0 unless waiting for it pays."""
        shared = other.common_blocks(admission.keys) * self._limits.page_tokens
        if shared <= max(admission.cached, other.computed) or other.priority > admission.sequence.priority:
            return 0
        if other.images and shared <= other.images[0].starts[0]:  # It may be waiting for an encoder.
            return 0
        if other.state is not State.RECEIVING:
            return shared
        # A hand-off is cached only once it is whole, so most of it must be of use.
        is_mostly_shared = 2 * (shared - admission.cached) >= other.reusable - other.cached
        return shared if is_mostly_shared and self._kv_cache.would_bring(other, shared) else 0
