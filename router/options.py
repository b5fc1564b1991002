"""What a router process is started with. Importing this loads no gateway."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Directory, Role


@dataclass(frozen=True)
class RouterOptions:
    checkpoint: Checkpoint
    directory: Directory
    host: str
    port: int
    grpc_port: int
    api_key: str | None = None
    expected: Mapping[Role, int] = field(default_factory=dict)  # Workers to wait for before the first request.
