"""Generated tokens to text, a token at a time. Streamed and whole answers both come from here, so they agree."""

from collections.abc import Sequence, Set

from ekiden.core.sampling import FinishReason, SamplingParams
from ekiden.core.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = range(4, 12)
# No character spans this many tokens, so such a run is invalid bytes, and waiting longer only costs time.
_LONGEST_WAIT = 64


class Detokenizer:
    """Holds text back while it may be the start of a character or of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, shown: Set[int] = frozenset()
    ) -> None:
        """Special tokens have no text, unless they are `shown`."""
        self.stopped = ""  # The stop string that was met.
        self._decode, self._spell = tokenizer.decode, tokenizer.spell
        self._silent = tokenizer.special_ids
        if params.stop_token_ids or shown:
            self._silent = (self._silent - shown).union(params.stop_token_ids)
        self._stops = params.stop
        self._tokens_until_stops = params.min_tokens
        self._held = ""
        # A token's text depends on the one before, so recent tokens are decoded along with it.
        # They must start with a whole character, or some decoders take every byte token after it as invalid.
        tails = (list(prompt[-length:]) for length in _PROMPT_CONTEXT)
        self._window = next((tail for tail in tails if not self._decode(tail).startswith(_INCOMPLETE)), [])
        self._context = len(self._window)
        self._taken = len(self._decode(self._window))

    def add(self, token: int) -> str:
        """The text that this token makes certain. Sets `stopped` at a stop string, which is left out."""
        self._tokens_until_stops -= 1
        if token in self._silent:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE) and len(self._window) - self._context < _LONGEST_WAIT:
            new = text.rstrip(_INCOMPLETE)[self._taken :]
            self._taken += len(new)
        else:
            new = text[self._taken :]
            del self._window[: self._context]
            self._context = len(self._window)
            self._taken = len(self._spell(token) if self._context == 1 else self._decode(self._window))
        return self._cut_at_stop(new) if self._stops and self._tokens_until_stops <= 0 else new

    def flush(self) -> str:
        """What is still held back when the tokens end."""
        return "" if self.stopped else self._held + self._decode(self._window)[self._taken :]

    def finish_reason(self, engine_reason: object) -> FinishReason:
        """A stop string wins, even in the last token allowed."""
        return "length" if engine_reason == "length" and not self.stopped else "stop"

    def _cut_at_stop(self, new: str) -> str:
        text = self._held + new
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(found)
            return text[:end]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
