import logging
import time
from concurrent.futures import ThreadPoolExecutor

from ekiden.core.progress import Progress


def test_only_a_long_step_logs_its_progress(caplog, capsys, monkeypatch):
    caplog.set_level(logging.INFO, "ekiden")
    assert list(Progress(range(3), "quick")) == [0, 1, 2]
    monkeypatch.setattr("ekiden.core.progress._QUIET_SECONDS", 0.01)
    monkeypatch.setattr(Progress, "log_seconds", 0.01)
    for _ in Progress(range(4), "slow"):
        time.sleep(0.02)
    assert (caplog.messages[0][:18], caplog.messages[-1][:19]) == ("slow: 25% (1 of 4,", "slow: 100% (4 of 4,")
    assert capsys.readouterr().err == ""


def test_threads_that_find_a_line_due_write_it_once(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ekiden")
    lines = []
    monkeypatch.setattr("ekiden.core.progress.log.info", lambda _, line: time.sleep(0.05) or lines.append(line))
    monkeypatch.setattr(Progress, "log_seconds", 600)
    with Progress(desc="loading", total=9) as progress, ThreadPoolExecutor(8) as threads:
        progress.start_t = progress.last_print_t = time.time() - 601
        list(threads.map(progress.update, [1] * 8))
        assert (len(lines), progress.n) == (1, 8)
