"""Starts services as processes, restarts those that die, and leaves none behind."""

import logging
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from ekiden.core.errors import StartupError

log = logging.getLogger(__name__)

_STOP_SECONDS = 5
_MAX_BACKOFF_SECONDS = 30


class Child:
    """A service's process. It starts before it has its options, so that its imports overlap the launcher's work."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.ready = False  # Whether it has ever been.
        self.serving = False
        self.restart_at: float | None = None
        self._failed_starts = 0
        self._options: Any = None
        self._spawn()

    def assign(self, options: Any, on_restart: Any = None) -> None:
        """Send it its options. After a restart it gets `on_restart`, or else the same again."""
        self._options = on_restart or options
        with suppress(ConnectionError):  # `receive` reports its death.
            self.connection.send(options)

    def receive(self) -> str | None:
        """Take its next message. Returns why it ended, if it did."""
        try:
            problem = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            return f"the {self.role} process " + (
                f"got signal {-status}" if status < 0 else f"exited with status {status}"
            )
        if problem is None:
            self.ready, self.serving, self._failed_starts = True, True, 0
        return problem

    def schedule_restart(self) -> None:
        self.end()
        self.restart_at = time.monotonic() + min(2**self._failed_starts - 1, _MAX_BACKOFF_SECONDS)
        self._failed_starts += 1

    def restart(self) -> None:
        self.restart_at = None
        self._spawn()
        self.assign(self._options)

    def end(self) -> None:
        self.serving = False
        self.process.kill()
        self.process.wait()
        self.connection.close()

    def _spawn(self) -> None:
        self.connection, child_end = Pipe()
        command = [sys.executable, "-P", "-m", "ekiden.cli.child", self.role, str(child_end.fileno())]
        # In its own group it does not see the terminal's Ctrl-C, and is stopped in order instead.
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[child_end.fileno()], process_group=0
        )
        child_end.close()


def exit_on_signals() -> None:
    """Have a signal to stop raise SystemExit, so that the launcher's clean-up runs."""
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As nohup leaves it.
            signal.signal(number, lambda *_: sys.exit(0))


def supervise(children: list[Child]) -> None:
    """Restart children that die, until interrupted. A death before every child has been ready is a failed start."""
    while True:
        pauses = [child.restart_at - time.monotonic() for child in children if child.restart_at is not None]
        alive = [child.connection for child in children if child.restart_at is None]
        readable = wait(alive, min(pauses, default=None))
        for child in children:
            if child.connection in readable and (problem := child.receive()):
                if not all(other.ready for other in children):
                    raise StartupError(problem)
                log.warning("%s; starting it again", problem)
                child.schedule_restart()
            elif child.restart_at is not None and child.restart_at <= time.monotonic():
                child.restart()


def stop(children: list[Child], router_seconds: float, worker_seconds: float) -> None:
    """Drain the router, if there is one, and then the workers. A signal meanwhile cuts both drains short."""
    routers = [child for child in children if child.role == "router"]
    try:
        try:
            _terminate(routers, router_seconds)
            _terminate([child for child in children if child not in routers], worker_seconds)
        except SystemExit:  # As the signal's handler raises. Told again, the router ends its requests with an error.
            _terminate(routers, 0)
    finally:
        for child in children:
            child.end()


def _terminate(children: list[Child], drain_seconds: float) -> None:
    deadline = time.monotonic() + drain_seconds + _STOP_SECONDS
    for child in children:
        child.process.terminate()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(deadline - time.monotonic())
