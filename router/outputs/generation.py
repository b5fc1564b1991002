"""A request under way: its choices, and the text that they make."""

import asyncio
import math
import time
import weakref
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError, InvalidRequestError
from ekiden.core.sampling import FinishReason, Sampling
from ekiden.router.chat.draft import CallPiece
from ekiden.router.chat.harmony_splitter import HarmonySplitter
from ekiden.router.chat.splitter import Split, Splitter
from ekiden.router.chat.xtml_splitter import XtmlSplitter
from ekiden.router.provenance import Provenance
from ekiden.router.recovery.choice import Choice
from ekiden.router.recovery.submission import Submission
from ekiden.router.throttle import SLICE_SECONDS, Throttle

MAX_UNREAD_TOKENS = 2**14  # Of all a request's choices.
MAX_WHOLE_LOGPROBS = 2**20  # Tokens with logprobs in an answer that is not streamed.
_TOKENS_PER_TURN = 256
_MAX_UTF8_BYTES = 4  # Of one character.


class Echo(NamedTuple):
    """A prompt that is echoed in the reply."""

    text: str
    offsets: Sequence[int]  # As in `EchoText`.
    firsts: bytes
    token_ids: Sequence[int]
    logprobs: Sequence[bytes]  # From the second token on.


@dataclass(slots=True)
class Delta:
    """The next piece of one choice. Its order is reasoning, text, calls and epilogue."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[bytes] = field(default_factory=list)  # For `TokenLogprobs.from_bytes`.
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None  # The stop string or the one of `stop_token_ids` that was met.
    reasoning: str = ""
    call_pieces: Sequence[CallPiece] = ()
    calls: Sequence[CallPiece] = ()  # With the last piece, each whole.
    epilogue: str = ""  # With the last piece, the text that follows the first call.
    prompt_ids: Sequence[int] = ()  # With the first piece.
    hidden: Set[int] = frozenset()  # The tokens that have no text.
    starts_text: bool = False  # Whether the choice's first token has lost SentencePiece's leading space.
    echo: Echo | None = None  # With the first piece, if it was asked for.
    system_fingerprint: str = ""  # Of all that has made the request's answer so far.

    def extend(self, other: "Delta") -> None:
        self.text += other.text
        self.reasoning += other.reasoning
        self.token_ids += other.token_ids
        self.logprobs += other.logprobs
        self.finish_reason, self.stop_reason = other.finish_reason, other.stop_reason
        self.calls, self.epilogue = other.calls, other.epilogue
        self.echo, self.prompt_ids = self.echo or other.echo, self.prompt_ids or other.prompt_ids
        self.starts_text, self.hidden = other.starts_text, other.hidden

    def add(self, split: Split) -> None:
        self.reasoning, self.text = self.reasoning + split.reasoning, self.text + split.content
        self.epilogue += split.epilogue
        for piece in split.calls:  # OpenAI's client takes only one piece of a call in a chunk.
            pieces = list(self.call_pieces)
            if not piece.is_first and pieces:
                piece = (last := pieces.pop())._replace(arguments=last.arguments + piece.arguments, status=piece.status)
            self.call_pieces = [*pieces, piece]


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class ReasoningBudget(NamedTuple):
    tokens: int
    closings: list[list[int]]  # The tokens that end the reasoning once it has that many, and any that begins anew.


@dataclass(slots=True)
class OutputProcessor:
    """Turns one choice's tokens into deltas: detokenized text, reasoning and tool calls."""

    text: Detokenizer
    splitter: Splitter | HarmonySplitter | XtmlSplitter | None = None
    echo: Echo | None = None
    only_echo: bool = False  # The one token that a worker must sample is not wanted.
    budget: ReasoningBudget | None = None
    index: int = 0
    prompt_ids: Sequence[int] = ()
    taken: int = 0
    reasoning_tokens: int = 0

    def read(self, choice: Choice, most: int) -> Delta:
        """Process up to `most` of the choice's new tokens."""
        echo, self.echo = self.echo and self.echo._replace(logprobs=choice.prompt_logprobs), None
        start, text = self.taken, self.text
        delta = Delta(
            self.index, prompt_ids=self.prompt_ids, hidden=text.hidden, starts_text=text.starts_text, echo=echo
        )
        self.prompt_ids = ()
        if self.only_echo:
            delta.finish_reason = "length"
            return delta
        while self.taken < min(len(choice.tokens), start + most) and not text.stopped:
            if self.budget and self._has_spent(self.budget):
                self._close_reasoning(choice, self.budget, delta)
                continue
            token = choice.tokens[self.taken]
            self.taken += 1
            if self.splitter:
                delta.add(self.splitter.read(token, text))
                self.reasoning_tokens += self.splitter.is_reasoning
            else:
                delta.text += text.add(token)
        delta.token_ids, delta.logprobs = choice.tokens[start : self.taken], choice.read_until(self.taken)
        if text.stopped or (choice.end and self.taken == len(choice.tokens)):
            self._finish(delta, text.finish_reason(choice.end))
        return delta

    def _close_reasoning(self, choice: Choice, budget: ReasoningBudget, delta: Delta) -> None:
        """Force the tokens that end the reasoning. They are not the model's, so no stop condition applies to them."""
        assert self.splitter
        closing, *later = budget.closings
        choice.force(self.taken, closing)
        self.budget, self.taken = budget._replace(closings=later) if later else None, len(choice.tokens)
        delta.add(self.splitter.close_reasoning(self.text.interrupt(), closing))

    def _has_spent(self, budget: ReasoningBudget) -> bool:
        """Whether the reasoning budget is used up.

        A grammar lets no character be cut, so that may take up to three tokens more.
        """
        over = self.reasoning_tokens - budget.tokens
        is_reasoning = self.splitter is not None and self.splitter.is_reasoning
        return is_reasoning and over >= (_MAX_UTF8_BYTES - 1 if self.text.is_inside_character else 0)

    def _finish(self, delta: Delta, reason: FinishReason) -> None:
        delta.finish_reason, delta.stop_reason = reason, self.text.stop_reason
        if not self.splitter:
            delta.text += self.text.flush()
            return
        delta.add(self.splitter.add(self.text.flush()))
        delta.add(self.splitter.finish(cut_off=reason == "length", stopped=delta.stop_reason is not None))
        delta.calls = self.splitter.calls
        if reason == "stop" and {call.status for call in delta.calls} == {"completed"}:
            delta.finish_reason = "tool_calls"


class Generation:
    """Buffers a request's tokens until its gateway reads them. A choice that gets too far ahead pauses."""

    def __init__(self, size: int, throttle: Throttle) -> None:
        self.size, self._throttle = size, throttle  # The size is its number of choices.
        self.on_first_update: Callable[[], None] | None = None
        self._is_behind = False
        self.unread_since = math.inf  # Since when tokens have been waiting for its client, without a break.
        self.choices: list[Choice] = []
        self.endings: list[tuple[str, int]] = []  # Of each choice that has ended, its finish reason and its tokens.
        self._first_choices: list[tuple[Choice, int]] = []
        self._unfinished: dict[Choice, OutputProcessor] = {}
        self._processors: list[OutputProcessor] = []
        self._updated_choices: dict[Choice, None] = {}
        self._updated = asyncio.Event()
        self._provenance: Provenance | None = None

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def system_fingerprint(self) -> str:
        return self._provenance.system_fingerprint if self._provenance else ""

    @property
    def prompt_lengths(self) -> list[int]:
        return [length for _, length in self._first_choices]

    @property
    def usage(self) -> Usage:
        return Usage(
            sum(self.prompt_lengths),
            sum(processor.taken for processor in self._processors),
            sum(first.cached_tokens for first, _ in self._first_choices),
            sum(processor.reasoning_tokens for processor in self._processors),
        )

    async def add_prompt(self, submission: Submission, choices: list[tuple[Sampling, OutputProcessor]]) -> None:
        self._provenance = submission.context.provenance
        on_update = _weakly(self._note_update)  # A cycle would keep the prompt's files until a full collection.
        added = [Choice(submission, sampling, MAX_UNREAD_TOKENS // self.size, on_update) for sampling, _ in choices]
        self._first_choices.append((added[0], len(submission.prompt)))
        for choice, (_, processor) in zip(added, choices, strict=True):
            self._unfinished[choice], processor.index = processor, len(self.choices)
            processor.prompt_ids = submission.prompt
            self.choices.append(choice)
            self._processors.append(processor)
        await added[0].start(added[1:])
        if len(self.choices) < self.size:
            await self._throttle.turn()

    async def next(self) -> list[Delta]:
        """Wait for any choice to advance, and return deltas of those that have. A backlog comes in slices."""
        await (self._throttle.turn() if self._is_behind else self._updated.wait())
        deltas, left, updated = list[Delta](), _TOKENS_PER_TURN, self._updated_choices
        due = time.monotonic() + SLICE_SECONDS
        while updated and left > 0 and (not deltas or time.monotonic() < due):
            del updated[choice := next(iter(updated))]
            deltas.append(delta := self._read(choice, left))
            left -= len(delta.token_ids)
            if not delta.finish_reason and self._unfinished[choice].taken < len(choice.tokens):
                updated[choice] = None
        self._is_behind = bool(updated)
        self.unread_since = self.unread_since if updated else math.inf
        self._updated.clear()
        return deltas

    async def whole(self) -> list[Delta]:
        """Wait for the request to end, and return each choice's complete answer."""
        answers = [Delta(index) for index in range(len(self.choices))]
        num_logprobs = 0
        while not self.finished:
            for delta in await self.next():
                answers[delta.index].extend(delta)
                num_logprobs += len(delta.logprobs)
            if num_logprobs > MAX_WHOLE_LOGPROBS:
                raise InvalidRequestError("logprobs", f"an answer of over {MAX_WHOLE_LOGPROBS} tokens must be streamed")
        for answer in answers:
            answer.system_fingerprint = self.system_fingerprint
        return answers

    def cancel(self) -> None:
        for choice in self._unfinished:
            choice.cancel()

    def _note_update(self, choice: Choice) -> None:
        if not self._updated_choices:
            self.unread_since = time.monotonic()
        self._updated_choices[choice] = None
        self._updated.set()
        if self.on_first_update:
            self.on_first_update()
            self.on_first_update = None

    def _read(self, choice: Choice, most: int) -> Delta:
        if isinstance(choice.end, EkidenError):
            raise choice.end
        delta = self._unfinished[choice].read(choice, most)
        delta.system_fingerprint = self.system_fingerprint
        if delta.finish_reason:
            choice.cancel()
            processor = self._unfinished.pop(choice)
            self.endings.append((delta.finish_reason, processor.taken))
        return delta


def _weakly(method: Callable[[Choice], None]) -> Callable[[Choice], None]:
    """Return a function that calls a method, for as long as something else keeps its object."""
    reference = weakref.WeakMethod(method)
    return lambda choice: live(choice) if (live := reference()) else None
