"""What makes one request's answer: the weights that it is pinned to, and all else that shapes its bits."""

import hashlib
from collections.abc import Iterable


class Provenance:
    """All of a request's sequences run under one set of weights, which its first token pins for good."""

    def __init__(self, router_digest: str) -> None:
        """`router_digest` covers what the router adds: the tokenizer, the template and the sampling defaults."""
        self.image_settings: tuple[int, str] | None = None  # Those of the encoder of its first image.
        self.system_fingerprint = ""
        self._pinned: str | None = None
        self._attempts: dict[object, str] = {}  # The weights of the attempts under way.
        self._facts: set[str] = set()
        self.record(router_digest)

    @property
    def weights(self) -> str | None:
        """The weights that its next attempt must use, or None if any will do."""
        return self._pinned or next(iter(self._attempts.values()), None)

    def begin_attempt(self, attempt: object, weights: str) -> None:
        self._attempts[attempt] = weights

    def end_attempt(self, attempt: object) -> None:
        self._attempts.pop(attempt, None)

    def pin(self, weights: str, numerics: Iterable[str]) -> None:
        """Note that workers with these weights and numerics have made a token of the answer."""
        self._pinned = weights
        for fact in numerics:
            self.record(fact)

    def record(self, fact: str) -> None:
        """Make something that shapes the answer part of `system_fingerprint`."""
        if fact not in self._facts:
            self._facts.add(fact)
            self.system_fingerprint = f"fp_{hashlib.sha256(repr(sorted(self._facts)).encode()).hexdigest()[:16]}"
