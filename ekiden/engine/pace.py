"""How long a worker's steps take, as measured while it serves. Routers place prompts by that."""

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.scheduler.step import Step

# The weight of the latest step of streams, and the prompt tokens over which their cost is averaged.
_STEP_WEIGHT, _RECENT_TOKENS = 0.1, 8192
# A prompt's tokens are taken to cost at least this share of their step.
_LEAST_SHARE = 0.1
# A transfer may take this much longer than computing its tokens would, as it leaves the device to others.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 2, 1.0


class Pace:
    """Takes a step's time for `step_seconds`, and `token_seconds` more for each token of a prompt."""

    def __init__(self) -> None:
        self.step_seconds = self.token_seconds = 0.0
        self._tokens = self._last_end = 0.0

    def note(self, step: Step, start: float, end: float) -> None:
        """Count a step that got the device at `start`, or else when the one before it ended."""
        seconds, self._last_end = end - max(start, self._last_end), end
        tokens = sum(chunk[2] for chunk in step.chunks) - len(step.chunks)
        if tokens >= PAGE_TOKENS:
            self._tokens = min(self._tokens + tokens, max(tokens, _RECENT_TOKENS))
            each = max(seconds - self.step_seconds, seconds * _LEAST_SHARE) / tokens
            self.token_seconds += (each - self.token_seconds) * tokens / self._tokens
        elif step.chunks and not tokens:
            self.step_seconds += (seconds - self.step_seconds) * (_STEP_WEIGHT if self.step_seconds else 1)

    def patience(self, tokens: int) -> float:
        """The seconds past which it is better to compute this many tokens than to wait for their KV cache."""
        return _PATIENCE_SECONDS + _PATIENCE_FACTOR * tokens * self.token_seconds
