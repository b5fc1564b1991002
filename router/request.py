"""The one request type into which every gateway translates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import MODELS_DETAIL, Detail
from ekiden.router.chat.conversation import Conversation

LONGEST_DEADLINE = 7 * 24 * 3600
Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Request:
    model: str
    prompts: list[Prompt]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # The fields of `SamplingParams` that were given.
    cache_salt: str = ""
    places: Mapping[str, str] = field(default_factory=dict)  # Where the client gave a field, if under another name.
    priority: int = 0
    deadline: float | None = None  # Seconds from its arrival.
    echo: bool = False
    prompt_logprobs: int | None = None
    add_special_tokens: bool = True
    reasoning_budget: int | None = None  # Tokens after which the reasoning is closed.
    detail: Detail = MODELS_DETAIL

    @property
    def only_echo(self) -> bool:
        return (self.echo or self.prompt_logprobs is not None) and self.sampling.get("max_tokens") == 0

    def rename(self, error: InvalidRequestError) -> InvalidRequestError:
        """Return the error with its field named as the client gave it."""
        name = error.field.partition(".")[0]
        return error.renamed(self.places[name]) if name in self.places else error
