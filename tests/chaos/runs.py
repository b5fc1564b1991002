"""Chaos runs for tests."""

import json
import sys

from tests.servers import started


def run_chaos(folder, *flags, **environment):
    """Gives the run's exit status and its report."""
    command = [sys.executable, "-m", "tests.chaos", folder, "--distinct", "24", *map(str, flags)]
    with started(command, folder / "chaos.log", **environment) as run:
        status = run.wait()
        report = json.loads((folder / "report.json").read_text())
    print((folder / "chaos.log").read_text())
    return status, report
