"""The number of drafts follows what they cost and yield. The device's times are made up, so nothing is timed."""

import random

import pytest

from ekiden.scheduler.limits import DraftLimits
from tests.scheduler.device import Device, full, state, undisturbed


def serve(streams, tokens, rate, time, *groups, shadowed=False, most=7, always=False, overlap=False):
    """Returns the scheduler, and the time that it took. `rate` gives the chance of a right draft."""
    rng, limits, times = random.Random(0), DraftLimits(most, 256, always, shadowed, overlap), []
    device = Device.of(full(10_000), *groups, page=64, requests=64, step_tokens=512, drafts=limits)
    device.guesses_right = lambda row, position: rng.random() < rate(row, position)
    device.time = lambda step: times.append(time(step) * rng.uniform(0.98, 1.02)) or times[-1]
    sequences = [device.add([index], tokens) for index in range(streams)]
    while overlap and (device.queued or device.schedule()):
        device.schedule()
        device.run()
    device.drain()
    assert sequences[-1].tokens == undisturbed([streams - 1], sequences[-1].sampling)
    return device.scheduler, sum(times)


def memory_bound(step):
    """Tokens are free up to 64, and a pass of the drafter costs a twentieth."""
    return max(1, sum(chunk[2] for chunk in step.chunks) / 64) + 0.05 * (max(chunk[3] for chunk in step.chunks) - 1)


def compute_bound(step):
    return sum(chunk[2] for chunk in step.chunks)


def test_good_drafts_come_close_to_the_best_fixed_number():
    fixed = [serve(1, 1000, lambda *_: 0.75, memory_bound, most=most, always=True)[1] for most in (3, 5, 7)]
    assert serve(1, 1000, lambda *_: 0.75, memory_bound)[1] < 1.1 * min(fixed) < 500


@pytest.mark.parametrize("shadowed", [False, True])
@pytest.mark.parametrize(
    ("streams", "rate", "time"),
    [(1, 0, memory_bound), (8, 0.03, memory_bound), (4, 0.8, compute_bound), (1, 0.6, compute_bound)],
)
def test_drafts_that_are_wrong_or_dear_cost_under_two_percent(streams, rate, time, shadowed):
    plain = serve(streams, 600, lambda *_: rate, time, most=0)[1]
    assert serve(streams, 600, lambda *_: rate, time, shadowed=shadowed)[1] < 1.02 * plain


def test_a_trial_that_loses_is_not_repeated_while_it_is_in_flight():
    def time(step):
        return 4 if step.num_drafts else 1

    one_by_one, overlapping = (serve(1, 900, lambda *_: 0.6, time, overlap=on)[0] for on in (False, True))
    assert 0 < overlapping.draft_tokens <= one_by_one.draft_tokens


def test_good_drafts_are_found_while_steps_overlap():
    assert serve(1, 1000, lambda *_: 0.75, memory_bound, overlap=True)[1] < 450


def test_only_the_streams_whose_drafts_are_right_get_any():
    scheduler, _ = serve(16, 300, lambda row, _: row == 3, memory_bound, shadowed=True)
    assert scheduler.draft_tokens_accepted > 200
    assert scheduler.draft_tokens < 1.1 * scheduler.draft_tokens_accepted


def test_a_drafter_that_was_given_up_is_tried_again():
    _, seconds = serve(1, 1200, lambda _, position: position > 300, memory_bound)
    assert seconds < 700


@pytest.mark.parametrize("groups", [(), (state(128),)])
def test_a_fixed_number_is_always_drafted_but_not_past_the_last_token(groups):
    scheduler, steps = serve(2, 203, lambda *_: 1, lambda _: 1, *groups, most=3, always=True)
    assert (round(steps), scheduler.draft_tokens, scheduler.draft_tokens_accepted) == (52, 302, 302)
