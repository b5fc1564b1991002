from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.engine import time_slicer
from ekiden.engine.engine import Engine
from ekiden.engine.runner import Launched
from ekiden.engine.time_slicer import TimeSlicer, make_slicer_rows
from tests.plans import memory_for, plan_for
from tests.servers import wait_for


@pytest.fixture
def workers(tmp_path):
    return [TimeSlicer(slicer_row, torch.device("cpu")) for slicer_row in make_slicer_rows(tmp_path / "board", 2)]


def test_a_worker_queues_steps_only_while_nobody_else_waits(workers, monkeypatch):
    monkeypatch.setitem(time_slicer.CLAIM_SECONDS, "cpu", 20)
    first, second = workers
    with ThreadPoolExecutor() as threads:
        first.take()
        first.take()
        seconds_slice = threads.submit(second.take)
        wait_for(lambda: second._row[0])
        firsts_next = threads.submit(first.take)
        first.release()
        with pytest.raises(TimeoutError):
            seconds_slice.result(0.1)
        first.release()
        seconds_slice.result(10)
        with pytest.raises(TimeoutError):
            firsts_next.result(0.1)
        second.release()
        firsts_next.result(10)


def test_a_frozen_workers_time_slice_expires(workers):
    frozen, other = workers
    frozen.take()
    with ThreadPoolExecutor() as threads:
        assert threads.submit(other.take).exception(10) is None


def test_a_step_that_is_timed_at_start_keeps_its_time_slice_to_its_end(checkpoint, tmp_path, monkeypatch):
    (row,), model, wait, held = make_slicer_rows(tmp_path / "board", 1), checkpoint("qwen3"), Launched.wait, []
    neighbours_view = np.memmap(row.path, np.float64, "r")
    monkeypatch.setattr(Launched, "wait", lambda launched: (wait(launched), held.append(neighbours_view[1] > 0))[0])
    plan = plan_for(model, device="cpu", memory=str(memory_for(model, 32, device="cpu")))
    with closing(Engine(Checkpoint(str(model)), plan, slicer_row=row)) as engine:
        assert held[-2:] == [True, True]
        assert engine.runner.time_slicer.path == row.path
        assert not neighbours_view.any()
