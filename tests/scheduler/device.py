"""A device in plain Python, whose cache holds tokens and whose samples hash the whole context."""

from collections import deque

from ekiden.cache.blocks import SHARD_BLOCKS, SPARE_BLOCK
from ekiden.cache.layout import CacheKind
from ekiden.core.sampling import Sampling, TokenLogprobs
from ekiden.scheduler.host_copies import HostCopies
from ekiden.scheduler.limits import GroupLimits, SchedulerLimits
from ekiden.scheduler.scheduler import Scheduler
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import StepResult

STALE = "stale"


def full(blocks, on_host=0):
    return GroupLimits(CacheKind.FULL, blocks, 0, on_host)


def window(blocks, tokens, on_host=0):
    return GroupLimits(CacheKind.WINDOW, blocks, tokens, on_host)


def state(slots, on_host=0):
    return GroupLimits(CacheKind.STATE, slots, 0, on_host)


def next_token(context, choice):
    return hash((choice, *context)) % 23


def score_of(entry):
    return TokenLogprobs(0.0, {entry % 2**32: 0.0})


def scores_of(tokens):
    return [score_of(entry).to_bytes() for entry in entries_of(tokens)[1:]]


def undisturbed(prompt, sampling):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < sampling.max_tokens:
        tokens.append(next_token(tokens, sampling.choice))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens


class Group:
    """A pool and its block tables. An entry is a hash of all tokens up to its own, as real keys and values are."""

    def __init__(self, limits, page):
        self.limits, self.page, self.table = limits, page, {}
        spares = range(0, limits.shards * SHARD_BLOCKS, SHARD_BLOCKS)
        self.blocks, self.on_host = (
            {spare + index: [STALE] * page for spare in spares for index in range(1, count + 1)}
            for count in (limits.blocks, limits.host_blocks)
        )

    def tier(self, on_host):
        return self.on_host if on_host else self.blocks

    def change(self, changes):
        for row, first, blocks in changes.table_writes:
            self.table |= {(row, index): block for index, block in enumerate(blocks, first)}
        for source, target in changes.copies:
            self.blocks[target] = list(self.blocks[source])
        self.blocks |= {block: [None] * self.page for block in changes.zero}

    def compute(self, row, entries, start, end, drafts):
        page = self.page
        if self.limits.kind is CacheKind.STATE:
            end -= drafts
            live = self.blocks[self.table[row, 0]]
            assert live[0] == (entries[start - 1] if start else None)
            live[0] = entries[end - 1]
            if self.table.get((row, 1), SPARE_BLOCK) != SPARE_BLOCK and end // page * page > start:
                self.blocks[self.table[row, 1]][0] = entries[end // page * page - 1]
            return
        for position in range(start, end):
            self.blocks[self.table[row, position // page]][position % page] = entries[position]
        # The CPU's kernel loads what the first token of a block sees.
        first = max(0, start // page * page + 1 - self.limits.window) // page if self.limits.window else 0
        seen = [entry for index in range(first, -(-end // page)) for entry in self.blocks[self.table[row, index]]]
        assert STALE not in seen
        assert seen[: end - first * page] == entries[first * page : end]

    def handed_off(self, entries, index):
        """What a KV hand-off of these entries has at this index of a table."""
        if self.limits.kind is CacheKind.STATE:
            end = len(entries) // self.page * self.page if index else len(entries)
            return [entries[end - 1] if end else None] + [None] * (self.page - 1)
        return (entries[index * self.page :] + [None] * self.page)[: self.page]


def entries_of(tokens):
    entries = []
    for token in tokens:
        entries.append(hash((entries[-1], token)) if entries else hash((token,)))
    return entries


class Device:
    """Steps run late and in order, as on a GPU."""

    def __init__(self, limits):
        self.guesses_right = lambda row, position: True  # The drafter.
        self.time = lambda step: 1.0
        self.scheduler, self.queued = Scheduler(limits), deque()
        self.groups = [Group(group, limits.page_tokens) for group in limits.groups]
        self.tokens, self.entries, self.choices, self.rejected = {}, {}, {}, {}
        self.host_copies, self.copying, self.top_scores = HostCopies(self.scheduler), [], {}
        self.computed_tokens, self.most_held = 0, [0] * len(self.groups)

    @classmethod
    def of(cls, *groups, page=4, requests=8, step_tokens=8, **limits):
        return cls(SchedulerLimits(groups, page, requests, step_tokens, **limits))

    @property
    def held(self):
        kv_cache = self.scheduler.kv_cache
        return [kv_cache.counts().held, *(group.pool.counts().held for group in kv_cache.groups[1:])]

    def table(self, sequence, group=0):
        return self.scheduler.kv_cache.shards[sequence.shard][group].tables[sequence]

    def add(self, prompt, max_tokens=None, **fields):
        """Queue a prompt, or one of that many ones."""
        tokens = [1] * prompt if isinstance(prompt, int) else list(prompt)
        self.scheduler.add(sequence := Sequence(tokens, len(tokens), max_tokens and Sampling(max_tokens), **fields))
        return sequence

    def schedule(self):
        if step := self.scheduler.schedule():
            assert sum(count for _, _, count, _ in step.chunks) <= self.scheduler.limits.max_step_tokens
            assert not step.num_drafts or sum(chunk[3] for chunk in step.chunks) <= self.scheduler.limits.drafts.samples
            for sequence, (_, start, count, _) in zip(step.sequences, step.chunks, strict=True):
                assert not any(image.starts[0] < start + count < image.end for image in sequence.images)
                assert {block // SHARD_BLOCKS for block in self.table(sequence)} <= {sequence.shard}
            self.queued.append(step)
            self.most_held = list(map(max, self.most_held, self.held))
        self.copying += self.host_copies.take()
        return step

    def copy(self, index=0):
        """Run a copy to or from the host cache. It is still to be finished."""
        for group, from_host, sources, targets in (copy := self.copying.pop(index)).moves:
            group = self.groups[group]
            assert [block // SHARD_BLOCKS for block in sources] == [block // SHARD_BLOCKS for block in targets]
            copies = [list(group.tier(from_host)[source]) for source in sources]
            group.tier(copy.to_host).update(zip(targets, copies, strict=True))
        return copy.finish

    def run(self):
        step, sampled, scores = self.queued.popleft(), [], []
        drafted, shadowed = [], self.scheduler.limits.drafts.shadowed
        for sequence in step.joined:
            self.tokens[sequence.row], self.entries[sequence.row] = list(sequence.tokens), entries_of(sequence.tokens)
            self.choices[sequence.row] = sequence.sampling and sequence.sampling.choice
            self.top_scores[sequence.row] = sequence.top_scores is not None and len(sequence.tokens)
        for group, changes in zip(self.groups, step.blocks, strict=True):
            group.change(changes)
        rejected, self.rejected = self.rejected if step.follows_drafts else {}, {}
        for index, (row, start, count, samples) in enumerate(step.chunks):
            start -= rejected.get(row, 0)
            scored = self.entries[row][start + 1 : min(start + 1 + count, self.top_scores[row])]
            scores += [(index, score_of(entry)) for entry in scored]
            self.computed_tokens += count
            known, tokens = start + count - max(0, samples - 1), self.tokens[row]
            if samples:
                del tokens[known:]
                for position in range(known, start + count + shadowed):
                    wrong = not self.guesses_right(row, position)
                    tokens.append(next_token(tokens, self.choices[row]) + wrong)
                self.entries[row] = entries_of(tokens)
            for group in self.groups:
                group.compute(row, self.entries[row], start, start + count, start + count - known)
            if samples:
                drafted += [*tokens, -1][known : known + samples]
                sampled += [next_token(tokens[:end], self.choices[row]) for end in range(known, known + samples)]
                wrong = [index for index in range(-samples, 0) if drafted[index] != sampled[index]]
                self.rejected[row] = -1 - min(wrong, default=-1)
                tokens[known:] = sampled[-samples:]
                self.entries[row] = entries_of(tokens)
        self.scheduler.commit(StepResult(sampled, {}, {}, scores, drafted, self.time(step)))

    def step(self):
        if step := self.schedule():
            self.run()
        return step

    def drain(self):
        while self.step() or self.copying:
            while self.copying:
                self.copy()()

    def deliver(self, sequence):
        """Complete a hand-off, or a pull from a peer."""
        entries = entries_of(sequence.tokens[: sequence.reusable])
        for group, first, targets in zip(self.groups, *self.scheduler.kv_cache.missing_blocks(sequence), strict=True):
            group.blocks |= {block: group.handed_off(entries, index) for index, block in enumerate(targets, first)}
        for waiting in self.scheduler.waiting:
            if sequence in waiting.pulls.values() and waiting.top_scores is not None:
                page = self.scheduler.limits.page_tokens
                keys = waiting.keys(sequence.reusable // page + 1, page)
                self.scheduler.kv_cache.scores.put(keys, waiting.top_scores, scores_of(waiting.tokens))
        self.scheduler.received(sequence, scores=() if sequence.top_scores is None else scores_of(sequence.tokens))
        if sequence.source:
            self.scheduler.remove(sequence)

    def check_cached(self, tokens):
        """Each block of this prompt that could be lent must have the right content already."""
        page, entries = self.scheduler.limits.page_tokens, entries_of(tokens)
        for end, key in enumerate(Sequence(tokens, 0).keys(len(tokens) // page, page), 1):
            for group, manager in zip(self.groups, self.scheduler.kv_cache.groups, strict=True):
                if key in manager.tiers:
                    on_host, block, _ = manager.tiers.find(key)
                    index = 1 if group.limits.kind is CacheKind.STATE else end - 1
                    assert group.tier(on_host)[block] == group.handed_off(entries[: end * page], index)

    def has_lent(self, sequence):
        """Whether a lender could offer all of this sequence by now. Whatever it could offer must be right."""
        entries, page, is_whole = (
            entries_of(sequence.tokens[: sequence.reusable]),
            self.scheduler.limits.page_tokens,
            True,
        )
        starts = [
            max(0, len(entries) // page * page + 1 - group.limits.window) // page if group.limits.window else 0
            for group in self.groups
        ]
        offers = self.scheduler.kv_cache.final_blocks(sequence, starts)
        for group, first, blocks in zip(self.groups, starts, offers, strict=True):
            for index, block in enumerate(blocks, first):
                assert group.blocks[block] == group.handed_off(entries, index)
            is_state = group.limits.kind is CacheKind.STATE
            is_whole &= bool(blocks) if is_state else first + len(blocks) == -(-len(entries) // page)
        return is_whole
