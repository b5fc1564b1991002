"""Starts a server for a benchmark, and measures it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from ekiden.bench.client import connect
from ekiden.bench.workloads import Limits, Workload

_START_SECONDS = 900


class Server(NamedTuple):
    url: str
    seconds_until_ready: float

    def workers(self) -> list[dict[str, Any]]:
        with urllib.request.urlopen(f"{self.url}/v1/cluster", timeout=10) as reply:
            return json.load(reply)["workers"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def ekiden_command(model: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "ekiden", "serve", model, "--grpc-port", "0", *flags]


@contextmanager
def running(command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """The command gets `--port`, and is ready once /health answers 200."""
    port, start = free_port(), time.monotonic()
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=output, stderr=output, env={**os.environ, **(environment or {})},
            process_group=0,
        )  # fmt: skip
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the server would outlive this process.
    try:
        while not _healthy(url):
            if process.poll() is not None or time.monotonic() - start > _START_SECONDS:
                sys.exit(f"the server did not start; see {log}")
            time.sleep(0.1)
        yield Server(url, round(time.monotonic() - start, 1))
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def measure(server: Server, workload: Workload, seed: int, vocab: int = 32_000) -> dict[str, float]:
    async def run() -> dict[str, float]:
        async with connect(server.url, vocab, seed) as client:
            return await client.measure(workload, Limits())

    return uvloop.run(run())


def _healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
