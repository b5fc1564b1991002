"""What both gateways share: every request is checked, tokenised and admitted here."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError, InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.request import ModelLimits, parse_params, plan_choices
from ekiden.core.sampling import MAX_CHOICES
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.choice import Submission
from ekiden.router.fleet import Fleet
from ekiden.router.generation import Generation
from ekiden.router.metrics import Metrics

MAX_BODY_BYTES = 16 * 2**20
MAX_SEQUENCES = 4096
MAX_SALT_BYTES = 256
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class UnknownModelError(InvalidRequestError):
    pass


class UnauthorizedError(EkidenError):
    pass


@dataclass(frozen=True)
class Conversation:
    messages: list[tuple[str, str]]  # Role and content.
    template_variables: Mapping[str, Any] = field(default_factory=dict)


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Request:
    model: str
    prompts: list[Prompt]
    sampling: Mapping[str, Any]  # The fields of `SamplingParams` that were given.
    cache_salt: str = ""


class Router:
    def __init__(self, checkpoint: Checkpoint, fleet: Fleet, api_key: str | None = None) -> None:
        self.model = checkpoint.name
        self.fleet = fleet
        self.tokenizer = Tokenizer(checkpoint)
        self.metrics = Metrics()
        self.metrics.sequences.set_function(lambda: sum(self._generations.values()))
        self._defaults = checkpoint.sampling_defaults
        self._api_key = api_key
        self._generations: dict[Generation, int] = {}  # With their counts of choices.

    def authorize(self, header: str) -> None:
        scheme, _, key = header.partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self._api_key.encode())
        ):
            raise UnauthorizedError("send the API key in the header 'Authorization: Bearer KEY'")

    def limits(self) -> ModelLimits:
        if not self.fleet.ready:
            raise UnavailableError("no decode worker is up, or the cluster is still starting")
        statuses = [worker.status for worker in self.fleet.usable]
        longest = min(status.max_model_len for status in statuses)
        return ModelLimits(statuses[0].vocab_size, longest, self.tokenizer.eos_token_ids)

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Leaving the `async with` frees whatever the request still holds, on every worker."""
        if request.model and request.model != self.model:
            raise UnknownModelError("model", f"this server has only {self.model}")
        if len(request.cache_salt.encode(errors="replace")) > MAX_SALT_BYTES:
            raise InvalidRequestError("cache_salt", f"must be at most {MAX_SALT_BYTES} bytes")
        params = parse_params({**self._defaults, **request.sampling})
        sequences = params.n * len(request.prompts)
        if sequences > MAX_CHOICES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
        limits, arrival = self.limits(), time.monotonic()
        if sum(self._generations.values()) + sequences > MAX_SEQUENCES:
            raise OverloadedError(f"this router already has its limit of {MAX_SEQUENCES} sequences")

        generation = Generation()
        self._generations[generation] = sequences
        try:
            planned = []
            for prompt in request.prompts:
                ids = prompt if isinstance(prompt, list) else await asyncio.to_thread(self._encode, prompt, limits)
                prompt_field = "messages" if isinstance(prompt, Conversation) else "prompt"
                planned.append((ids, plan_choices(ids, params, limits, prompt_field)))
            for ids, samplings in planned:
                submission = Submission(ids, request.cache_salt, arrival, self.fleet.placement, self.metrics)
                generation.add_prompt(
                    submission, [(own, Detokenizer(self.tokenizer, ids, params)) for own in samplings]
                )
            self.metrics.requests.inc()
            yield generation
        finally:
            generation.cancel()
            del self._generations[generation]
            self.metrics.prompt_tokens.inc(generation.usage.prompt_tokens)
            self.metrics.generated_tokens.inc(generation.usage.completion_tokens)

    def abort(self) -> None:
        for generation in self._generations:
            generation.fail(UnavailableError("the router is shutting down"))

    def _encode(self, prompt: str | Conversation, limits: ModelLimits) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, limits.max_model_len)
        for index, (role, _) in enumerate(prompt.messages):
            if role not in _ROLES:
                raise InvalidRequestError(f"messages.{index}.role", f"must be one of {', '.join(_ROLES)}")
        messages = [{"role": _ROLES[role], "content": content} for role, content in prompt.messages]
        return self.tokenizer.encode_chat(messages, limits.max_model_len, prompt.template_variables)
