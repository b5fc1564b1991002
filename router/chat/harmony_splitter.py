"""Divides an answer in Harmony into reasoning, content and tool calls.

It reads tokens, so markup that the model only spells stays text, and no stop string matches in a header.
"""

import re
from collections.abc import Sequence

from ekiden.core import harmony
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.draft import CallPiece
from ekiden.router.chat.formats import HARMONY_FORMAT
from ekiden.router.chat.parser import CallParser
from ekiden.router.chat.splitter import Expectation, Split, Stage

_MAX_HEADER = 256  # Characters. A longer one has run into its message.
_TO = " to="
_RECIPIENT = re.compile(r"\bto=([\w.:-]+)")
_ANALYSIS = re.compile(rf"{re.escape(harmony.CHANNEL)}\s*analysis")
_HEADER_WORDS = re.compile(r"(\s|<\|\w+\|>|assistant|analysis|commentary|final|json|to=[\w.:-]*)*")


class HarmonySplitter:
    """Has the methods of `Splitter`. Its stage is UNDECIDED in a header, and otherwise the kind of the message."""

    def __init__(self, expected: Expectation, tokenizer: Tokenizer) -> None:
        self.calls: list[CallPiece] = []
        self._expected, self._tokenizer, self._stage = expected, tokenizer, expected.stage
        self._markup = {tokenizer.added_tokens[text]: text for text in harmony.TOKENS}
        self._header = ""
        self._parser: CallParser | None = None
        self._has_text = False  # Whether this message has any.
        self._begun: set[Stage] = set()  # The kinds of message that have given text.
        self._ready: list[Split] = []
        self._epilogue: list[str] = []

    @property
    def is_reasoning(self) -> bool:
        return self._stage is Stage.REASONING

    def read(self, token: int, text: Detokenizer) -> Split:
        if self._stage is Stage.UNDECIDED and not self._is_markup(token):
            self._open_unmarked()
        if self._is_markup(token):
            self._write(text.skip(token))
            self._take_markup(token)
        else:
            self._write(text.add(token))
        return self._take()

    def add(self, text: str) -> Split:
        self._write(text)
        return self._take()

    def close_reasoning(self, text: str, closing: Sequence[int]) -> Split:
        self._write(text)
        for token in closing:
            self._take_markup(token)
        return self._take()

    def finish(self, cut_off: bool = False, stopped: bool = False) -> Split:
        if not (cut_off and self._stage is Stage.UNDECIDED):
            self._close(cut_off or stopped)
        return self._take()._replace(epilogue="".join(self._epilogue))

    def _is_markup(self, token: int) -> bool:
        if self._stage is not Stage.UNDECIDED or token in self._markup:
            return token in self._markup
        header = self._header + self._tokenizer.spell(token)
        may_be_header = self._header.startswith("<|") or header.startswith(_TO) or _TO.startswith(header)
        return may_be_header and len(header) <= _MAX_HEADER

    def _take_markup(self, token: int) -> None:
        markup, in_header = self._markup.get(token), self._stage is Stage.UNDECIDED
        if markup in (harmony.END, harmony.CALL, harmony.RETURN):
            self._close()
        elif markup == harmony.START or (markup == harmony.CHANNEL and not in_header):
            self._close()
            self._header = markup
        elif in_header and markup == harmony.MESSAGE:
            self._open()
        elif in_header and (markup or token not in self._tokenizer.special_ids) and len(self._header) < _MAX_HEADER:
            self._header += self._tokenizer.spell(token)

    def _open(self) -> None:
        """Begin the message that the header announces. A call may be on any channel."""
        header, self._header, self._has_text = self._header, "", False
        self._stage = Stage.REASONING if _ANALYSIS.search(header) else Stage.CONTENT
        expected, recipient = self._expected, _RECIPIENT.search(header)
        if not (recipient and expected.format and (expected.choice.parallel or not self.calls)):
            return
        name = recipient[1].removeprefix(harmony.FUNCTIONS)
        if name != recipient[1] or any(tool.name == name for tool in expected.tools):
            self._stage, self._parser = Stage.CALLS, CallParser(HARMONY_FORMAT, {}, parallel=False, constrained=True)
            self._parser.add(HARMONY_FORMAT.around_arguments(name)[0])

    def _open_unmarked(self) -> None:
        """Begin a message whose header lacks its end, with what of that is no header."""
        text = _HEADER_WORDS.sub("", self._header, count=1) if "<|" in self._header else self._header
        self._open()
        self._write(text)

    def _close(self, cut_off: bool = False) -> None:
        if self._stage is Stage.UNDECIDED:
            self._open_unmarked()
        if parser := self._parser:
            self._send(parser.finish("" if self._has_text or cut_off else "{}", cut_off))
            self.calls += [call._replace(position=len(self.calls)) for call in parser.calls]
            self._stage, self._parser, self._has_text = Stage.CONTENT, None, False
            self._write("".join(parser.prose).strip())  # A malformed call, or what follows the arguments.
        self._stage = Stage.UNDECIDED

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._parser:
            self._send(self._parser.add(text))
        elif self.is_reasoning and self.calls:
            return  # No API's stream has a place for it.
        else:
            text = "\n" * (self._stage in self._begun and not self._has_text) + text
            self._begun.add(self._stage)
            if self.calls:
                self._epilogue.append(text)
            else:
                self._ready.append(Split(text) if self.is_reasoning else Split(content=text))
        self._has_text = True

    def _send(self, pieces: Sequence[CallPiece]) -> None:
        self._ready.append(Split(calls=[piece._replace(position=len(self.calls)) for piece in pieces]))

    def _take(self) -> Split:
        ready, self._ready = self._ready, []
        return Split.joined(ready)
