"""What makes one request's answer: the weights that it is pinned to, and all else that shapes its bits."""

import hashlib


class Provenance:
    """A request's first token pins its weights, and its first image the encoders' settings."""

    def __init__(self, router_digest: str) -> None:
        """`router_digest` covers what the router adds: the tokenizer, the template and the sampling defaults."""
        self.weights: str | None = None
        self.image_settings: tuple[int, str] | None = None
        self.system_fingerprint = ""
        self._facts: set[str] = set()
        self.record(router_digest)

    def record(self, fact: str) -> None:
        """Make something that shapes the answer part of `system_fingerprint`."""
        if fact not in self._facts:
            self._facts.add(fact)
            self.system_fingerprint = f"fp_{hashlib.sha256(repr(sorted(self._facts)).encode()).hexdigest()[:16]}"
