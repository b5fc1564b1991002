"""Divides an answer in XTML into reasoning, content and tool calls.

It reads tokens, so markup that the model only spells stays text, and no stop string matches in a tag.
"""

import re
from collections.abc import Sequence

from ekiden.core import xtml
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.draft import CallPiece
from ekiden.router.chat.splitter import Expectation, Split, Stage
from ekiden.router.chat.xtml_call import Tag, XtmlCall

_ATTRIBUTE = re.compile(r'(?<!\w)(\w+)="([^"]*)"')
_WRAPPERS = "message", "think", "response", "tools"


class XtmlSplitter:
    """Has the methods of `Splitter`."""

    def __init__(self, expected: Expectation, tokenizer: Tokenizer) -> None:
        self.calls: list[CallPiece] = []
        self._expected, self._tokenizer = expected, tokenizer
        self._in_think = expected.stage is Stage.REASONING
        self._markup = {tokenizer.added_tokens[text]: text for text in xtml.TOKENS}
        self._tag = bytearray()  # As far as it has got, if one has begun.
        self._call: XtmlCall | None = None
        self._ready: list[Split] = []
        self._epilogue: list[str] = []
        self._has_content = False

    @property
    def is_reasoning(self) -> bool:
        """False within a tag, so that no budget cuts one in two."""
        return self._in_think and not (self._tag or self._call)

    def read(self, token: int, text: Detokenizer) -> Split:
        if not (self._tag or token in self._markup):
            self._write(text.add(token))
        else:
            self._write(text.skip(token))
            self._take_markup(token)
        return self._take()

    def add(self, text: str) -> Split:
        self._write(text)
        return self._take()

    def close_reasoning(self, text: str, closing: Sequence[int]) -> Split:
        self._write(text)
        self._in_think = False
        return self._take()

    def finish(self, cut_off: bool = False, stopped: bool = False) -> Split:
        if not (cut_off or stopped):
            self._abandon_tag()
        if self._call:
            self._end_call(self._call, is_cut_off=cut_off or stopped)
        epilogue = "".join(self._epilogue).strip()
        return self._take()._replace(epilogue="\n" * (self._has_content and bool(epilogue)) + epilogue)

    def _take_markup(self, token: int) -> None:
        markup = self._markup.get(token)
        if markup in (xtml.OPEN, xtml.CLOSE):
            self._abandon_tag()
        if markup or token not in self._tokenizer.special_ids:
            self._tag += self._tokenizer.token_bytes(token)
        if markup == xtml.SEP:
            self._take_tag(_parse_tag(self._pop_tag()))

    def _pop_tag(self) -> str:
        text, self._tag = self._tag.decode(errors="replace"), bytearray()
        return text

    def _abandon_tag(self) -> None:
        """Make text of a tag that lacks its end."""
        self._write(self._pop_tag())

    def _take_tag(self, tag: Tag) -> None:
        if call := self._call:
            is_its_own = call.take(tag)
            if is_its_own and not call.has_ended:
                return
            self._end_call(call)
            if is_its_own:
                return
        expected = self._expected
        if tag.name in _WRAPPERS:
            self._in_think = tag.opens and tag.name == "think" and not (self._has_content or self.calls)
        elif tag.tool and expected.format and not self._in_think and (expected.choice.parallel or not self.calls):
            self._call = XtmlCall(tag, len(self.calls))
        else:
            self._write(tag.text)

    def _end_call(self, call: XtmlCall, is_cut_off: bool = False) -> None:
        """Keep a call that is whole, cut off or sent in part, and make content of what is left of any other."""
        self._call, draft = None, call.draft
        if not (call.has_ended or is_cut_off or draft.is_committed):
            self._write(call.text)
            return
        draft.end("completed" if call.has_ended else "incomplete")
        self._send(call)
        self.calls.append(draft.whole())
        if not (call.has_ended or is_cut_off):
            self._write(call.text[draft.resume_at :])

    def _write(self, text: str) -> None:
        if not text:
            return
        if call := self._call:
            if call.write(text):
                self._send(call)
                return
            self._end_call(call)
        if self.calls:
            self._epilogue.append(text)
        else:
            self._has_content |= not self._in_think
            self._ready.append(Split(text) if self._in_think else Split(content=text))

    def _send(self, call: XtmlCall) -> None:
        if piece := call.draft.take_piece():
            self._ready.append(Split(calls=[piece]))

    def _take(self) -> Split:
        ready, self._ready = self._ready, []
        return Split.joined(ready)


def _parse_tag(text: str) -> Tag:
    opens = text.startswith(xtml.OPEN)
    name, _, rest = text.removeprefix(xtml.OPEN if opens else xtml.CLOSE).removesuffix(xtml.SEP).strip().partition(" ")
    return Tag(text, opens, name, {key: xtml.unescape(value) for key, value in _ATTRIBUTE.findall(rest)})
