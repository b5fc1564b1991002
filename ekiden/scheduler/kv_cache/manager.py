"""The KV cache manager: the scheduler's one view of all cache groups."""

from collections import Counter, abc
from contextlib import ExitStack, contextmanager
from itertools import cycle

from ekiden.cache.blocks import BlockCounts
from ekiden.cache.layout import CacheKind, round_up
from ekiden.scheduler.kv_cache.full_attention import FullAttentionManager
from ekiden.scheduler.kv_cache.group import Admission, GroupManager
from ekiden.scheduler.kv_cache.loan import CacheLoan
from ekiden.scheduler.kv_cache.recurrent_state import RecurrentStateManager
from ekiden.scheduler.kv_cache.scores import ScoreCache
from ekiden.scheduler.kv_cache.sliding_window import SlidingWindowManager
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.sequence import Sequence, Source, State
from ekiden.scheduler.step import Step

_MANAGERS: dict[CacheKind, abc.Callable[[GroupLimits, SchedulerLimits], GroupManager]] = {
    CacheKind.FULL: FullAttentionManager,
    CacheKind.WINDOW: SlidingWindowManager,
    CacheKind.STATE: RecurrentStateManager,
}


# A sequence goes to a shard that reads this many more blocks, to find one more block of its prompt there.
_BLOCKS_FOR_A_HIT = 4


class KVCacheManager:
    """Finds, allocates and frees a sequence's cache in every group at once. Something is possible if all agree.

    Under data-parallel attention the first group has a manager for each shard, and a sequence stays with one.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        self.groups = [_MANAGERS[group.kind](group, limits) for group in limits.groups]
        further = (FullAttentionManager(limits.groups[0], limits, shard) for shard in range(1, limits.groups[0].shards))
        self.shards = [self.groups, *([first, *self.groups[1:]] for first in further)]
        self._page_tokens, self._prefix_cache = limits.page_tokens, limits.prefix_cache
        self._pools = [[group.pool for group in groups] for groups in self.shards]
        self._tiers = [[group.tiers for group in groups] for groups in self.shards]
        self.scores = ScoreCache(limits.page_tokens)
        # Recurrent state stays before a step's drafts, and the next step replays those that were accepted.
        self.replays_drafts = not all(group.rewinds for group in self.groups)
        self.has_host_cache = any(group.host_blocks for group in limits.groups)

    def counts(self, on_host: bool = False) -> BlockCounts:
        """Count the first group's blocks."""
        pools = (first.host if on_host else first.device for first, *_ in self._tiers)
        return BlockCounts(*map(sum, zip(*(pool.counts() for pool in pools), strict=True)))

    @contextmanager
    def journal(self) -> abc.Iterator[abc.Callable[[], dict[bytes, bool]]]:
        """Give a function for the first group's keys that have moved since its last call, with whether each is here."""
        firsts = [tiers[0] for tiers in self._tiers]
        with ExitStack() as stack:
            takes = [stack.enter_context(first.journal()) for first in firsts]
            yield lambda: {
                key: is_here or any(key in first.device or key in first.host for first in firsts)
                for take in takes
                for key, is_here in take().items()
            }

    def look_up(self, sequence: Sequence) -> Admission:
        """Find a waiting sequence's longest prefix in its sibling or in the prefix cache. Nothing is held yet."""
        page_tokens, tokens, top = self._page_tokens, sequence.reusable, sequence.top_scores
        if (sibling := sequence.sibling) and top is None and self._can_fork(sibling, tokens):
            return Admission(sequence, [], tokens, tokens, sibling, receives=False, shard=sibling.shard)
        keys = sequence.keys(tokens // page_tokens, page_tokens) if self._prefix_cache else []
        usable = self.scores.usable(keys, top)
        shard = self._choose_shard(sequence, usable) if len(self.shards) > 1 else 0
        known, cached = (blocks * page_tokens for blocks in self._match(usable, self._pools[shard]))
        return Admission(sequence, keys, cached, known, None, self.hands_off(sequence, cached), shard=shard)

    def match(self, keys: list[bytes], top_scores: int | None = None) -> int:
        """The most leading blocks that could be lent, from the device or the host cache, with any scores asked for."""
        usable = self.scores.usable(keys, top_scores)
        return max(self._match(usable, tiers)[1] for tiers in self._tiers)

    def hands_off(self, sequence: Sequence, cached: int) -> bool:
        """Whether the sequence would get the rest by a KV hand-off, if it had this many tokens."""
        return sequence.may_receive and sequence.reusable - cached > max(sequence.local_tokens, self._page_tokens - 1)

    def plan_pull(self, admission: Admission) -> Admission | None:
        """Plan a pull in place of this admission, if the host cache or else a peer has a longer prefix."""
        if not admission.keys:
            return None
        sequence, page_tokens = admission.sequence, self._page_tokens
        keys = self.scores.usable(admission.keys, sequence.top_scores)
        may_restore = self.has_host_cache and Source.HOST not in sequence.pulls
        may_pull = sequence.peer_tokens > admission.cached and Source.PEER not in sequence.pulls
        if (
            may_restore
            and (blocks := self._match(keys, own := self._tiers[admission.shard])[1]) * page_tokens > admission.cached
        ):
            source = Source.HOST
            for tiers in own:  # Or the offloads that make room for them would evict them.
                tiers.host.touch(tiers.host.match(filter(tiers.host.__contains__, keys[:blocks])))
        elif may_pull and not self.hands_off(sequence, sequence.peer_tokens):  # Or it is prefill that needs the prefix.
            source, blocks = Source.PEER, sequence.peer_tokens // page_tokens
        else:
            return None
        pull = sequence.make_pull(source, blocks, page_tokens)
        return admission._replace(sequence=pull, receives=True, stands_in_for=sequence)

    def fits(self, admission: Admission, spares: int) -> bool:
        groups = self.shards[admission.shard]
        if not all(group.fits(admission, spares // len(self.shards)) for group in groups):
            return False
        if admission.sibling or not self.has_host_cache:  # A fork takes little, and its sibling would not wait.
            return True
        have_room = [group.make_room(admission) for group in groups]  # All begin at once.
        return all(have_room)

    def allocate(self, admission: Admission, step: Step) -> None:
        sequence, page_tokens = admission.sequence, self._page_tokens
        sequence.shard, sequence.capacity = admission.shard, round_up(len(sequence.tokens), page_tokens)
        sequence.full_blocks = admission.cached // page_tokens
        if self._prefix_cache:
            points = admission.known, sequence.prompt_length - bool(sequence.sampling)
            sequence.resume_points = {point - point % page_tokens for point in points}
        if sequence.top_scores is not None and admission.cached and not admission.receives:
            scores = self.scores.get(admission.keys[: sequence.full_blocks + 1], sequence.top_scores)
            sequence.prompt_logprobs = scores[: admission.cached]
        if admission.sibling:
            sequence.inherit_keys(admission.sibling, sequence.full_blocks)
        for group, changes in zip(self.shards[sequence.shard], step.blocks, strict=True):
            group.allocate(admission, changes)

    def can_grow(self, sequences: list[Sequence]) -> bool:
        """Whether these sequences of one shard could all become a block longer."""
        return not sequences or all(group.can_grow(sequences) for group in self.shards[sequences[0].shard])

    def grow(self, sequence: Sequence, step: Step) -> None:
        """Make room for another block of tokens."""
        sequence.capacity += self._page_tokens
        for group, changes in zip(self.shards[sequence.shard], step.blocks, strict=True):
            group.grow(sequence, changes)

    def advance(self, sequence: Sequence, count: int, step: Step) -> int:
        """Prepare for up to `count` more tokens of the sequence. Returns how many the step may compute."""
        if 0 < sequence.scheduled % self._page_tokens < self._page_tokens - count:
            return count  # Nothing happens within a block, and that is where most streams are.
        for group in self.shards[sequence.shard]:
            count = sequence.image_around(group.limit(sequence, count)).start
        for group, changes in zip(self.shards[sequence.shard], step.blocks, strict=True):
            group.advance(sequence, count, changes)
        return count

    def reserve_drafts(self, sequence: Sequence, drafts: int, step: Step) -> int:
        """Prepare for up to this many drafts after the sequence's scheduled tokens. Returns how many there may be."""
        while sequence.scheduled + drafts > sequence.capacity and self.can_grow([sequence]):
            self.grow(sequence, step)
        drafts = min(drafts, sequence.capacity - sequence.scheduled)
        for group in self.shards[sequence.shard]:
            drafts = group.limit(sequence, drafts) if group.rewinds else drafts
        for group, changes in zip(self.shards[sequence.shard], step.blocks, strict=True):
            if group.rewinds:
                group.advance(sequence, drafts, changes)
        return drafts

    def commit(self, sequence: Sequence) -> None:
        """Publish the blocks that the sequence has filled to the prefix cache, and give up those that it has left."""
        if (full_blocks := sequence.computed // self._page_tokens) > sequence.full_blocks:
            for group in self.shards[sequence.shard]:
                group.blocks_filled(sequence, range(sequence.full_blocks, full_blocks))
            if sequence.top_scores is not None and self._prefix_cache:
                keys = sequence.keys(full_blocks, self._page_tokens)
                self.scores.put(keys, sequence.top_scores, sequence.prompt_logprobs, sequence.full_blocks)
            sequence.full_blocks = full_blocks

    def note_written(self, step: Step) -> None:
        """Note that a step has run, so that the snapshots that it took may be lent and offloaded."""
        for pool, changes in zip(self._pools[0], step.blocks, strict=True):
            if changes.published:
                pool.unwritten -= Counter(changes.published)

    def free(self, sequence: Sequence) -> None:
        for group in self.shards[sequence.shard]:
            group.free(sequence)

    def would_bring(self, receiver: Sequence, tokens: int) -> bool:
        """Whether a transfer will give the first group a block that it lacks: the last of the first `tokens`."""
        first, keys = self.shards[receiver.shard][0], receiver.keys(tokens // self._page_tokens, self._page_tokens)
        return keys[-1] not in first.pool and len(keys) - 1 in first.missing(receiver)

    def missing_blocks(self, sequence: Sequence) -> tuple[list[int], list[list[int]]]:
        """What a receiving sequence lacks. For each group: the first index in its table, and the blocks to fill."""
        ranges = [(group.tables[sequence], group.missing(sequence)) for group in self.shards[sequence.shard]]
        return [lacks.start for _, lacks in ranges], [table[lacks.start : lacks.stop] for table, lacks in ranges]

    def missing_keys(self, pull: Sequence) -> list[list[bytes]]:
        """For each group, the keys of a pull's missing blocks."""
        return [group.missing_keys(pull) for group in self.shards[pull.shard]]

    def lend(self, keys: abc.Sequence[abc.Sequence[bytes]], shard: int | None = None) -> CacheLoan:
        """Lend from this shard, or from one that has the blocks. Raises a KeyError unless all are there."""
        if shard is None:
            shard = next((index for index, own in enumerate(self._tiers) if all(key in own[0] for key in keys[0])), 0)
        return CacheLoan(self._tiers[shard], keys)

    def final_blocks(self, sequence: Sequence, starts: abc.Sequence[int]) -> list[list[int]]:
        """For each group, the blocks from an index on that a lender may offer by now."""
        if sequence.state is not State.RUNNING:
            return [[] for _ in self.groups]
        by_group = zip(self.shards[sequence.shard], starts, strict=True)
        return [group.tables[sequence][start : group.num_final(sequence)] for group, start in by_group]

    def _choose_shard(self, sequence: Sequence, keys: list[bytes]) -> int:
        """Of the shards with room, choose the one that reads least, counting what it has of the prompt for it."""
        if sequence.pulls:
            return next(iter(sequence.pulls.values())).shard

        def cost(shard: int) -> tuple[bool, int]:
            pool, hits = self._pools[shard][0], self._match(keys, self._tiers[shard])[1]
            shared = pool.match(keys)
            lacks_room = len(sequence.tokens) > (len(shared) + pool.available_beside(shared)) * self._page_tokens
            read = sum(map(len, self.shards[shard][0].tables.values()))  # A shared block is read for each sequence.
            return lacks_room, read - _BLOCKS_FOR_A_HIT * hits

        return min(range(len(self.shards)), key=cost)

    def _can_fork(self, sibling: Sequence, tokens: int) -> bool:
        return sibling.state is State.RUNNING and all(
            group.can_fork(sibling, tokens) for group in self.shards[sibling.shard]
        )

    def _match(self, keys: list[bytes], cached: abc.Sequence[abc.Container[bytes]]) -> tuple[int, int]:
        """The cached prefix in blocks: the first group's, and the longest at which every group can resume."""
        groups = cycle(zip(self.groups, cached, strict=True))
        lengths: list[int] = []
        # A window or a state that has some prefix may lack a shorter one.
        while len(lengths) < len(self.groups) or lengths[-len(self.groups)] != lengths[-1]:
            group, own = next(groups)
            lengths.append(group.match(keys[: lengths[-1]] if lengths else keys, own))
        return lengths[0], lengths[-1]
