"""Validates a request against the model. This is the only place that does, and workers trust its result."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ekiden.core.errors import ContextLengthError, InvalidRequestError
from ekiden.core.sampling import MAX_STOP_TOKENS, Bans, Sampling, SamplingParams

# Below this, dividing by the temperature overflows, and sampling is greedy in all but name.
_MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class ModelLimits:
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]


def first_problem(error: ValidationError, *place: str) -> InvalidRequestError:
    """Convert pydantic's first error to ours. A validator may name a field within its object by raising ours."""
    problem = error.errors(include_input=False)[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequestError):
        return InvalidRequestError(".".join(map(str, (*place, *problem["loc"], cause.field))), cause.problem)
    return InvalidRequestError(
        ".".join(map(str, (*place, *problem["loc"]))) or "body", problem["msg"].replace("valid tuple", "valid list")
    )


def parse_params(fields: Mapping[str, Any]) -> SamplingParams:
    try:
        return SamplingParams(**fields)
    except ValidationError as error:
        raise first_problem(error) from None


def check_prompt(
    prompt: Sequence[int], params: SamplingParams, limits: ModelLimits, prompt_field: str = "prompt"
) -> None:
    if not prompt:
        raise InvalidRequestError(prompt_field, "must hold at least one token")
    check_room(len(prompt), params, limits, prompt_field)
    check_ids(prompt_field, prompt, limits.vocab_size)


def plan_choices(
    prompt_length: int,
    params: SamplingParams,
    limits: ModelLimits,
    prompt_field: str = "prompt",
    grammar: str = "",
    bans: Bans | None = None,
) -> list[Sampling]:
    """Validate the parameters, and return a `Sampling` for each choice. Draws a seed if none was given."""
    max_tokens = check_room(prompt_length, params, limits, prompt_field)
    check_ids("stop_token_ids", params.stop_token_ids, limits.vocab_size)
    check_ids("logit_bias", list(params.logit_bias or ()), limits.vocab_size)
    if grammar and (params.min_tokens or params.ignore_eos):
        raise InvalidRequestError(
            "min_tokens" if params.min_tokens else "ignore_eos", "cannot go with a grammar, which says where to end"
        )
    if params.min_tokens > max_tokens:
        raise InvalidRequestError("min_tokens", f"must not exceed max_tokens, which is {max_tokens}")
    # A checkpoint may name EOS tokens that its model does not have.
    eos_ids = (id_ for id_ in limits.eos_token_ids if 0 <= id_ < limits.vocab_size and not params.ignore_eos)
    stop_ids = {*params.stop_token_ids, *eos_ids}
    if len(stop_ids) > MAX_STOP_TOKENS:
        raise InvalidRequestError("stop_token_ids", f"at most {MAX_STOP_TOKENS}, with the model's end tokens")

    greedy = params.temperature < _MIN_TEMPERATURE or params.top_k == 1 or params.top_p == 0
    sampling = Sampling(
        max_tokens=max_tokens,
        seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
        min_tokens=params.min_tokens,
        temperature=0.0 if greedy else params.temperature,
        top_k=params.top_k if 0 < params.top_k < limits.vocab_size else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        stop_token_ids=tuple(sorted(stop_ids)),
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        logit_bias=tuple((params.logit_bias or {}).items()),
        grammar=grammar,
        bans=bans,
    )
    return [sampling._replace(choice=choice) for choice in range(params.n)]


def check_room(
    length: int,
    params: SamplingParams,
    limits: ModelLimits,
    prompt_field: str,
    whole: bool = True,
) -> int:
    """Check that prompt and answer fit the context length, and return how many tokens to generate.

    A prompt whose images have yet to be measured is not `whole`.
    """
    room = limits.max_model_len - length
    if room < 1:
        raise ContextLengthError(prompt_field, limits.max_model_len, length, whole=whole)
    if params.max_tokens and params.max_tokens > room:
        raise ContextLengthError("max_tokens", limits.max_model_len, length, params.max_tokens, whole)
    return params.max_tokens or room


def check_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidRequestError(field, f"token id {extreme} is outside the vocabulary of {vocab_size}")
