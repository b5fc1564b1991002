"""The shortest run that the leak check accepts: Ekiden passes it, and fails it once leaks are planted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.__main__ import main
from tests.chaos.leaks import LEAST_FAULTS, LEAST_REQUESTS
from tests.chaos.runs import run_chaos

SHORTEST = "--faults", LEAST_FAULTS, "--requests", LEAST_REQUESTS, "--parts", 1


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.xdist_group("no leaks")  # So that the two runs go side by side.
def test_routers_and_workers_leak_nothing(tmp_path, program):
    program("redis-server")
    status, report = run_chaos(tmp_path, *SHORTEST)
    assert (status, report["problems"], report["leaks"]) == (0, [], {})
    for role, figures in report["resources"].items():
        assert figures["descriptors"][-1] == figures["descriptors"][0], role


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.xdist_group("planted leaks")
def test_a_planted_leak_of_each_kind_fails_the_run(tmp_path, program):
    program("redis-server")
    paths = str(Path(__file__).with_name("planted")), os.environ.get("PYTHONPATH")
    status, report = run_chaos(tmp_path, *SHORTEST, PYTHONPATH=os.pathsep.join(filter(None, paths)))
    assert (status, report["problems"]) == (1, [])
    # The router's heap is resident too, which may or may not pass that wider limit.
    assert set(report["leaks"]) - {"router: resident KiB"} == {
        "router: heap KiB",
        "router: objects",
        "prefill: threads",
        "decode: descriptors",
        "encoder: resident KiB",
    }


def test_a_pool_that_fills_is_no_leak_of_threads_but_a_second_pool_is():
    program = """
import asyncio, time, uvloop
from tests.chaos.probe import count_threads
async def fill_the_pool():
    await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.05) for _ in range(3)))
    print(count_threads())
loops = [uvloop.new_event_loop(), uvloop.new_event_loop()]
print(count_threads())
for loop in loops:
    loop.run_until_complete(fill_the_pool())
"""
    before, filled, doubled = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert before == filled < doubled


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--faults", LEAST_FAULTS - 1], "could miss a leak"),
        (["--requests", LEAST_REQUESTS - 1], "could miss a leak"),
        (["--parts", 0], "must be at least 1"),
        (["--faults", 0, "--no-leak-check"], "must be at least 1"),
    ],
)
def test_a_run_that_could_not_fail_is_refused(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.setattr(sys, "argv", ["chaos", str(tmp_path), *map(str, flags)])
    with pytest.raises(SystemExit, match=r"^2$"):
        main()
    assert cause in capsys.readouterr().err
