"""Steps the engine through the sequences of one call, and fills in their results."""

from collections import abc
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.progress import Progress

from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import GrammarFailedError, NonFiniteError
from ekiden.core.sampling import FinishReason, TokenLogprobs
from ekiden.engine.engine import Engine
from ekiden.scheduler.sequence import Sequence


@dataclass
class Completion:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The one of `stop` or `stop_token_ids` that ended it.
    index: int = 0

    @property
    def cumulative_logprob(self) -> float | None:
        return None if self.logprobs is None else sum(entry.logprob for entry in self.logprobs)


@dataclass
class Result:
    prompt: str | abc.Sequence[int]  # As it was given, or a conversation's as the template wrote it.
    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # The first token has none.


class Choice(NamedTuple):
    """Where a sequence's tokens go."""

    result: Result
    completion: Completion
    detokenizer: Detokenizer


def run_to_end(engine: Engine, active: dict[Sequence, Choice], bar: Progress, before_step: Callable[[], None]) -> None:
    """Step the engine until every sequence has ended, filling in their completions."""
    scheduler, task = engine.scheduler, bar.add_task("Generating", total=len(active))
    matchers = ExitStack()
    try:
        for sequence in active:
            if sequence.sampling and sequence.sampling.grammar:
                matchers.enter_context(engine.matchers.open(sequence)).result()
            scheduler.add(sequence)
        while active:
            before_step()
            engine.fill()
            if engine.in_flight:
                engine.collect()
            else:
                wait(engine.host_cache.in_flight, return_when=FIRST_COMPLETED)
            for sequence in filter(active.__contains__, scheduler.take_changed()):
                if sequence.end_reason == "grammar_failed":
                    raise GrammarFailedError
                if sequence.end_reason == "non_finite":
                    raise NonFiniteError
                result, completion, detokenizer = active[sequence]
                if sequence.top_scores is not None and len(sequence.tokens) > sequence.prompt_length:
                    scores = map(TokenLogprobs.from_bytes, sequence.prompt_logprobs)
                    result.prompt_logprobs = result.prompt_logprobs or [None, *scores]
                if sequence.end_reason == "preempted":
                    resumed = sequence.resubmitted()
                    active[resumed] = active.pop(sequence)
                    scheduler.add(resumed)
                elif _take_tokens(sequence, completion, detokenizer):
                    scheduler.remove(sequence)
                    del active[sequence]
                    bar.advance(task)
    finally:
        for sequence in active:
            scheduler.remove(sequence)
        matchers.close()
        while engine.in_flight:
            engine.collect()


def _take_tokens(sequence: Sequence, completion: Completion, detokenizer: Detokenizer) -> bool:
    """Add the sequence's new tokens to its completion, and return whether that is finished."""
    for index in range(sequence.prompt_length + len(completion.token_ids) - len(sequence.tokens), 0):
        completion.token_ids.append(sequence.tokens[index])
        completion.text += detokenizer.add(sequence.tokens[index])
        if completion.logprobs is not None:
            completion.logprobs.append(sequence.logprobs[index])
        if detokenizer.stopped:
            break
    if detokenizer.stopped or sequence.end_reason:
        completion.text += detokenizer.flush()
        completion.finish_reason = detokenizer.finish_reason(sequence.end_reason)
        completion.stop_reason = detokenizer.stop_reason
    return completion.finish_reason is not None
