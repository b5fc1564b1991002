"""Offline inference: the engine in the caller's process."""

import logging
import threading
from collections import abc
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import index
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import ValidationError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ekiden.core.bans import plan_bans
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import bundle
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError, GrammarFailedError, InvalidRequestError, NonFiniteError, StartupError
from ekiden.core.request import ModelLimits, check_prompt, first_problem, parse_params, plan_choices
from ekiden.core.sampling import FinishReason, SamplingParams, TokenLogprobs
from ekiden.core.settings import EngineSettings
from ekiden.core.template_file import read_chat_template
from ekiden.core.tokenizer import Tokenizer
from ekiden.core.truncation import most_to_encode, truncate
from ekiden.core.vllm_names import translate
from ekiden.engine.engine import Engine
from ekiden.engine.plan import add_host_cache, plan_workers
from ekiden.router.chat.conversation import Conversation
from ekiden.router.chat.dialect import Dialect
from ekiden.router.gateways.http.openai_requests import Chat
from ekiden.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

Prompt = str | abc.Sequence[int] | abc.Mapping[str, Any]
Messages = abc.Sequence[abc.Mapping[str, Any]]
Params = SamplingParams | abc.Sequence[SamplingParams] | None
_NO_IMAGES = "LLM takes no images. Send them to `ekiden serve`"


@dataclass
class Completion:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The one of `stop` or `stop_token_ids` that ended it.
    index: int = 0


@dataclass
class Result:
    prompt: str | abc.Sequence[int]  # As it was given, or a conversation's as the template wrote it.
    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # The first token has none.


class _Choice(NamedTuple):
    """Where a sequence's tokens go."""

    result: Result
    completion: Completion
    detokenizer: Detokenizer


class LLM:
    """Generates text offline. Calls from several threads run one by one.

    It takes the engine's flags as arguments, by Ekiden's names or by vLLM's.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        revision: str | None = None,
        chat_template: str | Path | None = None,
        device: str = "auto",
        dtype: Any = "auto",
        kv_cache_dtype: str = "auto",
        memory: str | float | None = None,
        gpu_memory_utilization: float | None = None,
        max_model_len: int | str | None = None,
        max_requests: int | None = None,
        max_step_tokens: int | None = None,
        eager: bool = False,
        prefix_cache: bool = True,
        tp: int = 1,
        host_cache: str | int | None = None,
        **vllm_arguments: Any,
    ) -> None:
        settings = _read_settings(
            vllm_arguments, device=device, dtype=dtype, kv_cache_dtype=kv_cache_dtype, memory=memory,
            gpu_memory_utilization=gpu_memory_utilization, max_model_len=max_model_len, max_requests=max_requests,
            max_step_tokens=max_step_tokens, eager=eager, prefix_cache=prefix_cache, tp=tp, host_cache=host_cache,
        )  # fmt: skip
        template = read_chat_template(chat_template) if chat_template else None
        checkpoint = Checkpoint(str(model), revision=revision, chat_template=template)
        (plan,) = plan_workers(checkpoint, settings, [True])
        self._tokenizer = Tokenizer(checkpoint)
        self._defaults = checkpoint.sampling_defaults
        self._engine: Engine | None = Engine(checkpoint, add_host_cache(plan, settings.host_cache_bytes))
        self._limits = ModelLimits(self._engine.vocab_size, plan.max_model_len, self._tokenizer.eos_token_ids)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """One result for each prompt, in order. `params` is for all, or one each.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`.
        """
        single = isinstance(prompts, str | abc.Mapping) or (len(prompts) > 0 and isinstance(prompts[0], int))
        all_prompts: list[Prompt] = [prompts] if single else list(prompts)  # type: ignore[list-item, arg-type]
        all_params = _one_each(params, sampling_params, self._defaults, len(all_prompts))
        results, active = [], dict[Sequence, _Choice]()
        for prompt, prompt_params in zip(all_prompts, all_params, strict=True):
            given, salt = _read_dict(prompt) if isinstance(prompt, abc.Mapping) else (prompt, "")
            results.append(Result(given, self._encode(given, prompt_params), []))
            active |= self._plan(results[-1], prompt_params, salt=salt)
        self._complete(active, progress and bool(use_tqdm))
        return results

    def chat(
        self,
        messages: Messages | abc.Sequence[Messages],
        params: Params = None,
        *,
        tools: abc.Sequence[abc.Mapping[str, Any]] | None = None,
        chat_template_kwargs: abc.Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        progress: bool = True,
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """One result for each conversation, whose prompt is the one that the server would make of it.

        The text is as the model wrote it, with any reasoning and tool calls.
        """
        options = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        is_batch = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        conversations = [_read_conversation(turns, options) for turns in (messages if is_batch else [messages])]
        # An answer to a conversation ends by itself.
        all_params = _one_each(params, sampling_params, self._defaults | {"max_tokens": None}, len(conversations))
        results, active = [], dict[Sequence, _Choice]()
        for conversation, prompt_params in zip(conversations, all_params, strict=True):
            ids = self._dialect.encode(conversation, most_to_encode(prompt_params, self._limits))
            ids = truncate(ids, prompt_params, self._limits)
            results.append(Result(self._tokenizer.decode(ids), ids, []))
            active |= self._plan(results[-1], prompt_params, conversation)
        self._complete(active, progress and bool(use_tqdm))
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

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self._tokenizer)

    def _encode(self, prompt: str | abc.Sequence[int], params: SamplingParams) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, most_to_encode(params, self._limits))
            return truncate(ids, params, self._limits, self._tokenizer)
        try:
            ids = list(map(index, prompt))
        except TypeError:
            raise InvalidRequestError("prompt", "must be text or a list of token ids") from None
        return truncate(ids, params, self._limits)

    def _plan(
        self, result: Result, params: SamplingParams, conversation: Conversation | None = None, salt: str = ""
    ) -> dict[Sequence, _Choice]:
        """Validate a request, give its result an empty completion for each choice, and return their sequences."""
        ids, tokenizer, limits = result.prompt_token_ids, self._tokenizer, self._limits
        place = "messages" if conversation else "prompt"
        check_prompt(ids, params, limits, place)
        grammar = bundle(params.structured_outputs.to_lark()) if params.structured_outputs else ""
        bans = plan_bans(params, tokenizer, limits)
        if not (grammar or conversation):
            limits = replace(limits, eos_token_ids=tokenizer.completion_eos_token_ids)
        samplings = plan_choices(len(ids), params, limits, place, grammar, bans)
        # The caller parses calls and reasoning, so their markup stays even where it is special tokens.
        shown = self._dialect.markup_ids if conversation and (conversation.tools or self._dialect.reasons) else set()
        starts_text = bool(conversation and conversation.ending == "new turn" and not grammar)
        detokenizer = Detokenizer(tokenizer, params, bool(grammar), shown, starts_text, samplings[0].stop_token_ids)
        choices: dict[Sequence, _Choice] = {}
        for sampling in samplings:
            first = next(iter(choices), None)  # It alone scores the prompt.
            forked = sampling._replace(prompt_logprobs=None) if first else sampling
            result.outputs.append(Completion(logprobs=None if params.logprobs is None else [], index=sampling.choice))
            sequence = Sequence(list(ids), len(ids), forked, salt, sibling=first)
            choices[sequence] = _Choice(result, result.outputs[-1], detokenizer.twin())
        return choices

    def _complete(self, active: dict[Sequence, _Choice], progress: bool) -> None:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with self._lock, Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
            if not self._engine:
                raise EkidenError("this LLM has been shut down")
            _run(self._engine, active, bar)


def _read_settings(vllm_arguments: dict[str, Any], **arguments: Any) -> EngineSettings:
    """Join the arguments that have Ekiden's names with those that have vLLM's."""
    settings, defaults = translate(arguments).settings, EngineSettings()
    for name, value in vllm_arguments.items():
        translation = translate({name: value})
        for variable in translation.variables:
            raise StartupError(f"{name} is not supported: set {variable} before Python starts")
        for note in translation.notes:
            log.info("%s", note)
        translation.settings.pop("encoder", None)  # There never is one.
        for setting, translated in translation.settings.items():
            if setting not in arguments:
                raise TypeError(f"LLM has no argument {name!r}")
            if settings[setting] not in (translated, getattr(defaults, setting)):
                raise StartupError(f"{name} and {setting} are one setting, and have different values")
            settings[setting] = translated
    return EngineSettings(**settings)


def _one_each(params: Params, sampling_params: Params, defaults: dict[str, Any], count: int) -> list[SamplingParams]:
    """Return the parameters of each prompt, from whichever of their two names was given."""
    if params is not None and sampling_params is not None:
        raise InvalidRequestError("sampling_params", "is another name for params, so give only one")
    given = sampling_params if params is None else params
    if given is None:
        given = parse_params(defaults)
    all_params = [given] * count if isinstance(given, SamplingParams) else list(given)
    if not all(isinstance(item, SamplingParams) for item in all_params):
        raise InvalidRequestError("params", "must be Ekiden's SamplingParams, or a list of them")
    if len(all_params) != count:
        raise InvalidRequestError("params", f"there are {len(all_params)} for {count} prompts")
    return all_params


def _read_dict(prompt: abc.Mapping[str, Any]) -> tuple[str | abc.Sequence[int], str]:
    """Return the text or ids of one of vLLM's dict prompts, and its cache salt. As there, ids win over text."""
    fields = {name: value for name, value in prompt.items() if value is not None}
    if fields.pop("multi_modal_data", None):
        raise InvalidRequestError("multi_modal_data", _NO_IMAGES)
    if unknown := fields.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise InvalidRequestError(str(unknown.pop()), "is not supported")
    if (given := fields.get("prompt_token_ids", fields.get("prompt"))) is None:
        raise InvalidRequestError("prompt", "a dict must have prompt or prompt_token_ids")
    if isinstance(fields.get("prompt_token_ids"), str):
        raise InvalidRequestError("prompt_token_ids", "must be a list of token ids")
    return given, str(fields.get("cache_salt", ""))


def _read_conversation(messages: object, options: dict[str, Any]) -> Conversation:
    try:
        conversation = Chat.model_validate({"messages": messages, **options}).conversation()
    except ValidationError as error:
        raise first_problem(error) from None
    if conversation.images:
        raise InvalidRequestError(conversation.images[0].field, _NO_IMAGES)
    return conversation


def _run(engine: Engine, active: dict[Sequence, _Choice], bar: Progress) -> None:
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
                result, completion, detokenizer = active[sequence]
                if sequence.top_scores is not None and len(sequence.tokens) > sequence.prompt_length:
                    result.prompt_logprobs = result.prompt_logprobs or [None, *sequence.prompt_logprobs]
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
        completion.stop_reason = detokenizer.stop_reason
    return completion.finish_reason is not None
