from itertools import cycle

import pytest

from ekiden.engine.step_size import choose_step_tokens


@pytest.mark.parametrize(
    ("fixed_ms", "ms_per_1024", "cap", "expected"),
    [
        pytest.param(2, 21, 4096, 1024, id="a dense model gains nothing from a longer pause"),
        pytest.param(30, 12, 4096, 4096, id="an MoE model reads every expert in any step"),
        pytest.param(12, 25, 4096, 2048, id="the gain runs out"),
        pytest.param(0, 5, 8192, 4096, id="a small model's steps stay short"),
        pytest.param(30, 12, 3000, 3000, id="the cap holds"),
        pytest.param(30, 12, 100, 100, id="and so does a small one"),
    ],
)
def test_a_step_grows_while_that_pays(fixed_ms, ms_per_1024, cap, expected):
    assert choose_step_tokens(lambda tokens: (fixed_ms + ms_per_1024 * tokens / 1024) / 1000, cap) == expected


@pytest.mark.parametrize("delays", [[0.2, 0, 0, 0.1, 0.3, 0, 0, 0, 0.2], [0.02, 0, 0.03, 0.01] * 10])
def test_a_disturbed_measurement_does_not_decide(delays):
    delays = iter(delays)
    assert choose_step_tokens(lambda tokens: 0.023 * tokens / 1024 + next(delays, 0), 4096) == 1024


def test_timing_ends_on_a_gpu_that_is_never_quiet():
    delays = cycle([0, 0.01, 0.02])
    assert choose_step_tokens(lambda tokens: 0.023 * tokens / 1024 + next(delays), 4096) == 1024
