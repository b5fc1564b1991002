"""The core behind the HTTP and gRPC gateways: every request is checked, tokenised and admitted here."""

import asyncio
import hashlib
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import llguidance

from ekiden.core.errors import DeadlineError, EkidenError, InvalidRequestError, UnavailableError
from ekiden.core.request import ModelLimits, check_ids, check_room, parse_params
from ekiden.core.sampling import MAX_CHOICES, MAX_LOGPROBS
from ekiden.core.tokenizer import Tokenizer
from ekiden.core.tracing import Span, Tracer, read_trace
from ekiden.protos.internal_pb2 import Trace
from ekiden.router.admission import Admission
from ekiden.router.chat.conversation import Conversation
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.waiting import WORKER_WAIT_SECONDS
from ekiden.router.gateways.auth import ApiKeys
from ekiden.router.inputs.encoders import Encoders
from ekiden.router.inputs.processor import InputProcessor
from ekiden.router.metrics import Metrics
from ekiden.router.options import RouterOptions
from ekiden.router.outputs.generation import Generation
from ekiden.router.outputs.grammar_compiler import GrammarCompiler
from ekiden.router.outputs.planner import OutputPlanner
from ekiden.router.provenance import Provenance
from ekiden.router.recovery.choice import Submission
from ekiden.router.recovery.quarantine import Quarantine
from ekiden.router.request import Request

_BODY_BYTES = 16 * 2**20
_BODY_BYTES_WITH_IMAGES = 32 * 2**20
MAX_SALT_BYTES = 256
MAX_PROMPT_LOGPROBS = 2**19
NOT_READY = "no decode worker is up, or the cluster is still starting"
# Raise it with any change to the prompt or the grammar that a request becomes.
_PROMPTS_VERSION = 2


class UnknownModelError(InvalidRequestError):
    def __init__(self, served: str) -> None:
        super().__init__("model", f"this server has only {served}")


class Router:
    def __init__(self, options: RouterOptions, fleet: Fleet) -> None:
        checkpoint = options.checkpoint
        self.model = options.served_model_name or checkpoint.name
        self.fleet = fleet
        self.tokenizer = Tokenizer(checkpoint)
        self.metrics, self._tracer = Metrics(), Tracer("router", f"{socket.gethostname()}-{os.getpid()}")
        self.admission, self._quarantine = Admission(options.max_queue, self.metrics), Quarantine(self.metrics)
        self.max_body_bytes = _BODY_BYTES_WITH_IMAGES if checkpoint.has_vision else _BODY_BYTES
        self.grammars = GrammarCompiler(str(checkpoint.folder.absolute()))
        self._input_processor = InputProcessor(
            self.tokenizer,
            Encoders(fleet, self._quarantine, self.metrics),
            options.image_hosts,
            options.chat_date,
            self.metrics,
        )
        self._output_planner = OutputPlanner(self.tokenizer, self._input_processor.dialect, self.grammars)
        self._defaults, self.api_keys = checkpoint.sampling_defaults, ApiKeys(options.api_keys)
        tokenizer = self.tokenizer
        inputs = (
            tokenizer.to_json(), tokenizer.chat_template, tokenizer.template.special_tokens, tokenizer.eos_token_ids,
            tokenizer.completion_eos_token_ids, self._defaults, llguidance.__version__,
        )  # fmt: skip
        self._inputs_digest = hashlib.sha256(repr((_PROMPTS_VERSION, inputs)).encode()).hexdigest()

    @property
    def accepts_requests(self) -> bool:
        """Whether a decode worker is up, or was so recently that it may be restarting."""
        fleet = self.fleet
        return fleet.ready or (bool(fleet.max_model_len) and time.monotonic() - fleet.last_ready < WORKER_WAIT_SECONDS)

    @asynccontextmanager
    async def generate(
        self, request: Request, trace: Trace | None = None, tenant: str = ""
    ) -> AsyncIterator[Generation]:
        """Start a request. Leaving the `async with` frees whatever it still holds, on every worker."""
        loop, deadline_error = (
            asyncio.get_running_loop(),
            DeadlineError(f"the deadline of {request.deadline or 0:g} s has passed"),
        )
        due = None if request.deadline is None else loop.time() + request.deadline
        try:
            async with AsyncExitStack() as stack:
                span = stack.enter_context(self._tracer.span("request", trace or read_trace({})))
                patience = math.inf if request.deadline else WORKER_WAIT_SECONDS
                context = self._context(tenant, request.cache_salt, request.priority, patience, span)
                try:
                    async with asyncio.timeout_at(due):
                        generation = await self._start(request, context, stack)
                except TimeoutError:
                    raise deadline_error from None
                except InvalidRequestError as error:
                    raise request.rename(error) from None
                if due:
                    stack.callback(loop.call_at(due, generation.fail, deadline_error).cancel)
                stack.callback(lambda: span.attributes.update(generation.usage._asdict()))
                yield generation
        except EkidenError as error:
            self.metrics.count_error(error)
            raise

    async def tokenize(
        self, model: str, prompt: str | Conversation, add_special_tokens: bool = True, tenant: str = ""
    ) -> list[int]:
        """Return the prompt tokens that a request would have. They may be more than the context holds."""
        max_model_len = self._limits(model).max_model_len
        with self.admission.admit(1):
            if isinstance(prompt, str):
                return await asyncio.to_thread(self.tokenizer.encode, prompt, max_model_len, add_special_tokens)
            context = self._context(tenant, "", 0, WORKER_WAIT_SECONDS, Span(read_trace({})))
            async with self._input_processor.open(prompt, context, max_model_len, lambda length: None) as (ids, _):
                return ids

    async def detokenize(self, model: str, tokens: Sequence[int]) -> str:
        limits = self._limits(model)
        if len(tokens) > limits.max_model_len:
            raise InvalidRequestError("tokens", f"must be at most {limits.max_model_len}")
        check_ids("tokens", tokens, limits.vocab_size)
        return await asyncio.to_thread(self.tokenizer.decode, tokens)

    def _context(self, tenant: str, cache_salt: str, priority: int, patience: float, span: Span) -> RequestContext:
        # Workers see only a digest, which no other pair of tenant and salt can produce.
        scope = hashlib.sha256(repr((tenant, cache_salt)).encode()).hexdigest()
        return RequestContext(scope, time.monotonic(), priority, patience, span, Provenance(self._inputs_digest))

    def _limits(self, model: str) -> ModelLimits:
        if model and model != self.model:
            raise UnknownModelError(self.model)
        if not self.fleet.max_model_len:
            raise UnavailableError(NOT_READY)
        return ModelLimits(self.fleet.vocab_size, self.fleet.max_model_len, self.tokenizer.eos_token_ids)

    async def _start(self, request: Request, context: RequestContext, stack: AsyncExitStack) -> Generation:
        """Validate and admit the request, prepare its prompts, and submit them. `stack` takes what must be released."""
        if len(request.cache_salt.encode(errors="replace")) > MAX_SALT_BYTES:
            raise InvalidRequestError("cache_salt", f"must be at most {MAX_SALT_BYTES} bytes")
        # An answer to a conversation ends by itself.
        defaults = self._defaults | ({"max_tokens": None} if isinstance(request.prompts[0], Conversation) else {})
        params = parse_params({**defaults, **request.sampling, **({"max_tokens": 1} if request.only_echo else {})})
        sequences, limits = params.n * len(request.prompts), self._limits(request.model)
        if sequences > MAX_CHOICES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
        if not (self.accepts_requests or request.deadline):
            raise UnavailableError(NOT_READY)
        generation = stack.enter_context(self.admission.admit(sequences))
        planned = []

        def check_length(length: int) -> None:
            check_room(length, params, limits, "messages", whole=False)

        for prompt in request.prompts:
            if request.prompt_logprobs is not None and isinstance(prompt, Conversation) and prompt.images:
                raise InvalidRequestError("prompt_logprobs", "cannot go with images")
            opening = self._input_processor.open(
                prompt, context, limits.max_model_len, check_length, request.add_special_tokens
            )
            ids, images = await stack.enter_async_context(opening)
            submission = Submission(ids, images, context, self.fleet, self._quarantine, self.metrics)
            planned.append(
                (submission, await self._output_planner.plan(request, prompt, ids, params, limits, context.cache_salt))
            )
        if (num_top_logprobs := request.prompt_logprobs) is not None:
            entries = sum(len(submission.prompt) for submission, _ in planned) * params.n * (1 + num_top_logprobs)
            if num_top_logprobs > MAX_LOGPROBS or entries > MAX_PROMPT_LOGPROBS:
                limit = f"{MAX_LOGPROBS} for a token, and {MAX_PROMPT_LOGPROBS} in all"
                raise InvalidRequestError("prompt_logprobs", f"must be at most {limit}")
        for submission, choices in planned:
            generation.add_prompt(submission, choices)
        self.metrics.requests.inc()
        return generation
