import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so it comes before their import.

from tests.checkpoints import write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a small checkpoint by its name in tests/checkpoints.py."""
    root = tmp_path_factory.mktemp("checkpoints")

    def get(name):
        if not (root / name).exists():
            write_checkpoint(name, root / name)
        return root / name

    return get


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("qwen3")
