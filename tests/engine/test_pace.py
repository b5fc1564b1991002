import pytest

from ekiden.engine.pace import Pace
from ekiden.scheduler.step import Step


def test_a_prompts_tokens_cost_what_they_add_to_a_step_and_waiting_costs_nothing():
    streams, pace = [(row, 9, 1, True) for row in range(8)], Pace()
    pace.note(Step(chunks=streams), 100, 100, 100.01)
    pace.note(Step(chunks=[*streams, (8, 0, 1001, 0)], prompt_tokens=1000), 100, 100, 100.04)  # Behind the first.
    pace.note(Step(chunks=[(8, 0, 20, 0)], prompt_tokens=19), 200, 200, 201)  # Too few tokens to tell.
    assert (pace.step_seconds, pace.token_seconds) == pytest.approx((0.01, 20e-6))


def test_a_step_with_drafts_is_charged_the_hosts_pause_after_it_but_no_wait_for_the_device_or_for_work():
    drafting, pace = Step(chunks=[(0, 9, 4, 4)], num_drafts=3), Pace()
    times = (0, 0, 10), (12, 50, 60), (900, 900, 910)
    assert [pace.note(drafting, *one) for one in times] == [10, 12, 12]
    assert pace.note(Step(chunks=[(0, 13, 1, 1)]), 912, 912, 922) == 10


def test_the_pause_counts_even_if_a_small_models_steps_are_shorter():
    drafting, pace = Step(chunks=[(0, 9, 4, 4)], num_drafts=3), Pace()
    pace.note(drafting, 0, 0, 0.001)
    assert pace.note(drafting, 0.003, 0.003, 0.004) == pytest.approx(0.003)


def test_a_worker_that_froze_in_a_prompt_looks_slow_only_for_a_while():
    prompt, pace = Step(chunks=[(0, 0, 1001, 0)], prompt_tokens=1000), Pace()
    pace.note(prompt, 100, 100, 100.02)
    pace.note(prompt, 101, 101, 113)
    pace.expire(114)
    assert pace.token_seconds > 1e-3
    pace.expire(124)
    assert pace.token_seconds == pytest.approx(20e-6)
