"""`LLM`, and how it reads its arguments."""

import logging
import random
import threading
from collections import abc
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from operator import index
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ekiden.core.bans import plan_bans
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import bundle
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError, InvalidRequestError, StartupError
from ekiden.core.images import Detail, PromptImage, limit_positions
from ekiden.core.request import ModelLimits, check_prompt, first_problem, parse_params, plan_choices
from ekiden.core.sampling import SamplingParams
from ekiden.core.settings import EngineSettings
from ekiden.core.template_file import read_chat_template
from ekiden.core.tokenizer import Tokenizer
from ekiden.core.truncation import most_to_encode, truncate
from ekiden.core.vllm_names import translate
from ekiden.encoder_service.plan import plan_local_encoder
from ekiden.engine.engine import Engine
from ekiden.engine.plan import add_host_cache, plan_workers
from ekiden.llm.image_feed import Files, ImageFeed, LocalEncoder
from ekiden.llm.image_inputs import read_multi_modal_data, read_sources, take_pil_parts
from ekiden.llm.steps import Choice, Completion, Result, run_to_end
from ekiden.router.chat.conversation import Conversation
from ekiden.router.chat.dialect import Dialect
from ekiden.router.gateways.http.openai_requests import Chat
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.processor_options import ProcessorOptions
from ekiden.router.inputs.supply import ImageFile
from ekiden.router.options import parse_hosts
from ekiden.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

Prompt = str | abc.Sequence[int] | abc.Mapping[str, Any]
Messages = abc.Sequence[abc.Mapping[str, Any]]
Params = SamplingParams | abc.Sequence[SamplingParams] | None


class LLM:
    """Generates text offline. Calls from several threads run one by one.

    It takes the engine's flags as arguments, by Ekiden's names or by vLLM's.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        seed: int | None = None,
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
        tp_slices: int | None = None,
        enable_expert_parallel: bool = False,
        host_cache: str | int | None = None,
        draft: str | Path = "auto",
        draft_tokens: int | None = None,
        max_image_tokens: int | None = None,
        max_video_tokens: int | None = None,
        image_hosts: str = "",
        mm_processor_kwargs: abc.Mapping[str, Any] | None = None,
        **vllm_arguments: Any,
    ) -> None:
        arguments = _read_arguments(
            vllm_arguments, device=device, dtype=dtype, kv_cache_dtype=kv_cache_dtype, memory=memory,
            gpu_memory_utilization=gpu_memory_utilization, max_model_len=max_model_len, max_requests=max_requests,
            max_step_tokens=max_step_tokens, eager=eager, prefix_cache=prefix_cache, tp=tp, host_cache=host_cache,
            max_image_tokens=max_image_tokens, max_video_tokens=max_video_tokens, image_hosts=image_hosts, encoder=None,
            draft=draft, draft_tokens=draft_tokens, tp_slices=tp_slices, enable_expert_parallel=enable_expert_parallel,
        )  # fmt: skip
        self._image_hosts, is_text_only = parse_hosts(arguments.pop("image_hosts")), arguments.pop("encoder") == 0
        settings, self._processor_options = EngineSettings(**arguments), dict(mm_processor_kwargs or {})
        self._detail(None)
        template = read_chat_template(chat_template) if chat_template else None
        checkpoint = Checkpoint(str(model), revision=revision, chat_template=template)
        self._tokenizer, self._encoder, encoder_bytes = Tokenizer(checkpoint), None, 0
        if checkpoint.has_vision and not is_text_only and settings.tp == 1:
            encoder_plan = plan_local_encoder(checkpoint, settings)
            self._encoder = LocalEncoder(checkpoint, encoder_plan, self._tokenizer)
            encoder_bytes = encoder_plan.budget.memory_bytes
        (plan,) = plan_workers(checkpoint, settings, [True], encoder_bytes)
        self._defaults = checkpoint.sampling_defaults
        self._engine: Engine | None = Engine(checkpoint, add_host_cache(plan, settings.host_cache_bytes))
        self._limits = ModelLimits(self._engine.vocab_size, plan.max_model_len, self._tokenizer.eos_token_ids)
        self._lock, self._seeds = threading.Lock(), random.Random(seed)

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

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`, and any `multi_modal_data`.
        """
        prompts = list(prompts) if isinstance(prompts, abc.Iterator) else prompts
        single = isinstance(prompts, str | abc.Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        all_prompts: list[Prompt] = [prompts] if single else list(prompts)  # type: ignore[list-item, arg-type]
        all_params = _one_each(params, sampling_params, self._defaults, len(all_prompts))
        results, active, files = [], dict[Sequence, Choice](), Files()
        for prompt, prompt_params in zip(all_prompts, all_params, strict=True):
            given, extras = _read_dict(prompt) if isinstance(prompt, abc.Mapping) else (prompt, {})
            detail = self._detail(extras.get("mm_processor_kwargs"))
            own = read_multi_modal_data(extras.get("multi_modal_data", {}), detail)
            self._check_images(own, prompt_params)
            results.append(Result(given, self._encode(given, prompt_params), []))
            images = self._place(results[-1], own, files)
            active |= self._plan(results[-1], prompt_params, images, salt=str(extras.get("cache_salt", "")))
        self._complete(active, files, progress and bool(use_tqdm))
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
        mm_processor_kwargs: abc.Mapping[str, Any] | None = None,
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
        pictures, detail = dict[str, object](), self._detail(mm_processor_kwargs)
        all_turns = take_pil_parts(messages if is_batch else [messages], pictures)
        conversations = [_read_conversation(turns, options) for turns in all_turns]
        # An answer to a conversation ends by itself.
        all_params = _one_each(params, sampling_params, self._defaults | {"max_tokens": None}, len(conversations))
        results, active, files = [], dict[Sequence, Choice](), Files()
        for conversation, prompt_params in zip(conversations, all_params, strict=True):
            self._check_images(conversation.images, prompt_params)
            structured = replace(conversation, structure=prompt_params.structured_outputs)
            ids = self._dialect.encode(structured, most_to_encode(prompt_params, self._limits))
            ids = truncate(ids, prompt_params, self._limits)
            results.append(Result(self._tokenizer.decode(ids), ids, []))
            own = read_sources(conversation.images, pictures, detail, self._image_hosts)
            active |= self._plan(results[-1], prompt_params, self._place(results[-1], own, files), conversation)
        self._complete(active, files, progress and bool(use_tqdm))
        return results

    def shutdown(self) -> None:
        with self._lock:
            if self._engine:
                self._engine.close()
            self._engine = self._encoder = None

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
        return truncate(_read_ids(prompt), params, self._limits)

    def _detail(self, options: abc.Mapping[str, Any] | None) -> Detail:
        own = options or {}
        unset = {"fps": None, "num_frames": None} if own.get("fps") or own.get("num_frames") else {}
        try:
            return ProcessorOptions.model_validate({**self._processor_options, **unset, **own}).detail
        except ValidationError as error:
            raise first_problem(error, "mm_processor_kwargs") from None

    def _check_images(self, images: abc.Sequence[ImageFile | ImageSource], params: SamplingParams) -> None:
        if images and not self._encoder:
            raise InvalidRequestError(images[0].field, "needs a vision model, with tp=1 and no language_model_only")
        for image in images:
            if image.kind not in self._tokenizer.placeholders:
                raise InvalidRequestError(image.field, "this model takes images, but no videos")
        if images and params.truncate_prompt_tokens:
            raise InvalidRequestError("truncate_prompt_tokens", "cannot go with images")

    def _place(self, result: Result, own: list[ImageFile], files: Files) -> tuple[PromptImage, ...]:
        """Put the tokens of a prompt's images into its result."""
        if not (own and self._encoder):
            return ()
        with self._lock:  # The first image loads the tower.
            result.prompt_token_ids, images = self._encoder.place(result.prompt_token_ids, own, files)
        return images

    def _plan(
        self,
        result: Result,
        params: SamplingParams,
        images: tuple[PromptImage, ...],
        conversation: Conversation | None = None,
        salt: str = "",
    ) -> dict[Sequence, Choice]:
        """Validate a request, give its result an empty completion for each choice, and return their sequences."""
        ids, tokenizer, limits = result.prompt_token_ids, self._tokenizer, self._limits
        place = "messages" if conversation else "prompt"
        limits = limit_positions(limits, len(ids), images, place)
        check_prompt(ids, params, limits, place)
        if params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(63))
        grammar = bundle(params.structured_outputs.to_lark()) if params.structured_outputs else ""
        bans = plan_bans(params, tokenizer, limits)
        if not (grammar or conversation):
            limits = replace(limits, eos_token_ids=tokenizer.completion_eos_token_ids)
        samplings = plan_choices(len(ids), params, limits, place, grammar, bans)
        # The caller parses calls and reasoning, so their markup stays even where it is special tokens.
        shown = self._dialect.markup_ids if conversation and (conversation.tools or self._dialect.reasons) else set()
        starts_text = bool(conversation and conversation.ending == "new turn" and not grammar)
        detokenizer = Detokenizer(tokenizer, params, bool(grammar), shown, starts_text, samplings[0].stop_token_ids)
        choices: dict[Sequence, Choice] = {}
        for sampling in samplings:
            first = next(iter(choices), None)  # It alone scores the prompt.
            forked = sampling._replace(prompt_logprobs=None) if first else sampling
            result.outputs.append(Completion(logprobs=None if params.logprobs is None else [], index=sampling.choice))
            sequence = Sequence(list(ids), len(ids), forked, salt, sibling=first, images=images)
            choices[sequence] = Choice(result, result.outputs[-1], detokenizer.twin())
        return choices

    def _complete(self, active: dict[Sequence, Choice], files: Files, progress: bool) -> None:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with self._lock, Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
            if not self._engine:
                raise EkidenError("this LLM has been shut down")
            if not (files and self._encoder):
                run_to_end(self._engine, active, bar, lambda: None)
                return
            with closing(ImageFeed(self._engine, self._encoder.runner, files)) as feed:
                run_to_end(self._engine, active, bar, feed.refill)


def _read_arguments(vllm_arguments: dict[str, Any], **arguments: Any) -> dict[str, Any]:
    """Join the arguments that have Ekiden's names with those that have vLLM's."""
    settings, defaults = translate(arguments).settings, EngineSettings()
    for name, value in vllm_arguments.items():
        translation = translate({name: value})
        for variable in translation.variables:
            raise StartupError(f"{name} is not supported: set {variable} before Python starts")
        for note in translation.notes:
            log.warning("%s", note)
        for setting, translated in translation.settings.items():
            if setting not in arguments:
                raise TypeError(f"LLM has no argument {name!r}")
            if settings[setting] not in (translated, getattr(defaults, setting, ""), None):
                raise StartupError(f"{name} and {setting} are one setting, and have different values")
            settings[setting] = translated
    return settings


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


def _read_ids(prompt: abc.Sequence[int]) -> list[int]:
    if not isinstance(prompt, bytes | bytearray):
        with suppress(TypeError):
            return list(map(index, prompt))
    raise InvalidRequestError("prompt", "must be text or a list of token ids")


def _read_dict(prompt: abc.Mapping[str, Any]) -> tuple[str | abc.Sequence[int], dict[str, Any]]:
    """Return the text or ids of one of vLLM's dict prompts, and all its fields. As there, ids win over text."""
    fields = {name: value for name, value in prompt.items() if value is not None}
    if unknown := fields.keys() - {
        "prompt",
        "prompt_token_ids",
        "cache_salt",
        "multi_modal_data",
        "mm_processor_kwargs",
    }:
        raise InvalidRequestError(str(unknown.pop()), "is not supported")
    if (given := fields.get("prompt_token_ids", fields.get("prompt"))) is None:
        raise InvalidRequestError("prompt", "a dict must have prompt or prompt_token_ids")
    if isinstance(fields.get("prompt_token_ids"), str):
        raise InvalidRequestError("prompt_token_ids", "must be a list of token ids")
    return given, fields


def _read_conversation(messages: object, options: dict[str, Any]) -> Conversation:
    try:
        return Chat.model_validate({"messages": messages, **options}).conversation()
    except ValidationError as error:
        raise first_problem(error) from None
