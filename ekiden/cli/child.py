"""A service that `ekiden serve` started: `python -m ekiden.cli.child ROLE DESCRIPTOR`.

It gets its options over the connection, and answers None once it is ready, or else with the reason why it cannot start.
"""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from ekiden.cli.services import load_service
from ekiden.core.errors import StartupError
from ekiden.core.logs import start_logging


def _exit_with_launcher(launcher: Connection) -> None:
    """Exit once the launcher has gone. However it ends, even by SIGKILL, its end of the connection closes."""
    launcher.poll(None)
    os._exit(1)


def main(role: str, descriptor: str) -> None:
    launcher = Connection(int(descriptor))
    start_logging(role)
    run = load_service(role)
    with suppress(EOFError, ConnectionError):
        options = launcher.recv()
        threading.Thread(target=_exit_with_launcher, args=[launcher], daemon=True).start()
        try:
            run(options, lambda: launcher.send(None))
        except StartupError as error:
            launcher.send(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
