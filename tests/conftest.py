import gc
import os
import shutil
import threading
from functools import cache

import pytest
import torch
from hypothesis import settings

os.environ["USE_HUB_KERNELS"] = "NO"  # Or on a GPU the reference would run kernels from the hub.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so it comes before their import.

from ekiden import LLM
from tests.checkpoints import write_checkpoint
from tests.draft_checkpoints import write_case
from tests.servers import served
from tests.vision import VISION_MODELS, write_vision_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports leaks as Python exits.


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Hides what earlier files left. Each engine collects garbage as it closes, and would walk all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a small checkpoint by its name in tests/checkpoints.py or tests/vision.py."""
    root = tmp_path_factory.mktemp("checkpoints")

    def get(name):
        if not (root / name).exists():
            (write_vision_checkpoint if name in VISION_MODELS else write_checkpoint)(name, root / name)
        return root / name

    return get


@pytest.fixture(scope="session")
def draft_case(tmp_path_factory):
    """Gives the folders of a target and its drafter, by their name in tests/draft_checkpoints.py."""
    root = tmp_path_factory.mktemp("drafters")
    return cache(lambda name: write_case(name, root / name))


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("qwen3")


@pytest.fixture(scope="session")
def cluster(tiny, tmp_path_factory):
    """`ekiden serve` with one worker of each role. No test may break it, or make it use a fallback."""
    with served(tiny, tmp_path_factory.mktemp("cluster"), "--max-step-tokens", 100, "--memory", "700MiB") as running:
        yield running
        running.assert_idle()
        running.assert_no_fallback()
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny, device="cpu", memory="700MiB", prefix_cache=False) as in_process:
        yield in_process


@pytest.fixture(scope="session")
def program():
    """Finds a program that pip cannot install. Without it a test is skipped, except in CI."""

    def find(name):
        if not (path := shutil.which(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"{name} is not installed; the README says how to get it"
            )
        return path

    return find


@pytest.fixture
def hold_up(monkeypatch):
    """Makes a method wait until the event that this returns is set."""
    gates = []

    def hold(owner, name):
        gates.append(gate := threading.Event())
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: gate.wait() and method(*arguments))
        return gate

    yield hold
    for gate in gates:
        gate.set()
