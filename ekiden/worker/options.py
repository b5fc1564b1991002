"""What a worker process is started with."""

from dataclasses import dataclass, field

from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Directory
from ekiden.core.signals import WORKER_DRAIN_SECONDS
from ekiden.engine.plan import DevicePlan
from ekiden.engine.shared_weights import SharedWeights
from ekiden.engine.time_slicer import SlicerRow
from ekiden.engine.tp_leader import TpTopology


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
    topology: TpTopology | None = None
    shared: tuple[SharedWeights, ...] = ()  # One for each TP rank.
    shared_digest: str = ""  # Identifies those weights, as their files may have changed since.
    slicer_row: SlicerRow | None = None  # Set if it shares its device with other workers by time-slicing.
    drain_seconds: float = WORKER_DRAIN_SECONDS
    access: Access = field(default_factory=Access)
