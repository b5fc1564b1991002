"""Starts a server for a benchmark, and measures it."""

import asyncio
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from ekiden.bench.client import connect
from ekiden.bench.figures import Figures, Limits
from ekiden.bench.workloads import Workload
from ekiden.core.errors import EkidenError

_START_SECONDS = 400
_STOP_SECONDS = 10
# Below those that the kernel hands out, of which a client may be given any while a server is frozen.
_PORTS = range(10_000, 32_768)


class Server(NamedTuple):
    url: str
    seconds_until_ready: float

    def workers(self) -> list[dict[str, Any]]:
        with urllib.request.urlopen(f"{self.url}/v1/cluster", timeout=10) as reply:
            return json.load(reply)["workers"]


class ServerProcess:
    """A server's processes, from their launch until the `with` block ends. The command gets `--port`."""

    def __init__(self, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the server would outlive this process.
        port = free_port()
        self.log, self._url, self._start = log, f"http://127.0.0.1:{port}", time.monotonic()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--port", str(port)], stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                env={**os.environ, **(environment or {})}, process_group=0,
            )  # fmt: skip

    def __enter__(self) -> "ServerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._process.terminate()
        self.resume()
        self.wait_for_exit(_STOP_SECONDS)
        self._signal_group(signal.SIGKILL)
        self._process.wait()

    def wait_until_ready(self) -> Server:
        self._wait_until(self._healthy)
        return Server(self._url, round(time.monotonic() - self._start, 1))

    def wait_for_exit(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def pause_at(self, log_text: str) -> None:
        """Stop all its processes as soon as it logs this. They then use no CPU until `resume`."""
        self._wait_until(lambda: log_text in self.log.read_text(errors="replace"))
        self._signal_group(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_group(signal.SIGCONT)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                ending = self.log.read_text(errors="replace")[-1500:]
                raise EkidenError(f"the server did not start; {self.log} ends with:\n{ending}")
            time.sleep(0.05)

    def _healthy(self) -> bool:
        try:
            urllib.request.urlopen(f"{self._url}/health", timeout=5).close()
        except OSError:
            return False
        return True

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def free_port() -> int:
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", secrets.choice(_PORTS))) as probe:
            return probe.getsockname()[1]


def ekiden_command(model: str | Path, *flags: str) -> list[str]:
    return [sys.executable, "-m", "ekiden", "serve", str(model), "--grpc-port", "0", *flags]


@contextmanager
def running(command: Sequence[str], log: Path) -> Iterator[Server]:
    """Run a server, and yield it once /health answers 200."""
    with ServerProcess(command, log) as process:
        yield process.wait_until_ready()


def measure(
    server: Server, workload: Workload, seed: int, vocab: int = 32_000, seconds: float | None = None
) -> Figures:
    """Run one workload. With `seconds`, one that takes longer raises TimeoutError."""

    async def run() -> Figures:
        async with asyncio.timeout(seconds), connect(server.url, vocab, seed) as client:
            return await client.measure(workload, Limits())

    return uvloop.run(run())
