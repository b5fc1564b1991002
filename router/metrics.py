"""The router's Prometheus metrics."""

from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ekiden.core.errors import EkidenError
from ekiden.router.recovery.reasons import RETRIED

_CAUSES = "invalid", "overloaded", "unavailable", "deadline", "stalled", "fatal", "non_finite"
_TTFT_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180
_LATENCY_BUCKETS = 0.1, 0.3, 0.5, 1, 1.5, 2.5, 5, 10, 15, 20, 30, 60, 120, 240, 480, 960, 1920, 7680
_LENGTH_BUCKETS = tuple(step * 10**power for power in range(7) for step in (1, 2, 5))[:-2]
_FINISH_REASONS = "stop", "length", "tool_calls"
_ITL_BUCKETS = 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10


class TtftParts(NamedTuple):
    prepare: float
    grammar: float
    encode: float
    prefill: float
    transfer: float
    queue: float


class Metrics:
    def __init__(self, model_name: str = "") -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"ekiden_{name}", description, labels, registry=registry)

        def histogram(name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"ekiden_{name}_seconds", description, labels, registry=registry, buckets=buckets)

        def as_vllm(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            made = Histogram(f"vllm:{name}", description, ["model_name"], registry=registry, buckets=buckets)
            return made.labels(model_name)

        self._latency = as_vllm("e2e_request_latency_seconds", "From arrival to the last token.", _LATENCY_BUCKETS)
        self._prompt_lengths = as_vllm("request_prompt_tokens", "Tokens of each answered prompt.", _LENGTH_BUCKETS)
        self._answer_lengths = as_vllm("request_generation_tokens", "Tokens of each ended choice.", _LENGTH_BUCKETS)
        labels = "model_name", "finished_reason"
        finished = Counter("vllm:request_success", "Choices that have ended.", labels, registry=registry)
        self._finished = {reason: finished.labels(model_name, reason) for reason in _FINISH_REASONS}
        self.requests = counter("requests", "Requests that were accepted.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of ended requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens of ended requests that hit a prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens of ended requests.")
        self.resubmissions = counter("resubmissions", "Sequences submitted again.", "reason")
        self.foreign_resumptions = counter("foreign_resumptions", "Sequences resumed under other numerics.")
        self.template_fallbacks = counter("template_fallbacks", "Conversations that became two roles' plain text.")
        self.sequences = Gauge("ekiden_sequences", "Choices of the requests under way.", registry=registry)
        self.queued = Gauge("ekiden_queued", "Choices that wait for their first token.", registry=registry)
        self.trials = counter("trials", "Times that a sequence or an image ran in quarantine, after two deaths.")
        self.reserved = Gauge(
            "ekiden_reserved", "Workers whose quarantine slot it holds.", ["worker"], registry=registry
        )
        self.itl = histogram("token_gap", "ITL: the time between two tokens of a choice.", _ITL_BUCKETS)
        self._ttft = histogram("ttft", "TTFT: from a request's arrival to a choice's first token.", _TTFT_BUCKETS)
        parts = histogram("ttft_part", "The parts of TTFT.", _TTFT_BUCKETS, "part")
        errors = counter("errors", "Requests that failed.", "cause")
        # A series that starts only with its first event hides that event from rate().
        self._parts = [parts.labels(part) for part in TtftParts._fields]
        self._errors = {cause: errors.labels(cause) for cause in _CAUSES}
        for reason in RETRIED:
            self.resubmissions.labels(reason)

    def observe_ttft(self, parts: TtftParts) -> None:
        self._ttft.observe(sum(parts))
        for histogram, seconds in zip(self._parts, parts, strict=True):
            histogram.observe(seconds)

    def observe_answer(self, seconds: float, prompt_lengths: list[int], endings: list[tuple[str, int]]) -> None:
        """Count a request whose choices have all ended, with each one's finish reason and length."""
        self._latency.observe(seconds)
        for length in prompt_lengths:
            self._prompt_lengths.observe(length)
        for reason, length in endings:
            self._finished[reason].inc()
            self._answer_lengths.observe(length)

    def count_error(self, error: EkidenError) -> None:
        if counter := self._errors.get(error.cause):
            counter.inc()
