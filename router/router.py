"""What both gateways share: every request is checked, tokenised and admitted here."""

import hmac
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import EkidenError, InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.request import ModelLimits, check_room, parse_params, plan_choices
from ekiden.core.sampling import MAX_CHOICES
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.choice import Submission
from ekiden.router.encoders import Encoders
from ekiden.router.fleet import Fleet
from ekiden.router.generation import Generation
from ekiden.router.metrics import Metrics
from ekiden.router.prompts import Conversation, Prompt, Prompts

_BODY_BYTES = 16 * 2**20
_BODY_BYTES_WITH_IMAGES = 32 * 2**20
MAX_SEQUENCES = 4096
MAX_SALT_BYTES = 256


class UnknownModelError(InvalidRequestError):
    pass


class UnauthorizedError(EkidenError):
    pass


@dataclass(frozen=True)
class Request:
    model: str
    prompts: list[Prompt]
    sampling: Mapping[str, Any]  # The fields of `SamplingParams` that were given.
    cache_salt: str = ""
    max_tokens_field: str = "max_tokens"  # The name under which that was given, for errors.


class Router:
    def __init__(
        self, checkpoint: Checkpoint, fleet: Fleet, api_key: str | None = None, image_hosts: Collection[str] = ()
    ) -> None:
        self.model = checkpoint.name
        self.fleet = fleet
        self.tokenizer = Tokenizer(checkpoint)
        self.metrics = Metrics()
        self.metrics.sequences.set_function(lambda: sum(self._generations.values()))
        self.max_body_bytes = _BODY_BYTES_WITH_IMAGES if checkpoint.has_vision else _BODY_BYTES
        self._prompts = Prompts(self.tokenizer, Encoders(fleet.usable_encoders, self.metrics), image_hosts)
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
        try:
            async with AsyncExitStack() as held:
                yield await self._start(request, held)
        except EkidenError as error:
            self.metrics.count_error(error)
            raise

    def abort(self) -> None:
        for generation in self._generations:
            generation.fail(UnavailableError("the router is shutting down"))

    async def _start(self, request: Request, held: AsyncExitStack) -> Generation:
        if request.model and request.model != self.model:
            raise UnknownModelError("model", f"this server has only {self.model}")
        if len(request.cache_salt.encode(errors="replace")) > MAX_SALT_BYTES:
            raise InvalidRequestError("cache_salt", f"must be at most {MAX_SALT_BYTES} bytes")
        params = parse_params({**self._defaults, **request.sampling})
        sequences = params.n * len(request.prompts)
        if sequences > MAX_CHOICES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
        limits, arrival = self.limits(), time.monotonic()
        generation = held.enter_context(self._admit(sequences))
        planned = []

        def check_length(length: int) -> None:
            check_room(length, params, limits, "messages", request.max_tokens_field, whole=False)

        for prompt in request.prompts:
            opening = self._prompts.open(prompt, request.cache_salt, limits.max_model_len, check_length)
            ids, images = await held.enter_async_context(opening)
            prompt_field = "messages" if isinstance(prompt, Conversation) else "prompt"
            submission = Submission(ids, request.cache_salt, arrival, self.fleet.placement, self.metrics, images)
            planned.append((submission, plan_choices(ids, params, limits, prompt_field, request.max_tokens_field)))
        for submission, samplings in planned:
            texts = (Detokenizer(self.tokenizer, submission.prompt, params) for _ in samplings)
            generation.add_prompt(submission, list(zip(samplings, texts, strict=True)))
        self.metrics.requests.inc()
        return generation

    @contextmanager
    def _admit(self, sequences: int) -> Iterator[Generation]:
        if sum(self._generations.values()) + sequences > MAX_SEQUENCES:
            raise OverloadedError(f"this router already has its limit of {MAX_SEQUENCES} sequences")
        generation = Generation()
        self._generations[generation] = sequences
        try:
            yield generation
        finally:
            generation.cancel()
            del self._generations[generation]
            self.metrics.prompt_tokens.inc(generation.usage.prompt_tokens)
            self.metrics.cached_tokens.inc(generation.usage.cached_tokens)
            self.metrics.generated_tokens.inc(generation.usage.completion_tokens)
