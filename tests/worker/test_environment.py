"""What a worker checks before it loads, and what ends it later."""

import asyncio
import os
import resource
from types import SimpleNamespace

import pytest
import torch

from ekiden.cli.flags import drop_service_links
from ekiden.core.errors import StartupError
from ekiden.worker import environment, process
from tests.plans import plan_for


@pytest.fixture
def plan(tiny):
    return plan_for(tiny, True, device="cpu", memory="700MiB")


def test_a_full_shared_memory_is_refused(plan, monkeypatch):
    environment.check_environment(plan)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=2**20))
    with pytest.raises(StartupError, match=r"/dev/shm has 1\b.*--shm-size"):
        environment.check_environment(plan)


@pytest.mark.parametrize(("most", "warned"), [(2**23, True), (resource.RLIM_INFINITY, False)])
def test_a_low_memlock_limit_is_a_warning_where_there_is_rdma(plan, monkeypatch, tmp_path, caplog, most, warned):
    (tmp_path / "uverbs0").touch()
    raised = []
    monkeypatch.setattr(environment, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(environment, "may_lock_any_memory", lambda: False)
    monkeypatch.setattr("resource.getrlimit", lambda kind: (2**16, most))
    monkeypatch.setattr("resource.setrlimit", lambda kind, limits: raised.append(limits))
    environment.check_environment(plan)
    assert (raised, "ulimit -l unlimited" in caplog.text) == ([(most, most)], warned)


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_memory_that_cuda_ipc_cannot_share_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "max_split_size_mb:64, expandable_segments: True")
    environment.check_allocator(torch.device("cpu"))
    with pytest.raises(StartupError, match=f"{name} is .*CUDA IPC"):
        environment.check_allocator(torch.device("cuda"))


def test_kubernetes_service_links_are_not_flags(monkeypatch):
    monkeypatch.setenv("EKIDEN_PORT", "tcp://10.0.0.1:8000")
    monkeypatch.setenv("EKIDEN_GRPC_PORT", "50052")
    drop_service_links()
    assert ("EKIDEN_PORT" in os.environ, os.environ["EKIDEN_GRPC_PORT"]) == (False, "50052")


async def test_a_worker_exits_if_its_device_is_seen_stuck_twice_in_a_row(monkeypatch):
    sightings, codes, alarms = iter([True, False, False, True, True, "never asked"]), [], []
    worker = type("Worker", (), {"stuck_seconds": 7, "is_stuck": property(lambda self: next(sightings))})()
    monkeypatch.setattr(process, "_WATCHDOG_SECONDS", 0)
    monkeypatch.setattr("faulthandler.dump_traceback_later", lambda seconds, exit: alarms.append((seconds, exit)))
    monkeypatch.setattr("os._exit", codes.append)
    async with asyncio.timeout(10):
        await process._exit_if_stuck(worker)
    assert (codes, list(sightings)) == ([1], ["never asked"])
    assert set(alarms) == {(7, True)}
