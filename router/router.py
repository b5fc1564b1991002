"""What both gateways share: every request is checked, tokenised and admitted here."""

import asyncio
import hmac
import math
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import DeadlineError, EkidenError, InvalidRequestError, UnavailableError
from ekiden.core.request import ModelLimits, check_room, parse_params, plan_choices
from ekiden.core.sampling import MAX_CHOICES
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.admission import Admission
from ekiden.router.choice import Submission
from ekiden.router.encoders import Encoders
from ekiden.router.fleet import Fleet
from ekiden.router.generation import Generation
from ekiden.router.metrics import Metrics
from ekiden.router.options import DEFAULT_QUEUE
from ekiden.router.prompts import Conversation, Prompt, Prompts
from ekiden.router.trials import Trials
from ekiden.router.waiting import WORKER_WAIT_SECONDS

_BODY_BYTES = 16 * 2**20
_BODY_BYTES_WITH_IMAGES = 32 * 2**20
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
    priority: int = 0
    deadline: float | None = None  # Seconds from now.


class Router:
    def __init__(
        self,
        checkpoint: Checkpoint,
        fleet: Fleet,
        api_key: str | None = None,
        image_hosts: Collection[str] = (),
        max_queue: int = DEFAULT_QUEUE,
    ) -> None:
        self.model = checkpoint.name
        self.fleet = fleet
        self.tokenizer = Tokenizer(checkpoint)
        self.metrics = Metrics()
        self.admission, self._trials = Admission(max_queue, self.metrics), Trials(self.metrics)
        self.max_body_bytes = _BODY_BYTES_WITH_IMAGES if checkpoint.has_vision else _BODY_BYTES
        self._prompts = Prompts(self.tokenizer, Encoders(fleet, self.metrics), image_hosts)
        self._defaults = checkpoint.sampling_defaults
        self._api_key = api_key

    def authorize(self, header: str) -> None:
        scheme, _, key = header.partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self._api_key.encode())
        ):
            raise UnauthorizedError("send the API key in the header 'Authorization: Bearer KEY'")

    @property
    def accepts_requests(self) -> bool:
        """Also for a while without a decode worker, which may be restarting."""
        fleet = self.fleet
        return fleet.ready or (bool(fleet.max_model_len) and time.monotonic() - fleet.last_ready < WORKER_WAIT_SECONDS)

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Leaving the `async with` frees whatever the request still holds, on every worker."""
        clock, late = (
            asyncio.get_running_loop(),
            DeadlineError(f"the deadline of {request.deadline or 0:g} s has passed"),
        )
        due = None if request.deadline is None else clock.time() + request.deadline
        try:
            async with AsyncExitStack() as held:
                try:
                    async with asyncio.timeout_at(due):
                        generation = await self._start(request, held)
                except TimeoutError:
                    raise late from None
                if due:
                    held.callback(clock.call_at(due, generation.fail, late).cancel)
                yield generation
        except EkidenError as error:
            self.metrics.count_error(error)
            raise

    async def _start(self, request: Request, held: AsyncExitStack) -> Generation:
        if request.model and request.model != self.model:
            raise UnknownModelError("model", f"this server has only {self.model}")
        if len(request.cache_salt.encode(errors="replace")) > MAX_SALT_BYTES:
            raise InvalidRequestError("cache_salt", f"must be at most {MAX_SALT_BYTES} bytes")
        params = parse_params({**self._defaults, **request.sampling})
        sequences = params.n * len(request.prompts)
        if sequences > MAX_CHOICES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
        if not (self.accepts_requests or (request.deadline and self.fleet.max_model_len)):
            raise UnavailableError("no decode worker is up, or the cluster is still starting")
        limits = ModelLimits(self.fleet.vocab_size, self.fleet.max_model_len, self.tokenizer.eos_token_ids)
        arrival, patience = time.monotonic(), math.inf if request.deadline else WORKER_WAIT_SECONDS
        generation = held.enter_context(self.admission.admit(sequences))
        planned = []

        def check_length(length: int) -> None:
            check_room(length, params, limits, "messages", request.max_tokens_field, whole=False)

        for prompt in request.prompts:
            opening = self._prompts.open(prompt, request.cache_salt, limits.max_model_len, check_length, patience)
            ids, images = await held.enter_async_context(opening)
            prompt_field = "messages" if isinstance(prompt, Conversation) else "prompt"
            submission = Submission(
                ids, images, request.cache_salt, arrival, request.priority, patience, self.fleet, self._trials,
                self.metrics,
            )  # fmt: skip
            planned.append((submission, plan_choices(ids, params, limits, prompt_field, request.max_tokens_field)))
        for submission, samplings in planned:
            texts = (Detokenizer(self.tokenizer, submission.prompt, params) for _ in samplings)
            generation.add_prompt(submission, list(zip(samplings, texts, strict=True)))
        self.metrics.requests.inc()
        return generation
