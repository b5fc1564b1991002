"""The scheduler against a device in plain Python, whose cache holds tokens and whose samples hash the whole context."""

import random
from collections import deque
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.cache.budget import slots_per_request
from ekiden.core.sampling import Sampling
from ekiden.scheduler.scheduler import Scheduler, SchedulerLimits
from ekiden.scheduler.sequence import Sequence, State
from ekiden.scheduler.step import StepResult

PAGE, STOP = 4, 0


def next_token(context, choice):
    return hash((choice, *context)) % 23


def undisturbed(prompt, sampling):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < sampling.max_tokens:
        tokens.append(next_token(tokens, sampling.choice))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens


class Device:
    """Steps run late and in order, as on a GPU."""

    def __init__(self, scheduler):
        self.scheduler, self.queued = scheduler, deque()
        self.cache = {block: ["stale"] * PAGE for block in range(1, scheduler.limits.blocks + 1)}
        self.cache |= {-2 - index: ["stale"] for index in range(scheduler.limits.slots)}
        self.tokens, self.choices, self.table, self.slots = {}, {}, {}, {}

    def schedule(self):
        if step := self.scheduler.schedule():
            assert sum(count for _, _, count, _ in step.chunks) <= self.scheduler.limits.max_step_tokens
            self.queued.append(step)
        return step

    def run(self):
        step, sampled = self.queued.popleft(), []
        for sequence in step.joined:
            self.tokens[sequence.row] = list(sequence.tokens)
            self.choices[sequence.row] = sequence.sampling and sequence.sampling.choice
        self.table |= {(row, index): block for row, index, block in step.table_writes}
        self.slots |= {(row, index): slot for row, index, slot in step.slot_writes}
        for source, target in step.copies:
            self.cache[target] = list(self.cache[source])
        self.cache |= {block: [None] * PAGE * (block > 0) for block in step.zero}
        for row, start, count, samples in step.chunks:
            if self.slots:
                self._advance_state(row, start, start + count)
            for position in range(start, start + count):
                self.cache[self.table[row, position // PAGE]][position % PAGE] = self.tokens[row][position]
            seen = [slot for index in range(-(-(start + count) // PAGE)) for slot in self.cache[self.table[row, index]]]
            assert "stale" not in seen
            assert seen[: start + count] == self.tokens[row][: start + count]
            if samples:
                sampled.append(next_token(seen[: start + count], self.choices[row]))
                self.tokens[row].append(sampled[-1])
        self.scheduler.commit(StepResult(sampled, {}))

    def _advance_state(self, row, start, end):
        """A state is the tokens that it has seen."""
        assert self.cache[self.slots[row, 0]] == self.tokens[row][:start]
        self.cache[self.slots[row, 0]] = self.tokens[row][:end]
        if (row, 1) in self.slots and end // PAGE * PAGE > start:
            self.cache[self.slots[row, 1]] = self.tokens[row][: end // PAGE * PAGE]

    def drain(self):
        while self.schedule():
            self.run()

    def deliver(self, sequence):
        for position in range(sequence.cached, sequence.reusable):
            self.cache[sequence.blocks[position // PAGE]][position % PAGE] = sequence.tokens[position]
        self.cache |= zip(sequence.slots, states_of(sequence.tokens[:-1]), strict=False)
        self.scheduler.received(sequence)


def states_of(tokens):
    return [tokens, tokens[: len(tokens) // PAGE * PAGE]]


def random_request(rng, longest, arrival):
    prompt = [rng.choice([1, 1, 1, 2]) for _ in range(rng.randint(1, longest - 1))]
    if rng.random() < 0.2:
        return [Sequence(prompt, len(prompt), arrival=arrival)]
    sampling, remote = Sampling(rng.randint(1, longest - len(prompt)), stop_token_ids=(STOP,)), rng.random() < 0.5
    choices = []
    for choice in range(rng.choice([1, 1, 3])):
        choice_sampling, first = sampling._replace(choice=choice), choices[0] if choices else None
        choices.append(
            Sequence(list(prompt), len(prompt), choice_sampling, arrival=arrival, may_receive=remote, sibling=first)
        )
    return choices


limits = st.builds(
    SchedulerLimits, blocks=st.integers(1, 14), page_tokens=st.just(PAGE), max_requests=st.integers(1, 6),
    max_step_tokens=st.integers(1, 20), prefix_cache=st.booleans(), max_receiving=st.integers(1, 3),
)  # fmt: skip


@settings(max_examples=800)
@given(limits, st.integers(), st.sampled_from([None, None, 0, 1, 8]))
def test_whatever_happens_every_sequence_ends_with_the_right_tokens_and_no_block_stays_held(limits, seed, spare_slots):
    if spare_slots is not None:
        limits = replace(limits, slots=limits.max_requests * slots_per_request(limits.prefix_cache) + spare_slots)
    rng, scheduler = random.Random(seed), Scheduler(limits)
    device, active = Device(scheduler), []
    arriving = [random_request(rng, min(limits.blocks * PAGE, 30), arrival) for arrival in range(12)]
    for _ in range(20_000):
        match rng.choice(["arrive", "cancel", "deliver", *["schedule", "run"] * 3]):
            case "arrive" if arriving:
                for sequence in arriving.pop(0):
                    scheduler.add(sequence)
                    active.append(sequence)
            case "cancel" if active and rng.random() < 0.05:
                scheduler.remove(sequence := active.pop(rng.randrange(len(active))))
                scheduler.remove(sequence)
            case "deliver" if zeroed := [sequence for sequence in scheduler.receiving if sequence.zeroed]:
                device.deliver(rng.choice(zeroed))
            case "schedule" if len(device.queued) < 2:
                oldest = next((sequence for sequence in scheduler.running if sequence.sampling), None)
                device.schedule()
                assert not oldest or oldest.end_reason != "preempted"
            case "run" if device.queued:
                device.run()
        assert len(scheduler.receiving) <= limits.max_receiving
        for sequence in (sequence for sequence in scheduler.take_changed() if sequence in active):
            if sequence.end_reason == "preempted":
                assert sequence.sampling
                active[active.index(sequence)] = again = sequence.resubmitted()
                scheduler.add(again)
            elif sequence.end_reason:
                assert sequence.tokens == undisturbed(sequence.tokens[: sequence.prompt_length], sequence.sampling)
                active.remove(sequence)
            elif not sequence.sampling and sequence.computed == len(sequence.tokens) and sequence.zeroed:
                lent = [device.cache[slot] for slot in sequence.slots]
                assert lent == states_of(sequence.tokens)[: len(lent)]
                scheduler.remove(sequence)
                active.remove(sequence)
        if not (arriving or active or device.queued):
            break
    assert arriving == active == [], "no progress"
    assert scheduler.pool.counts().held == 0
    assert not scheduler.ssm_slots or scheduler.ssm_slots.pool.counts().held == 0


def start(blocks=20, max_step_tokens=8, slots=0):
    scheduler = Scheduler(SchedulerLimits(blocks, PAGE, 8, max_step_tokens, slots=slots))
    return scheduler, Device(scheduler)


def add(scheduler, length, max_tokens=None, token=1, **fields):
    scheduler.add(sequence := Sequence([token] * length, length, max_tokens and Sampling(max_tokens), **fields))
    return sequence


def test_a_prefix_cache_hit_is_not_zeroed_and_the_last_token_is_still_computed():
    scheduler, device = start()
    add(scheduler, 12, 1)
    device.drain()
    again = add(scheduler, 12, 1)
    step = device.schedule()
    assert (again.cached, step.zero, step.chunks) == (8, again.blocks[2:], [(again.row, 8, 4, True)])


def test_streams_get_their_token_before_an_older_prompt_gets_the_rest():
    scheduler, device = start()
    stream = add(scheduler, 1, 10, arrival=2)
    device.schedule()
    prompt = add(scheduler, 30, 1, arrival=1)
    assert device.schedule().chunks == [(stream.row, 1, 1, True), (prompt.row, 0, 7, False)]


def test_admission_needs_all_the_blocks_and_a_spare_for_each_stream():
    scheduler, device = start(blocks=4)
    add(scheduler, 2, 10)
    large, small = add(scheduler, 12, 1, token=2), add(scheduler, 1, 1)
    device.schedule()
    assert scheduler.waiting == [large, small], "and nobody jumps the queue"


def test_blocks_get_no_new_owner_while_a_step_in_flight_writes_to_them():
    scheduler, device = start(blocks=1)
    cancelled = add(scheduler, 2, 2)
    device.schedule()
    scheduler.remove(cancelled)
    successor = add(scheduler, 2, 2)
    assert device.schedule() is None
    device.run()
    assert device.schedule().joined == [successor]


def test_choices_share_whole_blocks_and_copy_the_last():
    scheduler, device = start()
    first = add(scheduler, 10, 5, may_receive=True)
    second = add(scheduler, 10, 5, may_receive=True, sibling=first)
    device.drain()
    assert (first.state, second.state) == (State.RECEIVING, State.WAITING)
    assert scheduler.pool.match(first.keys(2, PAGE)) == [], "nothing is cached before it has arrived"
    device.deliver(first)
    assert device.schedule().copies == [(first.blocks[2], second.blocks[2])]
    assert second.blocks[:2] == first.blocks[:2]


def test_a_recurrent_model_resumes_at_a_prompts_end_an_answers_end_and_where_prompts_part():
    scheduler, device = start(blocks=60, slots=16)

    def run(tokens, max_tokens=1):
        scheduler.add(sequence := Sequence(list(tokens), len(tokens), Sampling(max_tokens)))
        device.drain()
        return sequence

    system = [1] * 9
    first = run([*system, *[2] * 9], max_tokens=12)
    assert run(first.tokens[:18]).cached == 16
    assert run([*first.tokens, 5]).cached == 28
    assert [run([*system, *[question] * 9]).cached for question in (3, 4)] == [0, 8]


def test_a_choice_stops_waiting_for_a_sibling_that_is_removed_without_having_been_added():
    scheduler, device = start()
    first = Sequence([1] * 10, 10, Sampling(5))
    second = add(scheduler, 10, 5, sibling=first)
    assert device.schedule() is None
    scheduler.remove(first)
    assert device.schedule().joined == [second]
