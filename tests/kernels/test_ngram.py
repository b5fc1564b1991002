import pytest
import torch

from ekiden.kernels.sampling.ngram import look_up_torch, look_up_triton


def drafts_after(history, count=4):
    tokens = torch.tensor([[*history, *[0] * count]], dtype=torch.int32)
    look_up_torch(tokens, torch.tensor([0]), torch.tensor([len(history)]), count)
    return tokens[0, len(history) :].tolist()


@pytest.mark.parametrize(
    ("history", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2], [3, 4, 5, 6]),  # The longest match,
        ([1, 3, 4, 1, 5, 6, 7, 8, 9, 1], [5, 6, 7, 8]),  # and the latest.
        ([9, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([1, 2, 3], [3, 3, 3, 3]),
        ([7], [7, 7, 7, 7]),
    ],
)
def test_drafts_are_what_followed_the_same_ending(history, drafts):
    assert drafts_after(history) == drafts


def test_the_kernel_agrees_with_its_torch_form_and_writes_only_after_each_rows_first_length(device):
    expected = torch.randint(3, (6, 4200), dtype=torch.int32)
    rows, lengths = torch.tensor([[4, 0, 0, 0, 1, 2, 3], [1, 50, 51, 52, 4198, 2049, 7]], dtype=torch.int32)
    before, actual = expected.clone(), expected.to(device, copy=True)
    look_up_torch(expected, rows, lengths, 5)
    look_up_triton(actual, rows.to(device), lengths.to(device), 5)
    assert torch.equal(actual.cpu(), expected)
    assert (expected != before).any(dim=1).tolist() == [True] * 5 + [False]
    assert torch.equal(expected[0, :50], before[0, :50])
    assert torch.equal(expected[0, 55:], before[0, 55:])
