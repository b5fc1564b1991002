"""Continuous batching, with chunked prefill, prefix caching and preemption.

It knows no prefill or decode phase, only how many tokens of a sequence are computed and how many are still to be.
"""

import math
import time
from bisect import insort
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from llguidance import LLMatcher

from ekiden.cache.blocks import BlockPool
from ekiden.scheduler.sequence import EndReason, Sequence, State
from ekiden.scheduler.ssm_slots import SsmSlots
from ekiden.scheduler.step import Step, StepResult

_queue_order = attrgetter("priority", "arrival")


@dataclass(frozen=True)
class SchedulerLimits:
    blocks: int
    page_tokens: int
    max_requests: int
    max_step_tokens: int
    prefix_cache: bool = True
    max_receiving: int = 64
    slots: int = 0  # SSM state slots of a hybrid model, enough for `max_requests`.


class Scheduler:
    """Admits sequences, allocates their KV cache blocks and plans each step. Nothing else writes a `Sequence`.

    Steps may be scheduled before earlier ones are committed. They run, and are committed, in order.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.ssm_slots = SsmSlots(limits.slots, limits.page_tokens, limits.prefix_cache) if limits.slots else None
        self.waiting: list[Sequence] = []
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_lookup_tokens = self.prefix_hit_tokens = 0
        self._free_rows = list(reversed(range(limits.max_requests)))
        self._in_flight: deque[Step] = deque()
        self._changed: dict[Sequence, None] = {}

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens whose KV cache is still to be computed or received."""
        return sum(max(0, sequence.reusable - sequence.computed) for sequence in self.sequences)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.waiting, *self.receiving, *self.running]

    def add(self, sequence: Sequence, matcher: LLMatcher | None = None) -> None:
        """Queue a sequence. Pass the matcher of its grammar, so that no step waits for one to be compiled."""
        sequence.matcher = matcher
        insort(self.waiting, sequence, key=_queue_order)

    def received(self, sequence: Sequence, cached_tokens: int = 0) -> None:
        """Start a sequence whose KV hand-off is complete: its blocks hold all its tokens but the last.

        `cached_tokens` is how many of them the prefill worker found in its prefix cache.
        """
        self.receiving.remove(sequence)
        sequence.cached = max(sequence.cached, cached_tokens)
        sequence.computed = sequence.scheduled = sequence.reusable
        self._cache_full_blocks(sequence)
        if self.ssm_slots:
            self.ssm_slots.received(sequence)
        self._start(sequence)

    def set_embeddings(self, sequence: Sequence, rows: Mapping[int, int], end: int) -> None:
        """Let steps compute the sequence's images up to token `end`, from these embedding pool rows by position."""
        sequence.embeddings, sequence.embedded = rows, end

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state, even one that was never added, so that its siblings stop waiting for it.

        While it is receiving, no read may still be writing to its blocks.
        """
        if sequence.state is not State.ENDED:
            self._end(sequence, "removed")

    def take_changed(self) -> list[Sequence]:
        """The sequences that were admitted, made progress or ended since the last call."""
        changed, self._changed = self._changed, {}
        return list(changed)

    def schedule(self) -> Step | None:
        """Plan the next step. Returns None if nothing can be done now."""
        if not self._preempt_until_fit():
            return None
        step = Step()
        for sequence in self.running:
            if self._needs_block(sequence) and self.pool.available:
                self._allocate(sequence, 1, step)
        self._admit(step)
        self._schedule_tokens(step)
        if not (step.chunks or step.joined or step.zero):
            return None
        self._in_flight.append(step)
        return step

    def commit(self, result: StepResult) -> None:
        """Apply the result of the oldest step in flight to its sequences."""
        step = self._in_flight.popleft()
        for sequence in step.joined:
            sequence.zeroed = True
            self._changed[sequence] = None
        for chunk, entry in result.prompt_logprobs:
            (sequence := step.sequences[chunk]).prompt_logprobs.append(entry)
            if not math.isfinite(entry.logprob) and sequence.state is not State.ENDED:
                self._end(sequence, "non_finite")
        sampled = -1
        for sequence, (_, start, count, samples) in zip(step.sequences, step.chunks, strict=True):
            sampled += samples
            if sequence.state is State.ENDED:
                continue
            self._changed[sequence] = None
            sequence.computed = start + count
            self._cache_full_blocks(sequence)
            if samples and sampled in result.failures:
                self._end(sequence, result.failures[sampled])
            elif samples:
                if sampled in result.logprobs:
                    sequence.logprobs.append(result.logprobs[sampled])
                self._append_token(sequence, result.tokens[sampled])
        for sequence in step.retired:
            self._release(sequence)

    def _needs_block(self, sequence: Sequence) -> bool:
        return sequence.length > len(sequence.blocks) * self.limits.page_tokens and sequence.num_new_tokens > 0

    def _preempt_until_fit(self) -> bool:
        """Preempt the last sequences in queue order, never the first, until the rest can get their next block.

        Returns False if the steps in flight must be committed first.
        """
        while sum(map(self._needs_block, self.running)) > self.pool.available:
            if self._in_flight:
                return False  # Steps in flight may free blocks, and may still write to a victim's.
            victims = [sequence for sequence in self.running if sequence.sampling][1:]
            if not victims:
                break
            self._end(victims[-1], "preempted")
            self.preemptions += 1
        return True

    def _admit(self, step: Step) -> None:
        """Admit sequences in queue order, each only with all its blocks and a spare for each that can grow."""
        if not self.waiting:
            return
        spares = sum(sequence.sampling is not None for sequence in (*self.running, *self.receiving))
        # A sequence that cannot be computed yet is better off waiting: the prefix cache may gain its blocks.
        backlog = sum(sequence.num_new_tokens for sequence in self.running)
        page_tokens = self.limits.page_tokens
        for sequence in list(self.waiting):
            sibling = sequence.sibling
            if sibling and sibling.state is not State.ENDED and sibling.computed < sequence.reusable:
                continue
            sibling = sibling if sibling and self._can_fork(sibling, sequence.reusable) else None
            shared, cached, partial = self._find_cached_prefix(sequence, sibling)
            num_new_blocks = -(-len(sequence.tokens) // page_tokens) - len(shared)
            receives = sequence.may_receive and (
                sequence.reusable - cached >= page_tokens or cached < sequence.images_end
            )
            full = (
                len(self.receiving) >= self.limits.max_receiving if receives else backlog >= self.limits.max_step_tokens
            )
            if full or not self._free_rows or num_new_blocks + spares > self.pool.available_beside(shared):
                return

            self.waiting.remove(sequence)
            sequence.forked = sibling is not None
            sequence.row, sequence.sibling = self._free_rows.pop(), None
            sequence.cached = sequence.computed = sequence.scheduled = cached
            if self.limits.prefix_cache and not sequence.forked:
                self.prefix_lookup_tokens += sequence.reusable
                self.prefix_hit_tokens += cached
            self.pool.hold(shared)
            self._extend_block_table(sequence, shared, step)
            self._allocate(sequence, num_new_blocks, step, partial)
            if self.ssm_slots:
                self.ssm_slots.admit(sequence, sibling, receives, step)
            step.joined.append(sequence)
            self._changed[sequence] = None
            spares += sequence.sampling is not None
            if receives:
                sequence.state = State.RECEIVING
                self.receiving.append(sequence)
            else:
                self._start(sequence)
                backlog += sequence.num_new_tokens

    def _can_fork(self, sibling: Sequence, tokens: int) -> bool:
        """Whether the sibling's cache of this many tokens can be shared. SSM state cannot, once it has moved on."""
        return sibling.state is State.RUNNING and not (self.ssm_slots and sibling.scheduled > tokens)

    def _find_cached_prefix(self, sequence: Sequence, sibling: Sequence | None) -> tuple[list[int], int, int | None]:
        """Returns full blocks to share, the number of cached tokens, and any partial block to copy."""
        page_tokens = self.limits.page_tokens
        full_blocks, extra_tokens = divmod(sequence.reusable, page_tokens)
        if sequence.scores_prompt:
            return [], 0, None
        if sibling:
            return (
                sibling.blocks[:full_blocks],
                sequence.reusable,
                sibling.blocks[full_blocks] if extra_tokens else None,
            )
        shared = self.pool.match(sequence.keys(full_blocks, page_tokens)) if self.limits.prefix_cache else []
        if self.ssm_slots:
            del shared[self.ssm_slots.reusable_blocks(sequence, len(shared)) :]
        return shared, len(shared) * page_tokens, None

    def _schedule_tokens(self, step: Step) -> None:
        """Divide the step's token budget among the running sequences, cutting long prompts (chunked prefill).

        Decoding sequences get their one token first, so that a long prompt does not stall them.
        """
        token_budget = self.limits.max_step_tokens
        ready = [(num_new_tokens, sequence) for sequence in self.running if (num_new_tokens := sequence.num_new_tokens)]
        for num_new_tokens, sequence in sorted(ready, key=lambda entry: entry[0] > 1):
            if not token_budget:
                return
            if self._needs_block(sequence):
                continue
            count = (
                self.ssm_slots.advance(sequence, min(num_new_tokens, token_budget), step)
                if self.ssm_slots
                else min(num_new_tokens, token_budget)
            )
            samples = count == num_new_tokens and sequence.sampling is not None
            if sequence.embeddings:
                self._changed[sequence] = None
                slots = enumerate(map(sequence.embeddings.get, range(sequence.scheduled, sequence.scheduled + count)))
                step.embedded += [(len(step.chunks), offset, slot) for offset, slot in slots if slot is not None]
            step.sequences.append(sequence)
            step.chunks.append((sequence.row, sequence.scheduled, count, samples))
            sequence.scheduled += count
            sequence.num_output_placeholders += samples
            token_budget -= count

    def _start(self, sequence: Sequence) -> None:
        sequence.state, sequence.started = State.RUNNING, time.monotonic()
        insort(self.running, sequence, key=_queue_order)

    def _allocate(self, sequence: Sequence, count: int, step: Step, copy_from: int | None = None) -> None:
        """Give the sequence new blocks, which the step zeroes. With `copy_from`, the first is a copy of that block."""
        blocks = self.pool.allocate(count)
        if copy_from is not None:
            step.copies.append((copy_from, blocks[0]))
        step.zero += blocks[copy_from is not None :]
        self._extend_block_table(sequence, blocks, step)

    def _extend_block_table(self, sequence: Sequence, blocks: list[int], step: Step) -> None:
        step.table_writes += [(sequence.row, index, block) for index, block in enumerate(blocks, len(sequence.blocks))]
        sequence.blocks += blocks

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        """Publish the sequence's newly filled blocks to the prefix cache."""
        full_blocks = sequence.computed // self.limits.page_tokens
        if self.limits.prefix_cache and full_blocks > sequence.published:
            keys = sequence.keys(full_blocks, self.limits.page_tokens)
            for index in range(sequence.published, full_blocks):
                self.pool.publish(sequence.blocks[index], keys[index])
            sequence.published = full_blocks

    def _append_token(self, sequence: Sequence, token: int) -> None:
        assert sequence.sampling
        sequence.tokens.append(token)
        sequence.num_output_placeholders -= 1
        if token in sequence.sampling.stop_token_ids:
            self._end(sequence, "stop")
        elif len(sequence.tokens) - sequence.prompt_length >= sequence.sampling.max_tokens:
            self._end(sequence, "length")

    def _end(self, sequence: Sequence, reason: EndReason) -> None:
        """Take the sequence out of its queue, and release its blocks once no step in flight uses them."""
        state, sequence.state, sequence.end_reason = sequence.state, State.ENDED, reason
        self._changed[sequence] = None
        if state is State.WAITING:
            with suppress(ValueError):  # It was never added.
                self.waiting.remove(sequence)
            return
        (self.running if state is State.RUNNING else self.receiving).remove(sequence)
        if self._in_flight:  # Those steps may still zero, write or copy its blocks.
            self._in_flight[-1].retired.append(sequence)
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        if self.ssm_slots:
            self.ssm_slots.release(sequence)
        self._free_rows.append(sequence.row)
        sequence.blocks = []
