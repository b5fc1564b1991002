"""What every stage of a request at the router needs to know of it."""

from typing import NamedTuple

from ekiden.core.tracing import Span
from ekiden.router.provenance import Provenance


class RequestContext(NamedTuple):
    cache_salt: str  # Covers the tenant and the request's own salt.
    arrival: float
    priority: int
    patience: float  # Seconds for which it waits for a worker.
    span: Span
    provenance: Provenance
