"""How long a client of either gateway may hold something, and how many may be connected."""

import logging
import resource
from typing import NamedTuple

from ekiden.core.errors import StalledError

log = logging.getLogger(__name__)

BODY_SECONDS = 60.0
BODY_BYTES_PER_SECOND = 2**20  # Over HTTP, the clock of BODY_SECONDS stands for as long as a body keeps this pace.
WRITE_SECONDS = 30.0
KEEP_ALIVE_SECONDS = 15.0  # The longest silence of a stream, also before its status.
IDLE_SECONDS = 75.0  # Longer than the 60 s of most load balancers, which should close first.
GRPC_CONNECTION_SECONDS = 120.0
MAX_CONNECTIONS = 2**15
_OTHER_FILES = 256  # For workers, Redis and jobs.


class ConnectionLimits(NamedTuple):
    http: int
    grpc: int


def claim_files() -> ConnectionLimits:
    """Raise the limit on open files as far as is allowed, and divide what that gives between the gateways."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS
    resource.setrlimit(resource.RLIMIT_NOFILE, (files := max(soft, min(wanted, hard)), hard))
    connections = min(MAX_CONNECTIONS, max(files // 2, files - _OTHER_FILES))
    limits = ConnectionLimits(connections * 3 // 4, connections // 4)
    if connections < MAX_CONNECTIONS // 4:
        log.warning("with `ulimit -Hn` at %d, it takes only %d HTTP and %d gRPC connections", files, *limits)
    return limits


def late_body() -> StalledError:
    return StalledError(f"body: did not arrive whole within {BODY_SECONDS:g} s")


def unread_answer() -> StalledError:
    return StalledError(f"the client has read nothing for {WRITE_SECONDS:g} s")
