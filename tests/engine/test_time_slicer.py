from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ekiden.engine import time_slicer
from ekiden.engine.time_slicer import TimeSlicer, make_slicer_rows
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
