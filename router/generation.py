"""A request under way: its choices, and the text that they make."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError
from ekiden.core.sampling import FinishReason, Sampling, TokenLogprobs
from ekiden.router.choice import Choice, Submission


@dataclass(slots=True)
class Delta:
    """The next piece of one choice."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, other: "Delta") -> None:
        self.text += other.text
        self.token_ids += other.token_ids
        self.logprobs += other.logprobs
        self.finish_reason = other.finish_reason


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class _Reader:
    index: int
    text: Detokenizer
    taken: int = 0


class Generation:
    """Tokens pile up here, at most `max_tokens` a choice, so a client that stops reading slows nobody."""

    def __init__(self, on_first_news: Callable[[], None]) -> None:
        self._on_first_news: Callable[[], None] | None = on_first_news
        self.choices: list[Choice] = []
        self._firsts: list[tuple[Choice, int]] = []
        self._unfinished: dict[Choice, _Reader] = {}
        self._completion_tokens = 0
        self._with_news: dict[Choice, None] = {}
        self._news = asyncio.Event()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        prompts = sum(length for _, length in self._firsts)
        return Usage(prompts, self._completion_tokens, sum(first.cached_tokens for first, _ in self._firsts))

    def add_prompt(self, submission: Submission, choices: list[tuple[Sampling, Detokenizer]]) -> None:
        added = [Choice(submission, sampling, self._note_news) for sampling, _ in choices]
        self._firsts.append((added[0], len(submission.prompt)))
        for choice, (_, text) in zip(added, choices, strict=True):
            self._unfinished[choice] = _Reader(len(self.choices), text)
            self.choices.append(choice)
        added[0].start(added[1:])

    async def next(self) -> list[Delta]:
        """Everything that is new, as soon as anything is."""
        await self._news.wait()
        self._news.clear()
        choices, self._with_news = self._with_news, {}
        return [self._read(choice) for choice in choices]

    async def whole(self) -> list[Delta]:
        answers = [Delta(index) for index in range(len(self.choices))]
        while not self.finished:
            for delta in await self.next():
                answers[delta.index].extend(delta)
        return answers

    def cancel(self) -> None:
        for choice in self._unfinished:
            choice.cancel()

    def fail(self, error: EkidenError) -> None:
        for choice in self._unfinished:
            choice.fail(error)

    def _note_news(self, choice: Choice) -> None:
        self._with_news[choice] = None
        self._news.set()
        if self._on_first_news:
            self._on_first_news()
            self._on_first_news = None

    def _read(self, choice: Choice) -> Delta:
        if isinstance(choice.end, EkidenError):
            raise choice.end
        reader = self._unfinished[choice]
        start, text = reader.taken, ""
        while reader.taken < len(choice.tokens) and not reader.text.stopped:
            text += reader.text.add(choice.tokens[reader.taken])
            reader.taken += 1
        self._completion_tokens += reader.taken - start
        delta = Delta(reader.index, text, choice.tokens[start : reader.taken], choice.logprobs[start : reader.taken])
        if reader.text.stopped or choice.end:
            delta.text += reader.text.flush()
            delta.finish_reason = reader.text.finish_reason(choice.end)
            choice.cancel()
            del self._unfinished[choice]
        return delta
