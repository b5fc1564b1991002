"""Starts a private `ekiden serve` for one batch, which cannot outlive it."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from itertools import zip_longest

from ekiden.cli.config_file import read_config
from ekiden.cli.flags import LOOPBACK
from ekiden.core.errors import EkidenError
from ekiden.core.logs import LEVEL_VARIABLE
from ekiden.core.vllm_names import TABLE, Renamed

# These would open the cluster to others, or join it to another one.
_FIXED_SETTINGS = "host", "port", "grpc_port", "api_key", "redis", "tls_cert", "tls_key"
_START_SECONDS = 6 * 3600  # It may have to download the model.
_STOP_SECONDS = 15
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Server:
    """The router that answers a batch."""

    url: str
    api_key: str | None
    process: subprocess.Popen[bytes] | None = None  # If it is the batch's own.


def check_serve_arguments(arguments: list[str]) -> None:
    """Refuse what would make the cluster less than private, on the command line or in its config file."""
    refused, path = [], os.environ.get("EKIDEN_CONFIG")
    for argument, following in zip_longest(arguments, arguments[1:]):
        flag, _, value = argument.partition("=")
        if flag.startswith("--") and _is_fixed(flag[2:].replace("-", "_")):
            refused.append(flag)
        path = value or following if flag == "--config" else path
    refused += [
        f"{name.replace('_', '-')} in {path}" for name in (read_config(path) if path else ()) if _is_fixed(name)
    ]
    if refused:
        raise EkidenError(f"run-batch takes no {refused[0]}, as its own cluster is private. --url names a running one")


def _is_fixed(name: str) -> bool:
    return (row.setting if isinstance(row := TABLE.get(name), Renamed) else name) in _FIXED_SETTINGS


@contextmanager
def private_cluster(arguments: list[str]) -> Iterator[Server]:
    """Run `ekiden serve` with these arguments, on loopback and behind a random key. It shares standard error."""
    with socket.create_server((LOOPBACK, 0)) as http, socket.create_server((LOOPBACK, 0)) as grpc:
        port, grpc_port = http.getsockname()[1], grpc.getsockname()[1]
    api_key = secrets.token_hex()
    fixed = {f"EKIDEN_{name.upper()}" for name in _FIXED_SETTINGS}
    inherited = {name: value for name, value in os.environ.items() if name not in fixed}
    # At the level info, a line for each request would bury the progress.
    environment = {LEVEL_VARIABLE: "warning"} | inherited | {"EKIDEN_API_KEY": api_key}
    command = [sys.executable, "-P", "-m", "ekiden", "serve", *arguments, "--host", LOOPBACK]
    command += ["--port", str(port), "--grpc-port", str(grpc_port), "--drain-seconds", "0"]
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def die_with_parent() -> None:  # Its services, in turn, exit once it has gone.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=environment, process_group=0, preexec_fn=die_with_parent
    )
    try:
        _await_ready(process, port)
        yield Server(f"http://{LOOPBACK}:{port}", api_key, process)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()
        process.wait()


def _await_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while (status := process.poll()) is None:
        with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        if time.monotonic() > deadline:
            raise EkidenError(f"the cluster was not ready after {_START_SECONDS} s")
        time.sleep(0.2)
    ending = f"got signal {-status}" if status < 0 else f"exited with status {status}"
    raise EkidenError(f"the cluster did not start: `ekiden serve` {ending}")
