"""Offline inference: the engine in the caller's process."""

import threading
from collections import abc
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from operator import index
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import bundle
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError, GrammarFailedError, InvalidRequestError, NonFiniteError
from ekiden.core.request import ModelLimits, check_prompt, parse_params, plan_choices
from ekiden.core.sampling import FinishReason, SamplingParams, TokenLogprobs
from ekiden.core.settings import EngineSettings
from ekiden.core.tokenizer import Tokenizer
from ekiden.engine.engine import Engine
from ekiden.engine.plan import add_host_cache, plan_workers
from ekiden.scheduler.sequence import Sequence

Prompt = str | abc.Sequence[int]


@dataclass
class Completion:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None


@dataclass
class Result:
    prompt: Prompt
    prompt_token_ids: list[int]
    outputs: list[Completion]


class LLM:
    """Generates text offline. It takes the engine's flags as arguments. Calls from several threads run one by one."""

    def __init__(
        self,
        model: str | Path,
        *,
        device: str = "auto",
        dtype: str = "auto",
        kv_cache_dtype: str = "auto",
        memory: str | float | None = None,
        max_model_len: int | None = None,
        max_requests: int | None = None,
        max_step_tokens: int | None = None,
        eager: bool = False,
        prefix_cache: bool = True,
        tp: int = 1,
        host_cache: str | int | None = None,
    ) -> None:
        settings = EngineSettings(
            device,
            dtype,
            memory,
            max_model_len,
            max_requests,
            max_step_tokens,
            eager,
            prefix_cache,
            tp,
            host_cache=host_cache,
            kv_cache_dtype=kv_cache_dtype,
        )
        checkpoint = Checkpoint(str(model))
        (plan,) = plan_workers(checkpoint, settings, [True])
        self._tokenizer = Tokenizer(checkpoint)
        self._defaults = checkpoint.sampling_defaults
        self._engine: Engine | None = Engine(checkpoint, add_host_cache(plan, settings.host_cache_bytes))
        self._limits = ModelLimits(self._engine.vocab_size, plan.max_model_len, self._tokenizer.eos_token_ids)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        params: SamplingParams | abc.Sequence[SamplingParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[Result]:
        """One result for each prompt, in order. A prompt is text or token ids; `params` is for all, or one each."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
        all_prompts: list[Prompt] = [prompts] if single else list(prompts)  # type: ignore[list-item, arg-type]
        if params is None:
            params = parse_params(self._defaults)
        all_params = [params] * len(all_prompts) if isinstance(params, SamplingParams) else params
        if len(all_params) != len(all_prompts):
            raise InvalidRequestError("params", f"there are {len(all_params)} for {len(all_prompts)} prompts")

        results, active = [], {}
        for prompt, prompt_params in zip(all_prompts, all_params, strict=True):
            ids = self._encode(prompt)
            results.append(Result(prompt, ids, []))
            first = None
            grammar = bundle(prompt_params.structured_outputs.to_lark()) if prompt_params.structured_outputs else ""
            eos_token_ids = self._tokenizer.eos_token_ids if grammar else self._tokenizer.completion_eos_token_ids
            limits = replace(self._limits, eos_token_ids=eos_token_ids)
            check_prompt(ids, prompt_params, limits)
            for sampling in plan_choices(len(ids), prompt_params, limits, grammar=grammar):
                sequence = Sequence(list(ids), len(ids), sampling, sibling=first)
                first = first or sequence
                results[-1].outputs.append(Completion(logprobs=None if prompt_params.logprobs is None else []))
                active[sequence] = results[-1].outputs[-1], Detokenizer(self._tokenizer, prompt_params, bool(grammar))

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with self._lock, Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
            if not self._engine:
                raise EkidenError("this LLM has been shut down")
            _run(self._engine, active, bar)
        return results

    def shutdown(self) -> None:
        with self._lock:
            if self._engine:
                self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, self._limits.max_model_len)
        try:
            return list(map(index, prompt))
        except TypeError:
            raise InvalidRequestError("prompt", "must be text or a list of token ids") from None


def _run(engine: Engine, active: dict[Sequence, tuple[Completion, Detokenizer]], bar: Progress) -> None:
    """Step the engine until every sequence has ended, filling in their completions."""
    scheduler, task = engine.scheduler, bar.add_task("Generating", total=len(active))
    matchers = ExitStack()
    try:
        for sequence in active:
            if sequence.sampling and sequence.sampling.grammar:
                matchers.enter_context(engine.matchers.open(sequence)).result()
            scheduler.add(sequence)
        while active:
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
                if sequence.end_reason == "preempted":
                    resumed = sequence.resubmitted()
                    active[resumed] = active.pop(sequence)
                    scheduler.add(resumed)
                elif _take_tokens(sequence, *active[sequence]):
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
    """Add the sequence's new token, if any, to its completion, and return whether that is finished.

    A step adds at most one token.
    """
    if len(sequence.tokens) > sequence.prompt_length + len(completion.token_ids):
        completion.token_ids.append(sequence.tokens[-1])
        completion.text += detokenizer.add(sequence.tokens[-1])
        if completion.logprobs is not None:
            completion.logprobs.append(sequence.logprobs[-1])
    if detokenizer.stopped or sequence.end_reason:
        completion.text += detokenizer.flush()
        completion.finish_reason = detokenizer.finish_reason(sequence.end_reason)
    return completion.finish_reason is not None
