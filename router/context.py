"""What every stage of a request at the router needs to know of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ekiden.core.tracing import Span
from ekiden.router.provenance import Provenance
from ekiden.router.record import RequestRecord


@dataclass(eq=False)
class Suspicion:
    """A request's standing in quarantine."""

    cohort: Hashable = None  # Suspects with an equal one run together. At first that is all of them.
    strikes: int = 0


@dataclass(frozen=True)
class RequestContext:
    cache_salt: str  # Covers the tenant and the request's own salt.
    priority: int
    patience: float  # Seconds for which it waits for a worker.
    record: RequestRecord
    provenance: Provenance
    suspicion: Suspicion = field(default_factory=Suspicion)

    @property
    def arrival(self) -> float:
        return self.record.arrival

    @property
    def span(self) -> Span:
        return self.record.span
