"""Runs that are too short for a leak check. docs/performance.md has the long ones."""

import os

import pytest

from tests.chaos.runs import run_chaos

SHORT = "--requests", 100, "--parts", 1, "--no-leak-check"


def test_a_few_faults_of_every_kind_change_no_answer(tmp_path, program):
    program("redis-server")
    status, report = run_chaos(tmp_path, "--faults", 6, *SHORT)
    assert (status, report["problems"]) == (0, [])
    assert report["requests"]["same"] >= 100
    assert len(report["rude clients"]) == 5
    assert set(report["faults"]) == {"kill", "terminate", "pause", "freeze"}
    assert min(report["first router"][count] for count in ("worker_lost", "placements_heard")) > 0


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="network namespaces need root")
def test_cut_links_between_hosts_change_no_answer(tmp_path, program):
    program("redis-server")
    program("ip")
    status, report = run_chaos(tmp_path, "--namespaces", "--faults", 8, *SHORT)
    assert (status, report["problems"]) == (0, [])
    assert report["requests"]["same"] >= 100
    assert {"unplug", "partition"} < set(report["faults"])
