"""Incremental detokenization, with stop strings. Streamed and whole answers both come from here, so they agree."""

import codecs
from collections.abc import Sequence, Set
from copy import copy

from ekiden.core.sampling import FinishReason, SamplingParams
from ekiden.core.tokenizer import Tokenizer

_UTF8 = codecs.getincrementaldecoder("utf-8")
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class TextDecoder:
    """Decodes tokens one by one, and keeps the bytes of an unfinished character for the next."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool, hidden: Set[int] = frozenset()) -> None:
        """Unless the tokens start a text, they continue one. Those that are `hidden` have no text."""
        self.at_start = starts_text
        self.offset = 0  # The index of the character in which the last token starts.
        self.hidden = hidden
        self._tokenizer, self._length = tokenizer, 0
        # Byte fallback gives U+FFFD for each invalid byte, and byte-level BPE for each invalid sequence.
        self._utf8 = _UTF8("surrogateescape" if tokenizer.has_byte_fallback else "replace")

    def add(self, token: int) -> str:
        """Decode a token, and return the characters that it completes."""
        data = b""
        if token not in self.hidden:
            data = self._tokenizer.token_bytes(token, self.at_start)
            self.at_start = self.at_start and not self._tokenizer.has_token(token)
        head = self._utf8.decode(data[:1])
        ends_character = bool(data) and not self.is_inside_character
        self.offset = self._length + len(head) - ends_character
        text = head + self._utf8.decode(data[1:])
        self._length += len(text)
        return text.translate(_ESCAPED_BYTES)

    def place(self, token: int) -> tuple[int, bool]:
        """Decode a token. Returns the character in which it starts, and whether it starts a text."""
        first = self.at_start
        self.add(token)
        return self.offset, first

    @property
    def is_inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True).translate(_ESCAPED_BYTES)


class _StopSearch:
    """Finds the first stop string in a stream of text, some of which may be hidden from the answer."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = ""
        self._stops = stops
        self._tail = ""  # From the stop string on, or from what may be the start of one.
        self._visible: list[bool] = []  # For each character of the tail.

    @property
    def held(self) -> int:
        """How many of the answer's last characters are in the tail."""
        return sum(self._visible)

    @property
    def found_length(self) -> int:
        """How many of those are the stop string's."""
        return sum(self._visible[: len(self.found)])

    def clear(self) -> None:
        self._tail, self._visible = "", []

    def add(self, text: str, visible: bool = True) -> None:
        tail = self._tail + text
        if matches := [(at, stop) for stop in self._stops if (at := tail.find(stop)) >= 0]:
            start, self.found = min(matches)
        else:
            starts = (at for at in range(len(tail)) if any(stop.startswith(tail[at:]) for stop in self._stops))
            start = next(starts, len(tail))
        self._tail, self._visible = tail[start:], (self._visible + [visible] * len(text))[start:]


class Detokenizer:
    """Turns an answer's tokens into text, held back while it may be the start of a character or a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        structured: bool = False,
        shown: Set[int] = frozenset(),
        starts_text: bool = False,
        stop_ids: Sequence[int] = (),
    ) -> None:
        """`shown` are special tokens that are never skipped, and `stop_ids` all the tokens that end the answer.

        An answer in a new turn `starts_text`.
        """
        self.stopped = ""  # The stop string that was met.
        self._tokenizer, self.starts_text = tokenizer, starts_text
        self._params, self._last_token = params, -1
        hidden = tokenizer.special_ids if params.skip_special_tokens else tokenizer.special_ids.intersection(stop_ids)
        if shown:
            hidden -= shown
        if params.include_stop_str_in_output:
            hidden = hidden if params.skip_special_tokens else frozenset()
        elif params.stop_token_ids:
            hidden = hidden.union(params.stop_token_ids)
        if structured:  # An end token need not be special, and is no part of what the grammar matched.
            hidden = hidden.union(tokenizer.eos_token_ids)
        self._decoder = TextDecoder(tokenizer, starts_text, hidden)
        # Only a stop string that names a special token sees those. The others match across them, as a reader would.
        with_specials = list(filter(tokenizer.special_pattern.search, params.stop))
        self._special_search = _StopSearch(with_specials)
        self._text_search = _StopSearch([stop for stop in params.stop if stop not in with_specials])
        self._has_stops, self._tokens_until_stops = bool(params.stop), params.min_tokens
        self._held = ""

    def twin(self) -> "Detokenizer":
        """Return another for a choice of the same prompt. This one must be unused."""
        twin = copy(self)
        twin._decoder = TextDecoder(self._tokenizer, self.starts_text, self._decoder.hidden)
        twin._special_search, twin._text_search = copy(self._special_search), copy(self._text_search)
        return twin

    @property
    def hidden(self) -> Set[int]:
        """The tokens that have no text."""
        return self._decoder.hidden

    @property
    def stop_reason(self) -> str | int | None:
        """The one of `stop` or `stop_token_ids` that has ended the answer, as vLLM reports it."""
        return self.stopped or (self._last_token if self._last_token in self._params.stop_token_ids else None)

    @property
    def is_inside_character(self) -> bool:
        return self._decoder.is_inside_character

    def add(self, token: int) -> str:
        """Return the text that this token makes certain. Sets `stopped` at a stop string."""
        self._tokens_until_stops, self._last_token = self._tokens_until_stops - 1, token
        new_text = self._decoder.add(token)
        if not self._has_stops or self._tokens_until_stops > 0:
            return new_text
        if token in self._decoder.hidden:
            self._special_search.add(self._tokenizer.spell(token), visible=False)
        else:
            self._special_search.add(new_text)
            self._text_search.add(new_text)
        searches = [self._text_search, self._special_search]
        earliest = max([search for search in searches if search.found] or searches, key=lambda search: search.held)
        text = self._held + new_text
        end = len(text) - earliest.held + earliest.found_length * self._params.include_stop_str_in_output
        self.stopped, self._held = earliest.found, text[end:]
        return text[:end]

    def skip(self, token: int) -> str:
        """Take a token that is no part of the text, and return what was held back before it."""
        self._tokens_until_stops, self._last_token = self._tokens_until_stops - 1, token
        text, spelt = self.interrupt(), self._tokenizer.spell(token)
        if token in self._tokenizer.special_ids and spelt in self._params.stop and self._tokens_until_stops <= 0:
            self.stopped = spelt
        return text

    def flush(self) -> str:
        """Return what is still held back when the tokens end."""
        return "" if self.stopped else self._held + self._decoder.flush()

    def interrupt(self) -> str:
        """Return what is held back, as other text comes in between. No stop string matches across that."""
        text, self._held = self.flush(), ""
        for search in self._text_search, self._special_search:
            search.clear()
        return text

    def finish_reason(self, engine_reason: object) -> FinishReason:
        """Return the finish reason for the client. A stop string wins, even in the last token allowed."""
        return "length" if engine_reason == "length" and not self.stopped else "stop"
