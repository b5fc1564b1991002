"""Sampling parameters, and the logprobs that come back with each token."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from ekiden.core.constraints import Structure
from ekiden.core.unsupported import EMPTY, FALSE, NULL, Unsupported, refuse_unsupported
from ekiden.protos.internal_pb2 import Outputs

MAX_ALLOWED_TOKENS = 2**18
MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 256, 32
MAX_BIASES = 1024
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 64
NO_PENALTIES = 1, 0, 0  # Repetition, presence, frequency.

FinishReason = Literal["stop", "length"]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_ABSENT = BeforeValidator(lambda values: () if values is None else values)
_UNSUPPORTED_IN_STRUCTURE: Unsupported = {
    "disable_additional_properties": FALSE,
    "structural_tag": EMPTY,
    "whitespace_pattern": NULL,
}


def _as_stop_list(stop: object) -> object:
    if isinstance(stop, str):
        return (stop,) if stop else ()
    return () if stop is None else stop


def _limit_biases(biases: object) -> object:
    """Refuse too many biases before each is validated, which would take long."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"must have at most {MAX_BIASES} tokens")
    return biases


def _refuse_empty(tokens: object) -> object:
    """Refuse an empty list, which would else allow every token."""
    if isinstance(tokens, list | set) and not tokens:
        raise ValueError("must have a token, or be left out")
    return () if tokens is None else tokens


_SOME = BeforeValidator(_refuse_empty)


def _refuse_unsupported_structure(structure: object) -> object:
    if isinstance(structure, dict):
        refuse_unsupported(structure, _UNSUPPORTED_IN_STRUCTURE)
    return structure


@dataclass(frozen=True, kw_only=True, config=ConfigDict(allow_inf_nan=False, extra="forbid"))
class SamplingParams:
    """A request's sampling parameters. docs/api.md describes each field."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = 16
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    stop: Annotated[tuple[_StopString, ...], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_as_stop_list)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Field(max_length=MAX_STOP_TOKENS), _ABSENT] = ()
    ignore_eos: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    logit_bias: Annotated[dict[int, _Bias], BeforeValidator(_limit_biases)] | None = None
    allowed_token_ids: Annotated[tuple[int, ...], Field(max_length=MAX_ALLOWED_TOKENS, fail_fast=True), _SOME] = ()
    bad_words: Annotated[tuple[_StopString, ...], Field(max_length=MAX_BAD_WORDS), _ABSENT] = ()
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    structured_outputs: Annotated[Structure | None, BeforeValidator(_refuse_unsupported_structure)] = None


class Bans(NamedTuple):
    """The tokens that an answer may not have."""

    bitmask: str  # In hexadecimal, a bit for each token of the vocabulary. It is set if the token is allowed.
    bad_words: tuple[tuple[int, ...], ...] = ()  # The last token of each may not follow its others.


class Sampling(NamedTuple):
    """The sampling parameters of one choice, as a worker gets them: validated, and with no default left open."""

    max_tokens: int
    seed: int = 0
    choice: int = 0
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str = ""
    bans: Bans | None = None

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @property
    def tokens_that_read_history(self) -> float:
        """How many of an answer's first tokens are drawn with options that depend on the tokens before them."""
        if self.penalties != NO_PENALTIES or self.bans or self.grammar:
            return math.inf
        return self.min_tokens if self.stop_token_ids else 0


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities, before temperature and penalties."""

    logprob: float
    top: dict[int, float]  # By token id, likeliest first.

    @classmethod
    def from_bytes(cls, packed: bytes) -> "TokenLogprobs":
        entry = Outputs.Logprobs.FromString(packed)
        return cls(entry.logprob, dict(zip(entry.top_ids, entry.top_logprobs, strict=True)))

    def to_bytes(self) -> bytes:
        entry = Outputs.Logprobs(logprob=self.logprob, top_ids=self.top.keys(), top_logprobs=self.top.values())
        return entry.SerializeToString()
