import pytest
from hypothesis import given
from hypothesis import strategies as st

from ekiden.encoder_service.packing import default_budgets, find_budget, pack


@pytest.mark.parametrize(
    ("greatest", "budgets"), [(1024, (64, 128, 256, 512, 1024)), (800, (64, 128, 256, 512, 800)), (64, (64,))]
)
def test_default_budgets_double_and_end_with_the_greatest(greatest, budgets):
    assert default_budgets(64, greatest) == budgets


@pytest.mark.parametrize(("tokens", "budget"), [(0, 2048), (2048, 2048), (2049, 4096), (9000, None)])
def test_a_batch_takes_the_smallest_budget_that_holds_it(tokens, budget):
    assert find_budget([8192, 2048, 4096], tokens) == budget


def test_eight_images_with_a_limit_of_four_make_two_batches():
    assert pack([4] * 8, budget=64, max_images=4) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@given(st.lists(st.integers(1, 90), max_size=30), st.integers(1, 64), st.integers(1, 5))
def test_batches_keep_their_limits_start_with_the_oldest_and_leave_nothing_that_fits(sizes, budget, max_images):
    left = list(range(len(sizes)))
    for batch in pack(sizes, budget, max_images):
        room = budget - sum(sizes[index] for index in batch)
        assert batch[0] == left[0]
        assert len(batch) <= max_images
        assert room >= 0 or len(batch) == 1
        for index in batch:
            left.remove(index)
        assert len(batch) == max_images or all(sizes[index] > room for index in left)
    assert left == []
