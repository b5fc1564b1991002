"""The KV cache manager: the scheduler's one view of all cache groups."""

from collections import abc
from itertools import cycle

from ekiden.cache.layout import CacheKind, round_up
from ekiden.scheduler.kv_cache.full_attention import FullAttentionManager
from ekiden.scheduler.kv_cache.group import Admission, GroupManager
from ekiden.scheduler.kv_cache.recurrent_state import RecurrentStateManager
from ekiden.scheduler.kv_cache.sliding_window import SlidingWindowManager
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.sequence import Sequence, State
from ekiden.scheduler.step import Step

_MANAGERS: dict[CacheKind, abc.Callable[[GroupLimits, SchedulerLimits], GroupManager]] = {
    CacheKind.FULL: FullAttentionManager,
    CacheKind.WINDOW: SlidingWindowManager,
    CacheKind.STATE: RecurrentStateManager,
}


class KVCacheManager:
    """Finds, allocates and frees a sequence's cache in every group at once. Something is possible if all agree."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.groups = [_MANAGERS[group.kind](group, limits) for group in limits.groups]
        self._page_tokens, self._prefix_cache = limits.page_tokens, limits.prefix_cache

    def look_up(self, sequence: Sequence) -> Admission:
        """Find a waiting sequence's longest prefix in its sibling or in the prefix cache. Nothing is held yet."""
        page_tokens, tokens = self._page_tokens, 0 if sequence.scores_prompt else sequence.reusable
        if (sibling := sequence.sibling) and not sequence.scores_prompt and self._can_fork(sibling, tokens):
            return Admission(sequence, [], tokens, tokens, sibling, receives=False)
        keys = sequence.keys(tokens // page_tokens, page_tokens) if self._prefix_cache else []
        known, cached = (blocks * page_tokens for blocks in self._match(keys))
        receives = sequence.may_receive and (sequence.reusable - cached >= page_tokens or cached < sequence.images_end)
        return Admission(sequence, keys, cached, known, None, receives)

    def fits(self, admission: Admission, spares: int) -> bool:
        return all(group.fits(admission, spares) for group in self.groups)

    def allocate(self, admission: Admission, step: Step) -> None:
        sequence, page_tokens = admission.sequence, self._page_tokens
        sequence.capacity = round_up(len(sequence.tokens), page_tokens)
        sequence.full_blocks = admission.cached // page_tokens
        if self._prefix_cache:
            points = admission.known, sequence.prompt_length - bool(sequence.sampling)
            sequence.resume_points = {point - point % page_tokens for point in points}
        if admission.sibling:
            sequence.inherit_keys(admission.sibling, sequence.full_blocks)
        for group, changes in zip(self.groups, step.blocks, strict=True):
            group.allocate(admission, changes)

    def can_grow(self, sequences: list[Sequence]) -> bool:
        return all(group.can_grow(sequences) for group in self.groups)

    def grow(self, sequence: Sequence, step: Step) -> None:
        """Make room for another block of tokens."""
        sequence.capacity += self._page_tokens
        for group, changes in zip(self.groups, step.blocks, strict=True):
            group.grow(sequence, changes)

    def advance(self, sequence: Sequence, count: int, step: Step) -> int:
        """Prepare for up to `count` more tokens of the sequence. Returns how many the step may compute."""
        if 0 < sequence.scheduled % self._page_tokens < self._page_tokens - count:
            return count  # Nothing happens within a block, and that is where most streams are.
        for group in self.groups:
            count = group.limit(sequence, count)
        for group, changes in zip(self.groups, step.blocks, strict=True):
            group.advance(sequence, count, changes)
        return count

    def commit(self, sequence: Sequence) -> None:
        """Publish the blocks that the sequence has filled to the prefix cache, and give up those that it has left."""
        if (full_blocks := sequence.computed // self._page_tokens) > sequence.full_blocks:
            for group in self.groups:
                group.blocks_filled(sequence, range(sequence.full_blocks, full_blocks))
            sequence.full_blocks = full_blocks

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)

    def would_bring(self, receiver: Sequence, tokens: int) -> bool:
        """Whether a transfer will give the first group a block that it lacks: the last of the first `tokens`."""
        first, keys = self.groups[0], receiver.keys(tokens // self._page_tokens, self._page_tokens)
        return keys[-1] not in first.pool and len(keys) - 1 in first.missing(receiver)

    def missing_blocks(self, sequence: Sequence) -> tuple[list[int], list[list[int]]]:
        """What a receiving sequence lacks. For each group: the first index in its table, and the blocks to fill."""
        ranges = [(group.tables[sequence], group.missing(sequence)) for group in self.groups]
        return [lacks.start for _, lacks in ranges], [table[lacks.start : lacks.stop] for table, lacks in ranges]

    def final_blocks(self, sequence: Sequence, starts: abc.Sequence[int]) -> list[list[int]]:
        """For each group, the blocks from an index on that a lender may offer by now."""
        if sequence.state is not State.RUNNING:
            return [[] for _ in self.groups]
        by_group = zip(self.groups, starts, strict=True)
        return [group.tables[sequence][start : group.num_final(sequence)] for group, start in by_group]

    def _can_fork(self, sibling: Sequence, tokens: int) -> bool:
        return sibling.state is State.RUNNING and all(group.can_fork(sibling, tokens) for group in self.groups)

    def _match(self, keys: list[bytes]) -> tuple[int, int]:
        """The cached prefix in blocks: the first group's, and the longest at which every group can resume."""
        groups = cycle(self.groups)
        known = blocks = next(groups).match(keys)
        agreeing = 1
        while agreeing < len(self.groups):  # A window or a state that has some prefix may lack a shorter one.
            matched = next(groups).match(keys[:blocks])
            blocks, agreeing = matched, agreeing + 1 if matched == blocks else 1
        return known, blocks
