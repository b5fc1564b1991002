"""What a worker process is started with."""

from dataclasses import dataclass, field

from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Directory
from ekiden.core.signals import WORKER_DRAIN_SECONDS
from ekiden.engine.group import Spread
from ekiden.engine.plan import DevicePlan
from ekiden.engine.sharing import SharedWeights
from ekiden.engine.turns import Seat


@dataclass(frozen=True)
class WorkerOptions:
    checkpoint: Checkpoint
    plan: DevicePlan
    directory: Directory
    host: str = "127.0.0.1"
    port: int = 0
    advertise_host: str | None = None
    metrics_port: int | None = None
    socket_address: str | None = None  # A Unix socket to listen on, in place of the host and port.
    spread: Spread | None = None
    shared: tuple[SharedWeights, ...] = ()  # For each rank.
    shared_digest: str = ""  # Identifies those weights, as their files may have changed since.
    seat: Seat | None = None  # If it takes turns with others on its device.
    drain_seconds: float = WORKER_DRAIN_SECONDS
    access: Access = field(default_factory=Access)
