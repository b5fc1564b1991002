"""The router's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("ekiden_requests", "Requests that were accepted.", registry=registry)
        self.prompt_tokens = Counter("ekiden_prompt_tokens", "Prompt tokens of ended requests.", registry=registry)
        self.generated_tokens = Counter("ekiden_generated_tokens", "Tokens of ended requests.", registry=registry)
        self.resubmissions = Counter(
            "ekiden_resubmissions", "Sequences submitted again.", ["reason"], registry=registry
        )
        self.foreign_resumptions = Counter(
            "ekiden_foreign_resumptions", "Sequences resumed on a worker that gives other bits.", registry=registry
        )
        self.sequences = Gauge("ekiden_sequences", "Choices of the requests under way.", registry=registry)
