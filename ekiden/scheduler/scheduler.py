"""Continuous batching, with chunked prefill, prefix caching and preemption.

It knows no prefill or decode phase, only how many tokens of a sequence are computed and how many are still to be.
"""

import math
import time
from bisect import insort
from collections import deque
from collections.abc import Iterable, Mapping

from ekiden.scheduler.draft_policy import DraftPolicy
from ekiden.scheduler.kv_cache.group import Admission
from ekiden.scheduler.kv_cache.manager import KVCacheManager
from ekiden.scheduler.limits import SchedulerLimits
from ekiden.scheduler.sequence import EndReason, Sequence, State, queue_order
from ekiden.scheduler.step import BlockChanges, Step, StepResult
from ekiden.scheduler.token_budget import TokenBudget
from ekiden.scheduler.waiting_queue import WaitingQueue


class Scheduler:
    """Takes sequences from the queue to their end, and plans each step. Only its package writes a `Sequence`.

    Steps may be scheduled before earlier ones are committed. They run, and are committed, in order. One that follows a
    step with drafts takes those for accepted, and the device moves it back. Where it cannot, it waits for the commit.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.kv_cache = KVCacheManager(limits)
        self.waiting = WaitingQueue(limits, self.kv_cache)
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_lookup_tokens = self.prefix_hit_tokens = self.prompt_tokens_computed = 0
        self.draft_tokens = self.draft_tokens_accepted = 0
        self._draft_policy = DraftPolicy(limits.drafts)
        self._free_rows = list(reversed(range(limits.max_requests)))
        self._in_flight: deque[Step] = deque()
        self._changed: dict[Sequence, None] = {}
        self._pulled: list[Sequence] = []  # Complete pulls. Each keeps its room until its sequence can take that.

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens whose KV cache is still to be computed or received."""
        return sum(max(0, sequence.reusable - sequence.computed) for sequence in self.sequences)

    @property
    def sequences(self) -> list[Sequence]:
        """All but the pulls."""
        return [*self.waiting, *(sequence for sequence in self.receiving if not sequence.source), *self.running]

    @property
    def step_tokens(self) -> int:
        """The most tokens of the next step."""
        has_streams = any(sequence.is_streaming for sequence in self.running)
        return self.limits.tokens_beside_streams * has_streams or self.limits.max_step_tokens

    def add(self, sequence: Sequence) -> None:
        sequence.whole_images = bool(self.limits.whole_tokens and sequence.images)
        self.waiting.add(sequence)

    def received(self, sequence: Sequence, cached_tokens: int = 0, scores: Iterable[bytes] = ()) -> None:
        """Start a sequence whose transfer is complete, and publish its blocks. A pull is then to be removed.

        `cached_tokens` is how many of them the prefill worker found in its prefix cache, and `scores` are the
        prompt's, if it is scored.
        """
        sequence.cached, sequence.prompt_logprobs = max(sequence.cached, cached_tokens), list(scores)
        sequence.computed = sequence.scheduled = sequence.reusable
        self.kv_cache.commit(sequence)
        if not sequence.source:
            self.receiving.remove(sequence)
            self._start(sequence)

    def abandon(self, sequence: Sequence) -> None:
        """Note that a sequence's transfer will not complete, so that no other waits for its blocks."""
        sequence.abandoned = True

    def set_embeddings(self, sequence: Sequence, rows: Mapping[int, int], end: int) -> None:
        """Let steps compute the sequence's images up to token `end`, from these embedding pool rows by position."""
        sequence.embeddings, sequence.embedded = rows, end

    def hold_back(self, sequence: Sequence, masked_length: float) -> None:
        """Give the sequence no step while it is longer than this."""
        sequence.masked_length = masked_length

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
        if (follows_drafts := any(step.num_drafts for step in self._in_flight)) and not self._may_follow_drafts():
            return None
        while self._pulled:
            self._release(self._pulled.pop())
        if not all(map(self._preempt_until_fit, {sequence.shard for sequence in self._outgrown()})):
            return None
        step = Step(blocks=[BlockChanges([], [], [], []) for _ in self.kv_cache.groups], follows_drafts=follows_drafts)
        for sequence in self._outgrown():
            if self.kv_cache.can_grow([sequence]):
                self.kv_cache.grow(sequence, step)
        with_room = [sequence for sequence in self.running if sequence.length <= sequence.capacity]
        budget = TokenBudget(self.step_tokens, with_room)
        for admission in self.waiting.take(len(self._free_rows), self.running, self.receiving, budget):
            self._admit(admission, step)
            if not admission.receives:
                budget.add(admission.sequence)
        if (streams := self._schedule_tokens(budget, step)) and self.limits.drafts.most:
            self._schedule_drafts(streams, step)
        if not (step.chunks or step.joined or self.waiting.deferred or any(map(any, step.blocks))):
            return None
        self._in_flight.append(step)
        return step

    def commit(self, result: StepResult) -> None:
        """Apply the result of the oldest step in flight to its sequences."""
        step = self._in_flight.popleft()
        self.kv_cache.note_written(step)
        for sequence in step.joined:
            sequence.zeroed = True
            self._changed[sequence] = None
        for chunk, entry in result.prompt_logprobs:
            (sequence := step.sequences[chunk]).prompt_logprobs.append(entry.to_bytes())
            if not math.isfinite(entry.logprob) and sequence.state is not State.ENDED:
                self._end(sequence, "non_finite")
        sampled = 0
        for sequence, (_, start, count, samples) in zip(step.sequences, step.chunks, strict=True):
            sampled += samples
            self.prompt_tokens_computed += max(0, min(count, sequence.prompt_length - start))
            if sequence.state is State.ENDED:
                continue
            self._changed[sequence] = None
            sequence.computed += count - max(0, samples - 1)
            reason = self._take_samples(sequence, result, sampled - samples, sampled) if samples else None
            self.kv_cache.commit(sequence)
            if reason:
                self._end(sequence, reason)
        if step.kind:
            self._draft_policy.note(step.kind, result.seconds)
        for sequence in step.retired:
            self._release(sequence)

    def _may_follow_drafts(self) -> bool:
        """Whether a step may be scheduled while one with drafts is in flight. The device corrects for only one."""
        last, *others = self._in_flight
        drafted = (sequence for sequence, chunk in zip(last.sequences, last.chunks, strict=True) if chunk[3] > 1)
        return self.limits.drafts.overlap and not (others or any(one.needs_exact_positions for one in drafted))

    def _outgrown(self) -> list[Sequence]:
        """The running sequences whose next token needs another block."""
        return [
            sequence for sequence in self.running if sequence.length > sequence.capacity and sequence.num_new_tokens
        ]

    def _preempt_until_fit(self, shard: int) -> bool:
        """Preempt a shard's last sequences in queue order, never the first, until the rest can get their next block.

        Returns False if the steps in flight must be committed first.
        """
        while not self.kv_cache.can_grow([sequence for sequence in self._outgrown() if sequence.shard == shard]):
            if self._in_flight:
                return False  # Steps in flight may free blocks, and may still write to a victim's.
            victims = [sequence for sequence in self.running if sequence.sampling and sequence.shard == shard][1:]
            if not victims:
                break
            self._end(victims[-1], "preempted")
            self.preemptions += 1
        return True

    def _admit(self, admission: Admission, step: Step) -> None:
        sequence = admission.sequence
        sequence.forked = admission.sibling is not None
        sequence.row, sequence.sibling = self._free_rows.pop(), None
        sequence.cached = sequence.computed = sequence.scheduled = admission.cached
        if self.limits.prefix_cache and not (sequence.forked or sequence.source):
            self.prefix_lookup_tokens += sequence.reusable
            self.prefix_hit_tokens += admission.cached
        self.kv_cache.allocate(admission, step)
        step.joined.append(sequence)
        self._changed[sequence] = None
        if admission.stands_in_for and sequence.source:
            admission.stands_in_for.pulls[sequence.source] = sequence
            self._changed[admission.stands_in_for] = None
        if admission.receives:
            sequence.state = State.RECEIVING
            self.receiving.append(sequence)
        else:
            self._start(sequence)

    def _schedule_tokens(self, budget: TokenBudget, step: Step) -> list[int]:
        """Give the step its chunks. Returns the indexes of those that may get drafts."""
        streams = []
        # While choices are forked from a sequence, over several steps, it must neither move on nor end.
        forking = {sequence.sibling for sequence in self.waiting} if self.waiting.deferred else ()
        for sequence, share in budget.divide():
            if sequence in forking and sequence.scheduled >= sequence.reusable:
                continue
            if not (count := self.kv_cache.advance(sequence, share, step)):
                continue
            samples = sequence.sampling is not None and sequence.scheduled + count == sequence.length
            if sequence.embeddings:
                self._changed[sequence] = None
                slots = enumerate(map(sequence.embeddings.get, range(sequence.scheduled, sequence.scheduled + count)))
                step.embedded += [(len(step.chunks), offset, slot) for offset, slot in slots if slot is not None]
            step.sequences.append(sequence)
            step.chunks.append((sequence.row, sequence.scheduled, count, samples))
            sequence.scheduled += count
            sequence.num_output_placeholders += samples
            if not sequence.is_streaming:
                step.prompt_tokens += count - 1
                sequence.is_streaming = samples
            elif samples and sequence.masked_length == math.inf:
                streams.append(len(step.chunks) - 1)
        return streams

    def _schedule_drafts(self, indexes: list[int], step: Step) -> None:
        """Lengthen these chunks by drafts, as far as the step has room."""
        streams, tokens = [step.sequences[index] for index in indexes], sum(chunk[2] for chunk in step.chunks)
        room = min(self.step_tokens - tokens, self.limits.drafts.samples - len(step.chunks))
        lengths, step.kind = self._draft_policy.choose(streams, room, is_timed=not step.prompt_tokens)
        for index, sequence, drafts in zip(indexes, streams, lengths, strict=False):
            assert sequence.sampling
            wanted = sequence.prompt_length + sequence.sampling.max_tokens - sequence.length
            if (drafts := min(drafts, wanted, room - step.num_drafts)) > 0:
                drafts = self.kv_cache.reserve_drafts(sequence, drafts, step)
                row, start, count, _ = step.chunks[index]
                step.chunks[index] = row, start, count + drafts, 1 + drafts
                step.num_drafts += drafts
                sequence.scheduled += drafts
                sequence.num_output_placeholders += drafts

    def _start(self, sequence: Sequence) -> None:
        sequence.state, sequence.started = State.RUNNING, time.monotonic()
        insort(self.running, sequence, key=queue_order)

    def _take_samples(self, sequence: Sequence, result: StepResult, first: int, end: int) -> EndReason | None:
        """Append the target's tokens, for as long as each followed an equal draft. Returns any reason to end."""
        assert sequence.sampling
        sequence.num_output_placeholders -= end - first
        sequence.scheduled -= end - 1 - first
        if (scored := end - 1 + self.limits.drafts.shadowed) > first:
            right = self._draft_policy.score(sequence, result.drafts[first:scored], result.tokens[first:scored])
            self.draft_tokens += end - 1 - first
            end = min(end, first + right + 1)
            self.draft_tokens_accepted += end - 1 - first
        for index in range(first, end):
            if index > first and not self.kv_cache.replays_drafts:
                sequence.computed += 1
                sequence.scheduled += 1
            if index in result.failures:
                return result.failures[index]
            if index in result.logprobs:
                sequence.logprobs.append(result.logprobs[index])
            sequence.tokens.append(token := result.tokens[index])
            if token in sequence.sampling.stop_token_ids:
                return "stop"
        return "length" if len(sequence.tokens) - sequence.prompt_length >= sequence.sampling.max_tokens else None

    def _end(self, sequence: Sequence, reason: EndReason) -> None:
        """Take the sequence out of its queue, and release its blocks once no step in flight uses them."""
        state, sequence.state, sequence.end_reason = sequence.state, State.ENDED, reason
        self._changed[sequence] = None
        if state is State.WAITING:
            self.waiting.discard(sequence)
            return
        (self.running if state is State.RUNNING else self.receiving).remove(sequence)
        if self._in_flight and (state is State.RUNNING or not sequence.zeroed):  # They may still use its blocks.
            self._in_flight[-1].retired.append(sequence)
        elif sequence.source and sequence.computed == sequence.reusable:
            self._pulled.append(sequence)
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence)
        self._free_rows.append(sequence.row)
