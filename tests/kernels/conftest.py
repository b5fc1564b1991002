"""With a GPU these tests run the Triton kernels on it. Without one, Triton's interpreter checks their logic."""

import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def half(device):
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
