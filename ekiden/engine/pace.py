"""How long a worker's steps take, as measured while it serves. Routers place prompts by that."""

import math

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.scheduler.step import Step

# The weight of the latest step of streams, and the prompt tokens over which their cost is averaged.
_STEP_WEIGHT, _RECENT_TOKENS = 0.1, 8192
# A prompt's tokens are taken to cost at least this share of their step.
_LEAST_SHARE = 0.1
# A pause that is longer than both this and a step means that the worker was idle.
_IDLE_SECONDS = 0.01
# A worker that looks slow gets no prompts, which alone could show that it is quick again. So their cost expires.
_EXPIRY_SECONDS = 10
# A transfer may take this much longer than computing its tokens would, as it leaves the device to others.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 2, 1.0


class Pace:
    """Takes a step's time for `step_seconds`, and `token_seconds` more for each token of a prompt."""

    def __init__(self) -> None:
        self.step_seconds = self.token_seconds = 0.0
        self._tokens = self._last_end = self._pause = 0.0
        self._least_token_seconds, self._last_prompt_end = math.inf, 0.0
        self._last_drafted = False

    def note(self, step: Step, ready: float, start: float, end: float) -> float:
        """Count a step that got the device at `start`, or else when the one before it ended, and return its seconds.

        Those include the pause after drafts, in which the host prepares the next step.
        """
        seconds, pause = end - max(start, self._last_end), max(0.0, ready - self._last_end)
        if self._last_drafted and pause < max(seconds, _IDLE_SECONDS):
            self._pause += (pause - self._pause) * (_STEP_WEIGHT if self._pause else 1)
        self._last_end, self._last_drafted, tokens = end, bool(step.num_drafts), step.prompt_tokens
        if tokens >= PAGE_TOKENS:
            self._tokens = min(self._tokens + tokens, max(tokens, _RECENT_TOKENS))
            each = max(seconds - self.step_seconds, seconds * _LEAST_SHARE) / tokens
            self.token_seconds += (each - self.token_seconds) * tokens / self._tokens
            self._least_token_seconds, self._last_prompt_end = min(self._least_token_seconds, self.token_seconds), end
        elif step.chunks and not tokens:
            self.step_seconds += (seconds - self.step_seconds) * (_STEP_WEIGHT if self.step_seconds else 1)
        return seconds + self._pause * self._last_drafted

    def expire(self, now: float) -> None:
        """Go back to the least cost of a prompt's token, if none has been timed for a while."""
        if now - self._last_prompt_end > _EXPIRY_SECONDS:
            self.token_seconds = min(self.token_seconds, self._least_token_seconds)

    def patience(self, tokens: int) -> float:
        """The seconds past which it is better to compute this many tokens than to wait for their KV cache."""
        return _PATIENCE_SECONDS + _PATIENCE_FACTOR * tokens * self.token_seconds
