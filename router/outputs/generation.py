"""A request under way: its choices, and the text that they make."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError
from ekiden.core.sampling import FinishReason, Sampling, TokenLogprobs
from ekiden.router.chat.conversation import ToolCall
from ekiden.router.chat.dialect import END_THINK
from ekiden.router.chat.splitter import Splitter
from ekiden.router.provenance import Provenance
from ekiden.router.recovery.choice import Choice, Submission

_MAX_UTF8_BYTES = 4  # Of one character.


class Echo(NamedTuple):
    """A prompt that is echoed in the reply."""

    text: str
    token_ids: Sequence[int]
    logprobs: Iterable[TokenLogprobs]  # From the second token on. They are many, so read them off the event loop.


@dataclass(slots=True)
class Delta:
    """The next piece of one choice. Reasoning comes before text, and calls come with the last piece."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_string: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    echo: Echo | None = None  # With the first piece, if it was asked for.
    system_fingerprint: str = ""  # Of all that has made the request's answer so far.

    def extend(self, other: "Delta") -> None:
        self.text += other.text
        self.reasoning += other.reasoning
        self.token_ids += other.token_ids
        self.logprobs += other.logprobs
        self.finish_reason, self.stop_string, self.calls = other.finish_reason, other.stop_string, other.calls
        self.echo = self.echo or other.echo


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class ReasoningBudget(NamedTuple):
    tokens: int
    closing: list[int]  # The tokens that end the reasoning once it has that many.


@dataclass(slots=True)
class OutputProcessor:
    """Turns one choice's tokens into deltas: detokenized text, reasoning and tool calls."""

    text: Detokenizer
    splitter: Splitter | None = None
    echo: Echo | None = None
    only_echo: bool = False  # The one token that a worker must sample is not wanted.
    budget: ReasoningBudget | None = None
    index: int = 0
    taken: int = 0
    reasoning_tokens: int = 0

    def read(self, choice: Choice) -> Delta:
        echo, self.echo = self.echo and self.echo._replace(logprobs=choice.prompt_logprobs), None
        if self.only_echo:
            return Delta(self.index, finish_reason="length", echo=echo)
        start, text, delta = self.taken, self.text, Delta(self.index, echo=echo)
        while self.taken < len(choice.tokens) and not text.stopped:
            if self.budget and self._has_spent(self.budget):
                self._close_reasoning(choice, self.budget, delta)
                continue
            piece = text.add(choice.tokens[self.taken])
            self.taken += 1
            if self.splitter:
                self._split(piece, delta, self.splitter)
                self.reasoning_tokens += self.splitter.is_reasoning
            else:
                delta.text += piece
        delta.token_ids, delta.logprobs = choice.tokens[start : self.taken], choice.logprobs[start : self.taken]
        if text.stopped or choice.end:
            self._finish(delta, text.finish_reason(choice.end))
        return delta

    def _close_reasoning(self, choice: Choice, budget: ReasoningBudget, delta: Delta) -> None:
        """Force the tokens that end the reasoning. They are not the model's, so no stop condition applies to them."""
        assert self.splitter
        choice.force(self.taken, budget.closing)
        self.budget, self.taken = None, len(choice.tokens)
        self._split(self.text.interrupt() + END_THINK, delta, self.splitter)

    def _has_spent(self, budget: ReasoningBudget) -> bool:
        """Whether the reasoning budget is used up.

        A grammar lets no character be cut, so that may take up to three tokens more.
        """
        over = self.reasoning_tokens - budget.tokens
        is_reasoning = self.splitter is not None and self.splitter.is_reasoning
        return is_reasoning and over >= (_MAX_UTF8_BYTES - 1 if self.text.is_inside_character else 0)

    def _finish(self, delta: Delta, reason: FinishReason) -> None:
        delta.finish_reason, delta.stop_string = reason, self.text.stopped
        if not self.splitter:
            delta.text += self.text.flush()
            return
        self._split(self.text.flush(), delta, self.splitter)
        reasoning, rest, delta.calls = self.splitter.finish(cut_off=reason == "length")
        delta.reasoning, delta.text = delta.reasoning + reasoning, delta.text + rest
        if delta.calls and reason == "stop":
            delta.finish_reason = "tool_calls"

    @staticmethod
    def _split(piece: str, delta: Delta, splitter: Splitter) -> None:
        reasoning, content = splitter.add(piece)
        delta.reasoning, delta.text = delta.reasoning + reasoning, delta.text + content


class Generation:
    """Buffers a request's tokens, at most `max_tokens` a choice, so that a client that stops reading slows nobody."""

    def __init__(self, on_first_update: Callable[[], None]) -> None:
        self._on_first_update: Callable[[], None] | None = on_first_update
        self.choices: list[Choice] = []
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
    def usage(self) -> Usage:
        return Usage(
            sum(length for _, length in self._first_choices),
            sum(processor.taken for processor in self._processors),
            sum(first.cached_tokens for first, _ in self._first_choices),
            sum(processor.reasoning_tokens for processor in self._processors),
        )

    def add_prompt(self, submission: Submission, choices: list[tuple[Sampling, OutputProcessor]]) -> None:
        self._provenance = submission.context.provenance
        added = [Choice(submission, sampling, self._note_update) for sampling, _ in choices]
        self._first_choices.append((added[0], len(submission.prompt)))
        for choice, (_, processor) in zip(added, choices, strict=True):
            self._unfinished[choice], processor.index = processor, len(self.choices)
            self.choices.append(choice)
            self._processors.append(processor)
        added[0].start(added[1:])

    async def next(self) -> list[Delta]:
        """Wait for any choice to advance, and return a delta for each that has."""
        await self._updated.wait()
        self._updated.clear()
        choices, self._updated_choices = self._updated_choices, {}
        return [self._read(choice) for choice in choices]

    async def whole(self) -> list[Delta]:
        """Wait for the request to end, and return each choice's complete answer."""
        answers = [Delta(index) for index in range(len(self.choices))]
        while not self.finished:
            for delta in await self.next():
                answers[delta.index].extend(delta)
        for answer in answers:
            answer.system_fingerprint = self.system_fingerprint
        return answers

    def cancel(self) -> None:
        for choice in self._unfinished:
            choice.cancel()

    def fail(self, error: EkidenError) -> None:
        for choice in self._unfinished:
            choice.fail(error)

    def _note_update(self, choice: Choice) -> None:
        self._updated_choices[choice] = None
        self._updated.set()
        if self._on_first_update:
            self._on_first_update()
            self._on_first_update = None

    def _read(self, choice: Choice) -> Delta:
        if isinstance(choice.end, EkidenError):
            raise choice.end
        delta = self._unfinished[choice].read(choice)
        delta.system_fingerprint = self.system_fingerprint
        if delta.finish_reason:
            choice.cancel()
            del self._unfinished[choice]
        return delta
