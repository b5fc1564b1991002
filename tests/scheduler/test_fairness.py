"""Who runs when: no prompt holds up a shorter one or starves, and a shared prefix is computed and held once."""

from dataclasses import replace

import pytest

from ekiden.scheduler.sequence import State
from ekiden.scheduler.waiting_queue import WORK_TOKENS
from tests.scheduler.device import Device, full, state, window

REAL = {"page": 64, "requests": 256, "step_tokens": 2048}
KINDS = {
    "full": [full(4000)],
    "window": [window(4000, 4096)],
    "full-window": [full(4000), window(1000, 128)],
    "full-state": [full(4000), state(512)],
}
every_kind = pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)


def counts(step):
    return {sequence: count for sequence, (_, _, count, _) in zip(step.sequences, step.chunks, strict=True)}


def test_streams_get_their_token_before_an_older_prompt_gets_the_rest():
    device = Device.of(full(20))
    stream = device.add(1, 10, arrival=2)
    device.schedule()
    prompt = device.add(30, 1, arrival=1)
    assert device.schedule().chunks == [(stream.row, 1, 1, True), (prompt.row, 0, 7, False)]


def test_a_step_is_kept_short_only_while_a_stream_waits_for_it():
    device = Device(replace(Device.of(full(200), step_tokens=16).scheduler.limits, tokens_beside_streams=8))
    prompt = device.add(100, 1)
    assert counts(device.step()) == {prompt: 16}
    stream = device.add([2], 3)
    assert [counts(device.step()) for _ in range(4)] == [
        {stream: 1, prompt: 15}, {stream: 1, prompt: 7}, {stream: 1, prompt: 7}, {prompt: 16},
    ]  # fmt: skip


def test_a_prompt_advances_beside_more_streams_than_a_step_has_tokens():
    device = Device.of(full(200), requests=20, step_tokens=16)
    for token in range(19):
        device.add([token], 20)
    device.step()
    prompt = device.add(10, 1)
    assert counts(device.step())[prompt] == 2


@every_kind
def test_a_short_prompt_behind_a_long_one_runs_in_the_next_step(groups):
    device = Device.of(*groups, **REAL)
    long = device.add(100_000, 1)
    device.step()
    queued, short = device.add([2] * 100_000, 1), device.add([3] * 300, 1)
    assert counts(device.step()) == {short: 300, long: 1748}
    assert (short.end_reason, queued.state) == ("length", State.WAITING)


def test_prompts_of_similar_lengths_go_one_after_the_other():
    device = Device.of(full(1000), **REAL)
    first, second = device.add(6000, 1), device.add([2] * 3500, 1)
    assert [counts(device.step()) for _ in range(3)] == [{first: 2048}, {first: 2048}, {first: 1904, second: 144}]


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step():
    device = Device.of(full(1000), **REAL)
    long = device.add(20_480, 1)
    for token in range(2, 300):
        device.add([token] * 200, 1)
    for _ in range(20):
        device.step()
    assert long.end_reason == "length"


def test_a_short_prompt_does_not_overtake_one_of_higher_priority():
    device = Device.of(full(1000), **REAL)
    long, _ = device.add(10_000, 1, priority=-1), device.add([2] * 100, 1)
    assert counts(device.step()) == {long: 2048}


def test_a_prompt_of_higher_priority_does_not_wait_for_a_running_one():
    device = Device.of(full(1000), **REAL)
    device.add(10_000, 1)
    device.step()
    urgent = device.add([2] * 9000, 1, priority=-1)
    assert counts(device.step()) == {urgent: 2048}


def test_pending_hand_offs_hold_up_no_prompt_that_needs_none():
    device = Device.of(full(1000), **REAL)
    for token in range(2, 67):
        device.add([token] * 200, 1, may_receive=True)
    short = device.add(5, 1, may_receive=True)
    device.step()
    assert (len(device.scheduler.receiving), len(device.scheduler.waiting), short.end_reason) == (64, 1, "length")


def test_long_hand_offs_leave_room_for_short_ones():
    device = Device.of(full(4000), **REAL)
    for token in range(2, 67):
        device.add([token] * 3000, 1, may_receive=True)
    short = device.add(500, 1, may_receive=True)
    device.drain()
    assert (len(device.scheduler.receiving), short.state) == (33, State.RECEIVING)


def test_admission_needs_all_the_blocks_and_a_spare_for_each_stream():
    device = Device.of(full(4))
    device.add(2, 10)
    large = device.add([2] * 12, 1)
    device.schedule()
    assert list(device.scheduler.waiting) == [large]


def test_a_prompt_that_waits_for_memory_is_passed_by_no_more_tokens_than_it_has():
    device = Device.of(full(30), step_tokens=100)
    holder, large = device.add(40), device.add([2] * 100, 1)
    small = [device.add([token] * 20, 1) for token in range(3, 13)]
    device.drain()
    assert [sequence.end_reason for sequence in small] == ["length"] * 5 + [None] * 5
    device.scheduler.remove(holder)
    assert device.step().joined[0] is large


@every_kind
def test_requests_that_arrive_together_compute_and_hold_their_shared_prefix_once(groups):
    device = Device.of(*groups, **REAL)
    requests = [device.add([1] * 8192 + [token] * 30, 20) for token in range(2, 18)]
    device.drain()
    assert [sequence.cached for sequence in requests] == [0] + [8192] * 15
    assert device.computed_tokens == 8192 + 16 * (30 + 19)
    assert device.most_held[0] <= 128 + 16


@every_kind
def test_requests_that_arrive_together_receive_their_shared_prefix_once(groups):
    device, received = Device.of(*groups, **REAL), 0
    requests = [device.add([1] * 8192 + [token] * 100, 20, may_receive=True) for token in range(2, 18)]
    while device.step() or device.scheduler.receiving:
        for sequence in list(device.scheduler.receiving):
            received += len(device.scheduler.kv_cache.missing_blocks(sequence)[1][0])
            device.deliver(sequence)
    assert {sequence.end_reason for sequence in requests} == {"length"}
    assert max(received, device.most_held[0]) <= 128 + 16 * 2


@every_kind
@pytest.mark.parametrize("shared", [1000, 5000])
def test_behind_a_shared_prefix_hand_offs_run_side_by_side(groups, shared):
    device = Device.of(*groups, **REAL)
    for index in range(16):
        device.add([1] * shared + [2 + index] * 200, 1, may_receive=True)
    device.drain()
    device.deliver(device.scheduler.receiving[0])
    device.drain()
    assert len(device.scheduler.receiving) == 15


def test_a_short_prompt_does_not_wait_for_a_shared_prefix_that_gets_no_tokens():
    device = Device.of(full(3000), page=64, requests=16, step_tokens=512)
    for prompt in [2] * 60_000, [1] * 1024 + [3] * 20_000, [4] * 19_000:
        device.add(prompt, 1)
        device.schedule()
    short = device.add([1] * 1024 + [5] * 10, 1)
    assert short in device.schedule().sequences


def test_a_request_stops_waiting_for_a_shared_prefix_when_its_leader_is_cancelled():
    device = Device.of(full(1000), **REAL)
    leader, follower = device.add(8000, 1), device.add(8000, 1)
    device.step()
    device.scheduler.remove(leader)
    device.drain()
    assert (follower.cached, follower.end_reason) == (2048, "length")


def test_nothing_waits_for_a_hand_off_that_has_failed_but_still_holds_its_blocks():
    device = Device.of(full(1000), **REAL)
    failed, follower = (device.add(8000, 1, may_receive=True) for _ in range(2))
    device.drain()
    assert follower.state is State.WAITING
    device.scheduler.abandon(failed)
    device.drain()
    assert follower.state is State.RECEIVING


def test_a_short_request_does_not_wait_for_a_long_hand_off_that_begins_like_it():
    device = Device.of(full(4000), **REAL)
    device.add(100_000, 1, may_receive=True)
    short = device.add(500, 1, may_receive=True)
    device.drain()
    assert short.state is State.RECEIVING


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_many_choices_of_a_long_prompt_start_a_few_in_each_step_and_receive_it_once(prefix_cache):
    device = Device.of(full(800), state(64), **REAL | {"requests": 32}, prefix_cache=prefix_cache)
    stream, first = device.add([2], 100), device.add(length := WORK_TOKENS // 4, 2, may_receive=True)
    choices = [device.add(length, 2, may_receive=True, sibling=first) for _ in range(23)]
    device.step()
    device.deliver(first)
    while any(sequence.state is not State.ENDED for sequence in choices):
        step = device.step()
        assert len(step.joined) <= 4
        assert stream in step.sequences
    assert all(sequence.forked for sequence in choices)


@pytest.mark.parametrize("may_receive", [False, True])
def test_a_queue_sorted_by_falling_length_is_not_looked_up_whole_in_every_step(monkeypatch, may_receive):
    device, looked_up = Device.of(full(1000), requests=64, step_tokens=8, max_receiving=2), []
    for index in range(30):
        device.add([index] * (100 - index), 1, may_receive=may_receive)
    device.step()
    look_up = device.scheduler.kv_cache.look_up
    monkeypatch.setattr(device.scheduler.kv_cache, "look_up", lambda one: looked_up.append(one) or look_up(one))
    device.step()
    assert len(looked_up) == 1
