"""What a router process is started with. Importing this loads no gateway."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING

from ekiden.core.errors import StartupError
from ekiden.core.signals import ROUTER_DRAIN_SECONDS

if TYPE_CHECKING:
    from ekiden.core.access import Access, Identity
    from ekiden.core.checkpoint import Checkpoint
    from ekiden.core.membership import Directory, Role

DEFAULT_QUEUE = 2048


@dataclass(frozen=True)
class RouterOptions:
    checkpoint: "Checkpoint"
    directory: "Directory"
    access: "Access"
    host: str = "127.0.0.1"
    port: int = 0
    grpc_port: int = 0
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    anonymous: bool = False  # Whether it may serve other machines, and under any name, without a key.
    identity: "Identity | None" = None  # The gateways' TLS certificate and key.
    served_model_names: tuple[str, ...] = ()
    image_hosts: tuple[str, ...] = ()
    chat_date: date | None = None  # What chat templates take for today, in place of UTC's date.
    max_queue: int = DEFAULT_QUEUE
    always_hand_off: bool = False  # Whether prefill computes every prompt, whatever that costs.
    drain_seconds: float = ROUTER_DRAIN_SECONDS
    worker_metrics: bool = False  # Whether it serves the workers' metrics too, as they have no port.
    expected: Mapping["Role", int] = field(default_factory=dict)  # Workers to wait for before the first request.
    # The secret of the first `access`. It outlasts the `replace` by which `serve` adds one that no person knows.
    given_secret: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.given_secret is None:
            object.__setattr__(self, "given_secret", self.access.secret)


def parse_hosts(text: str) -> tuple[str, ...]:
    """Parse `--image-hosts`: names, in which * stands for anything, or addresses."""
    hosts = tuple(host.strip("[]") for host in text.lower().replace(",", " ").split())
    for host in hosts:
        if not re.fullmatch(r"[a-z\d*._-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", host):
            raise StartupError(
                f"--image-hosts has {host!r}, and takes names such as example.com, with no scheme or port"
            )
    return hosts
