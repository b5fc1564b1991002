"""Runs work that is large, or that may crash, in processes of its own. No thread can: they share the GIL and the crash.

A server loads what all jobs need, and forks on demand. So a job starts in milliseconds, waits for no other, and returns
its memory. A pool would load again after each crash, and `multiprocessing` leaves its processes behind a killed router.
"""

import asyncio
import gc
import logging
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from ekiden.core.errors import EkidenError, InternalError, OverloadedError, UnavailableError
from ekiden.core.logs import start_logging
from ekiden.core.malloc import map_large_blocks
from ekiden.core.threads import in_new_thread
from ekiden.router.record import timing

log = logging.getLogger(__name__)

WAIT_SECONDS = 30
_NICENESS = 5  # Streams go first.
_KEPT_GROWTH_KIB = 2**16  # A process that has grown by more ends with its job.
_State = TypeVar("_State")
_Result = TypeVar("_Result")


class JobKilledError(EkidenError):
    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(f"its process was ended by {cause.name}")
        self.signal, self.is_out_of_time = cause, cause is signal.SIGPROF


class ForkServer(Generic[_State]):
    """Starts with its first job, and again if it has died. Jobs and results must be fit for pickle."""

    def __init__(self, loader: Callable[[], Callable[[], _State]]) -> None:
        """`loader` gives the function that the server calls as it starts. Each job gets what that returns."""
        self._loader = loader
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[socket.socket] = []  # To processes that wait for another job.

    def start(
        self, job: Callable[[_State], _Result], cpu_seconds: float, reuse: bool = False
    ) -> asyncio.Future[_Result]:
        """Start a job. It fails with a JobKilledError if it crashes, or takes more processor time than this.

        Jobs with `reuse` pass their process on, as a fork and its page faults take tens of milliseconds.
        """
        if not self._server or self._server[0].poll() is not None:
            self.close()
            self._server = self._start_server()
        connection = (self._take_idle() if reuse else None) or _fork(self._server[1])
        keep = self._idle.append if reuse else None
        return asyncio.wrap_future(in_new_thread(partial(_exchange, connection, job, cpu_seconds, keep)))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._server:
            (process, control), self._server = self._server, None
            with control, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _take_idle(self) -> socket.socket | None:
        while self._idle:
            (poll := select.poll()).register(connection := self._idle.pop())
            if poll.poll(0) == [(connection.fileno(), select.POLLOUT)]:  # Or its process has been killed.
                return connection
            connection.close()
        return None

    def _start_server(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Start it with Popen, as uvloop may fork, and a fork of a process that serves gRPC can crash or hang."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.send(pickle.dumps(self._loader()))
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}  # For the forks.
        with theirs:
            return subprocess.Popen(command, stdin=theirs.fileno(), env=environment, start_new_session=True), ours


class Slots:
    """Limits how many jobs of a kind run at once. One keeps its slot until it ends, even if nobody waits for it."""

    def __init__(self, count: int, kind: str) -> None:
        self._free, self._kind = asyncio.Semaphore(count), kind

    async def run(self, start: Callable[[], asyncio.Future[_Result]], seconds: dict[str, float], phase: str) -> _Result:
        try:
            with timing(seconds, f"{phase}_queue"):
                async with asyncio.timeout(WAIT_SECONDS):
                    await self._free.acquire()
        except TimeoutError:
            raise OverloadedError(f"it has waited {WAIT_SECONDS} s behind other {self._kind}") from None
        try:
            running = start()
        except BaseException:
            self._free.release()
            raise
        running.add_done_callback(self._release)
        with timing(seconds, phase):
            return await asyncio.shield(running)

    def _release(self, ended: asyncio.Future[Any]) -> None:
        self._free.release()
        ended.exception()  # Or it would be logged, if its client has left.


def _fork(control: socket.socket) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs, suppress(OSError):  # The job then finds its connection closed.
        socket.send_fds(control, [b"."], [theirs.fileno()])
    return ours


def _exchange(
    connection: socket.socket,
    job: Callable[[Any], _Result],
    cpu_seconds: float,
    keep: Callable[[socket.socket], None] | None,
) -> _Result:
    result: _Result | EkidenError
    is_reusable = False
    try:
        with connection.makefile("rwb") as stream:
            pickle.dump((job, cpu_seconds), stream, pickle.HIGHEST_PROTOCOL)  # Older ones copy a bytearray.
            stream.flush()
            result, is_reusable = pickle.load(stream)
    except (OSError, EOFError, pickle.UnpicklingError):
        result = UnavailableError("the router's process for grammars and large requests has ended; its log says why")
    finally:
        (keep if keep and is_reusable else socket.socket.close)(connection)
    if isinstance(result, EkidenError):
        raise result
    return result


def serve() -> NoReturn:
    """Fork for each connection that the router passes. When the router ends, however it does, all jobs end too."""
    start_logging("router")
    map_large_blocks()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control, jobs = socket.socket(fileno=0), dict[int, socket.socket]()
    try:
        state = pickle.loads(control.recv(2**16))()
    except EkidenError as error:
        log.error("grammars and large requests cannot be served: %s", error)
        sys.exit(1)
    gc.disable()
    gc.freeze()  # Or a collection in a fork would copy every page.

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
                with jobs.pop(ended.si_pid) as connection, suppress(OSError):
                    if ended.si_code != os.CLD_EXITED:
                        error = JobKilledError(signal.Signals(ended.si_status))
                        connection.send(pickle.dumps((error, False)), socket.MSG_DONTWAIT)
                    connection.shutdown(socket.SHUT_RDWR)  # Later forks have it open too.

    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        connection = socket.socket(fileno=descriptors[0])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not (pid := os.fork()):
            _run_jobs(connection, state)
        jobs[pid] = connection
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    os.killpg(0, signal.SIGKILL)
    raise AssertionError


def _run_jobs(connection: socket.socket, state: object) -> NoReturn:
    """Run jobs until the router closes the connection."""
    try:
        os.nice(_NICENESS)
        stream, most_kib = connection.makefile("rwb"), _peak_kib() + _KEPT_GROWTH_KIB
        while True:
            pickle.dump((_run_job(state, *pickle.load(stream)), _peak_kib() < most_kib), stream)
            stream.flush()
            gc.collect()
    finally:
        os._exit(0)


def _run_job(state: object, job: Callable[[object], object], cpu_seconds: float) -> object:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        return job(state)
    except EkidenError as error:
        return error
    except Exception:
        log.exception("a request could not be prepared")
        return InternalError("the router failed on it; its log says why")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _peak_kib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
