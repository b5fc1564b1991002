"""The short form. docs/performance.md has the long ones."""

import json
import sys

from tests.servers import started


def test_a_few_faults_of_every_kind_change_no_answer(tmp_path, program):
    program("redis-server")
    sizes = "--faults", "6", "--requests", "100", "--distinct", "24", "--parts", "1"
    with started([sys.executable, "-m", "tests.chaos", tmp_path, *sizes], tmp_path / "chaos.log") as run:
        assert run.wait() == 0
    output = (tmp_path / "chaos.log").read_text()
    report = json.loads(output[output.index("{\n") : output.rindex("}") + 1])
    assert report["requests"]["same"] >= 100
    assert min(report["first router"][count] for count in ("worker_lost", "placements_heard")) > 0
