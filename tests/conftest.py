"""Fixtures import what they need themselves: xdist's controller loads this file before it starts any worker."""

import atexit
import gc
import os
import shutil
import threading
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import torch
from hypothesis import settings

os.environ["USE_HUB_KERNELS"] = "NO"  # Or on a GPU the reference would run kernels from the hub.
# PyTorch 2.11's flight recorder notes a new process group without a lock, which can crash ranks that are threads.
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so it comes before their import.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
atexit.register(gc.unfreeze)  # Or Triton reports leaks. No earlier, as pytest ends with several collections.

# The files that use one of these fixtures run in a row on one xdist worker, and its processes then end.
# A cluster takes seconds to start, and even an idle one takes a few percent of a core.
SHARED_CLUSTERS = "cluster", "thinker"
_RUNNING = pytest.StashKey[ExitStack]()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # It would walk the imported modules again and again, and find next to nothing.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `--dist loadgroup`, a test that has no group stays with the rest of its file."""
    from xdist.scheduler import LoadGroupScheduling

    class ByGroupOrFile(LoadGroupScheduling):
        def _split_scope(self, nodeid):
            return super()._split_scope(nodeid).partition("::")[0]

    return ByGroupOrFile(config, log) if config.getvalue("dist") == "loadgroup" else None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name != "chaos")  # The longest start first, so that none ends alone.
    groups = {item.path: name for item in items for name in SHARED_CLUSTERS if name in item.fixturenames}
    for item in items:
        if item.path in groups:
            item.add_marker(pytest.mark.xdist_group(groups[item.path]))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    def group(test):
        return test and test.get_closest_marker("xdist_group")

    try:
        return (yield)
    finally:
        if group(item) != group(nextitem) and _RUNNING in item.config.stash:
            item.config.stash[_RUNNING].close()


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    from tests.interpreter import skip_idle_work

    with pytest.MonkeyPatch.context() as patch:
        skip_idle_work(patch)
        yield


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Hides what earlier files left. Each engine collects garbage as it closes, and would walk all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a small checkpoint by its name in tests/checkpoints.py or tests/vision.py."""
    from tests.checkpoints import write_checkpoint
    from tests.vision import VISION_MODELS, write_vision_checkpoint

    root = tmp_path_factory.mktemp("checkpoints")

    def get(name):
        if not (root / name).exists():
            (write_vision_checkpoint if name in VISION_MODELS else write_checkpoint)(name, root / name)
        return root / name

    return get


@pytest.fixture(scope="session")
def draft_case(tmp_path_factory):
    """Gives the folders of a target and its drafter, by their name in tests/draft_checkpoints.py."""
    from tests.draft_checkpoints import write_case

    root = tmp_path_factory.mktemp("drafters")
    return cache(lambda name: write_case(name, root / name))


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("qwen3")


@pytest.fixture(scope="session")
def shared_cluster(pytestconfig, tmp_path_factory):
    """Gives the `ekiden serve` of these arguments, started once for its group of files.

    No test may break it, or make it use a fallback.
    """
    from tests.servers import served

    @contextmanager
    def checked(model, *flags):
        with served(model, tmp_path_factory.mktemp("cluster"), *flags) as running:
            yield running
            running.assert_idle()
            running.assert_no_fallback()
            assert "Traceback" not in running.log.read_text()

    @cache
    def get(model, *flags):
        running = stack.enter_context(checked(model, *flags))
        stack.callback(get.cache_clear)
        return running

    with ExitStack() as stack:
        pytestconfig.stash[_RUNNING] = stack
        yield get


@pytest.fixture(scope="module")
def cluster(shared_cluster, tiny):
    """A cluster with one worker of each role."""
    return shared_cluster(tiny, "--max-step-tokens", 100, "--memory", "700MiB")


@pytest.fixture(scope="session")
def llm(tiny):
    from ekiden import LLM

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
