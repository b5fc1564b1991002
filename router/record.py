"""What happened to one request, and the line of the log that says so. It holds no text that a client wrote."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ekiden.core.errors import EkidenError, InvalidRequestError
from ekiden.core.tracing import Span, about

log = logging.getLogger(__name__)

# In the order in which a request goes through them.
PHASES = (
    "read", "prepare_queue", "prepare", "grammar_queue", "grammar", "encode_queue", "encode", "queue", "prefill_queue",
    "prefill", "transfer", "decode", "write",
)  # fmt: skip


@contextmanager
def timing(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        seconds[phase] += time.monotonic() - start


class RequestRecord:
    def __init__(self, route: str, span: Span) -> None:
        self.route, self.span, self.arrival = route, span, time.monotonic()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.counts: dict[str, int] = {}
        self.workers: dict[str, None] = {}  # In the order of their first use.
        self.resubmissions: dict[str, int] = {}  # By reason.
        self.first_token: float | None = None
        self.has_files = False
        self.interruption: EkidenError | None = None
        self._task = asyncio.current_task()

    def interrupt(self, error: EkidenError) -> None:
        """End the request with this error, whatever it waits for."""
        if self._task and not self.interruption:
            self.interruption = error
            self._task.cancel()

    def timing(self, phase: str) -> AbstractContextManager[None]:
        return timing(self.seconds, phase)

    def seconds_at_router(self) -> tuple[float, float, float]:
        """The time that preparing, the grammar and the images have taken, each with its queue."""
        seconds = self.seconds
        prepare = seconds["read"] + seconds["prepare_queue"] + seconds["prepare"]
        return prepare, seconds["grammar_queue"] + seconds["grammar"], seconds["encode_queue"] + seconds["encode"]

    def note_encoding(self, seconds: float, queued: float) -> None:
        """Count the wait for a prompt's first new image, a part of which it has spent in the encoder's queues."""
        if self.first_token is None:
            self.seconds["encode_queue"] += min(queued, seconds)
            self.seconds["encode"] += max(0.0, seconds - queued)

    def note_resubmission(self, reason: str, **attributes: str | int) -> None:
        self.resubmissions[reason] = self.resubmissions.get(reason, 0) + 1
        self.span.note("resubmitted", reason=reason, **attributes)

    def note_first_token(self, prefill_queue: float, prefill: float, transfer: float) -> None:
        if self.first_token is None:
            self.first_token = time.monotonic()
            self.seconds |= {"prefill_queue": prefill_queue, "prefill": prefill, "transfer": transfer}

    def log(self, outcome: str, error: BaseException | None) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        now, seconds, problem = time.monotonic(), self.seconds, _describe(error)
        if self.counts:  # It was submitted, so the time that no other phase covers was spent in a queue.
            earlier = sum(seconds[phase] for phase in PHASES[: PHASES.index("decode")])
            seconds["queue"] = max(0.0, (self.first_token or now) - self.arrival - earlier)
        if self.first_token:
            seconds["decode"] = now - self.first_token
            seconds["ttft"] = self.first_token - self.arrival
        times = {name: rounded for name, value in seconds.items() if (rounded := round(value, 3))}
        fields = {
            "route": self.route, "outcome": outcome, "error": problem, "workers": list(self.workers),
            **self.counts, "resubmissions": self.resubmissions,
            "seconds": {"total": round(now - self.arrival, 3)} | times,
        }  # fmt: skip
        details = (
            f"workers={','.join(self.workers) or '-'}",
            *(f"{name}={count}" for name, count in self.counts.items()),
            *(f"{reason}={count}" for reason, count in self.resubmissions.items()),
            *(f"{name}={value:.3f}s" for name, value in times.items()),
        )
        summary = f"{self.route} {outcome}" + (f" ({problem})" if problem else "")
        extra = {**about(self.span.trace), "request": fields}
        log.info("%s in %.3f s: %s", summary, now - self.arrival, " ".join(details), extra=extra)


def _describe(error: BaseException | None) -> str:
    """Of a bad request, only the top-level field. The rest may quote what the client sent."""
    if isinstance(error, InvalidRequestError):
        return found[0] if (found := re.match(r"[a-z_]{1,40}", error.field)) else "body"
    return str(error) if isinstance(error, EkidenError) else ""
