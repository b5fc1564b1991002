import re
import subprocess
import sys

FLOOD = """
import logging, sys, time
from ekiden.core.logs import logging_in_background, start_logging

start_logging("router")
with logging_in_background():
    for index in range(25_000):
        logging.warning("line %d", index)
    print("not blocked", flush=True)
    input()
    logging.warning("last")
"""


def test_a_log_that_nobody_reads_blocks_nobody_and_counts_what_it_drops():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FLOOD], text=True, **pipes) as process:
        assert process.stdout.readline() == "not blocked\n"
        lines = [process.stderr.readline() for _ in range(10_000)]
        process.stdin.write("\n")
        process.stdin.close()
        text = "".join(lines) + process.stderr.read()
    dropped = sum(map(int, re.findall(r"(\d+) lines were dropped", text)))
    assert (text.count(" line ") + dropped, dropped > 0, text[-5:]) == (25_000, True, "last\n")
