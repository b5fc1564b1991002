import pytest

from ekiden.engine.pace import Pace
from ekiden.scheduler.step import Step


def test_a_prompts_tokens_cost_what_they_add_to_a_step_and_waiting_costs_nothing():
    streams, pace = [(row, 9, 1, True) for row in range(8)], Pace()
    pace.note(Step(chunks=streams), start=100, end=100.01)
    pace.note(Step(chunks=[*streams, (8, 0, 1001, False)]), start=100, end=100.04)  # Queued behind the first.
    pace.note(Step(chunks=[(8, 0, 20, False)]), start=200, end=201)  # Too few tokens to tell.
    assert (pace.step_seconds, pace.token_seconds) == pytest.approx((0.01, 20e-6))
