"""What each kind of cache holds, shares and finds again."""

import pytest

from ekiden.core.images import PromptImage
from ekiden.core.sampling import Sampling
from ekiden.scheduler.sequence import Sequence, State
from tests.scheduler.device import Device, full, state, undisturbed, window


def run(device, prompt, max_tokens=1):
    sequence = device.add(prompt, max_tokens)
    device.drain()
    assert sequence.end_reason == "length"
    return sequence


def test_a_prefix_cache_hit_is_not_zeroed_and_the_last_token_is_still_computed():
    run(device := Device.of(full(20)), 12)
    again = device.add(12, 1)
    step = device.schedule()
    assert (again.cached, step.blocks[0].zero, step.chunks) == (8, device.table(again)[2:], [(again.row, 8, 4, True)])


def test_blocks_get_no_new_owner_while_a_step_in_flight_writes_to_them():
    device = Device.of(full(1))
    cancelled = device.add(2, 2)
    device.schedule()
    device.scheduler.remove(cancelled)
    successor = device.add(2, 2)
    assert device.schedule() is None
    device.run()
    assert device.schedule().joined == [successor]


def test_choices_share_whole_blocks_and_copy_the_last():
    device = Device.of(full(20))
    first = device.add(10, 5, may_receive=True)
    second = device.add(10, 5, may_receive=True, sibling=first)
    device.drain()
    assert (first.state, second.state) == (State.RECEIVING, State.WAITING)
    assert not device.scheduler.kv_cache.match(first.keys(2, 4)), "nothing is cached before it has arrived"
    device.deliver(first)
    assert device.schedule().blocks[0].copies == [(device.table(first)[2], device.table(second)[2])]
    assert device.table(second)[:2] == device.table(first)[:2]


def test_a_choice_stops_waiting_for_a_sibling_that_is_removed_without_having_been_added():
    device, first = Device.of(full(20)), Sequence([1] * 10, 10, Sampling(5))
    second = device.add(10, 5, sibling=first)
    assert device.schedule() is None
    device.scheduler.remove(first)
    assert device.schedule().joined == [second]


def test_a_recurrent_model_resumes_at_a_prompts_end_an_answers_end_and_where_prompts_part():
    device, system = Device.of(full(60), state(16)), [1] * 9
    first = run(device, [*system, *[2] * 9], max_tokens=12)
    assert run(device, first.tokens[:18]).cached == 16
    assert run(device, [*first.tokens, 5]).cached == 28
    assert [run(device, [*system, *[question] * 9]).cached for question in (3, 4)] == [0, 8]


@pytest.mark.parametrize(("streams", "is_crowd"), [(7, False), (15, True)])
def test_in_a_crowd_a_stream_keeps_only_its_live_slot(streams, is_crowd):
    device = Device.of(full(500), state(16), requests=15, step_tokens=32)
    sequences = [device.add([index] * 6, 100) for index in range(streams)]
    while len(device.scheduler.running) < streams:
        device.step()
    assert not any(sequence.end_reason for sequence in sequences)
    device.drain()
    assert all(sequence.tokens == undisturbed(sequence.tokens[:6], sequence.sampling) for sequence in sequences)
    assert (run(device, sequences[0].tokens).cached < 104) == is_crowd


def test_a_recurrent_model_computes_a_short_image_prompt_itself_once_it_has_the_embedding():
    device = Device.of(full(8), state(16), page=64)
    sequence = device.add(20, 3, may_receive=True, images=(PromptImage(b"digest", (2,), 2, 2, "encoder"),))
    device.drain()
    assert (device.scheduler.running, sequence.computed) == ([sequence], 0)
    device.scheduler.set_embeddings(sequence, dict(enumerate(range(4), 2)), 6)
    device.drain()
    assert sequence.end_reason == "length"


def test_a_window_holds_only_its_blocks_however_long_the_sequence():
    device = Device.of(window(100, 9))
    sequence = device.add(range(1000), 200)
    while len(sequence.tokens) == 1000:
        device.step()
    assert device.most_held == [4], "two earlier blocks, and the two of a step"
    device.most_held = [0]
    device.drain()
    assert (sequence.end_reason, device.most_held) == ("length", [3])


def test_a_hand_off_carries_only_the_last_window():
    device = Device.of(full(30), window(10, 9))
    sequence = device.add(103, 1, may_receive=True)
    device.drain()
    firsts, targets = device.scheduler.kv_cache.missing_blocks(sequence)
    assert (firsts, list(map(len, targets))) == ([0, 23], [26, 3])


@pytest.mark.parametrize("groups", [[window(24, 9)], [full(600), window(24, 9)]], ids=["alone", "mixed"])
def test_a_long_prompt_leaves_the_windows_at_the_ends_of_other_prompts_and_answers_cached(groups):
    device = Device.of(*groups)
    first = run(device, [2] * 50, max_tokens=30)
    run(device, [3] * 2000)
    assert run(device, [*first.tokens, 5]).cached == 76
    assert run(device, [*first.tokens[:50], 5]).cached == 48


def test_a_prefix_counts_as_cached_only_where_every_group_can_resume():
    device = Device.of(full(600), window(12, 9))
    run(device, range(400))
    assert run(device, [*range(202), 998]).cached < 200, "the window there has been evicted"
    assert run(device, [*range(202), 999]).cached == 200, "and now it is kept, as prompts part there"
