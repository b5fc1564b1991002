"""The core behind the HTTP and gRPC gateways: every request is prepared, admitted and submitted here."""

import asyncio
import hashlib
import logging
import math
import os
import socket
import time
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from ekiden.core.errors import DeadlineError, EkidenError, InvalidRequestError, UnavailableError
from ekiden.core.images import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, limit_positions
from ekiden.core.request import ModelLimits
from ekiden.core.sampling import MAX_CHOICES, MAX_LOGPROBS
from ekiden.core.tracing import Tracer, about
from ekiden.protos.internal_pb2 import Trace
from ekiden.router.admission import Admission
from ekiden.router.chat.conversation import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.waiting import WORKER_WAIT_SECONDS
from ekiden.router.fork_server import ForkServer
from ekiden.router.gateways.auth import ApiKeys
from ekiden.router.inputs.body_limits import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_FILES, read_within_limit
from ekiden.router.inputs.encoders import Encoders
from ekiden.router.inputs.image_loader import ImageLoader
from ekiden.router.inputs.offload import HeldBody, Offload, Toolkit
from ekiden.router.inputs.preparer import Extra, PreparedPrompt, PreparedRequest, Preparer, Read
from ekiden.router.metrics import Metrics
from ekiden.router.options import RouterOptions
from ekiden.router.outputs.generation import Generation
from ekiden.router.outputs.grammar_compiler import GrammarCompiler
from ekiden.router.outputs.planner import OutputPlanner
from ekiden.router.provenance import Provenance
from ekiden.router.record import RequestRecord
from ekiden.router.recovery.quarantine import Quarantine
from ekiden.router.recovery.submission import Submission
from ekiden.router.throttle import Throttle
from ekiden.router.verify.gate import VerifyGate

log = logging.getLogger(__name__)

NOT_READY = "no decode worker is up, or the cluster is still starting"
_Result = TypeVar("_Result")
# Receives a request's body, and passes the size of each piece to its argument.
ReceiveBody = Callable[[Callable[[int], None]], Awaitable[bytes]]


class Router:
    """A gateway opens `track` for each call, and within it calls `prepare` and then `generate`."""

    def __init__(self, options: RouterOptions, fleet: Fleet) -> None:
        checkpoint = options.checkpoint
        self.model_names = names = options.served_model_names or (checkpoint.name,)
        self.model, self.fleet, self._options = names[0], fleet, options
        preparer = Preparer(checkpoint, names, options.chat_date)
        self.tokenizer = tokenizer = preparer.tokenizer
        if tokenizer.chat_template:
            log.info("rewrites for what the chat template would leave out: %s", preparer.dialect.rewrites or "none")
        self.metrics, self._tracer = Metrics(self.model), Tracer("router", f"{socket.gethostname()}-{os.getpid()}")
        self.admission, self._quarantine = Admission(options.max_queue, self.metrics), Quarantine(self.metrics)
        self.max_body_bytes = MAX_BODY_BYTES_WITH_FILES if checkpoint.has_vision else MAX_BODY_BYTES
        self.throttle, self.api_keys = Throttle(), ApiKeys(options.api_keys)
        self.verify_gate = VerifyGate(options.given_secret or "")
        self.has_garbage = False  # Whether the traceback of an error, which is in a cycle, may hold files.
        self._records: set[RequestRecord] = set()
        on_disk = checkpoint.on_disk()
        self.forks = ForkServer(
            lambda: partial(Toolkit.load, on_disk, names, options.chat_date, fleet.vocab_size, self._inputs_digest)
        )
        self._offload, self._grammars = Offload(preparer, self.forks), GrammarCompiler(self.forks)
        self._images = ImageLoader(tokenizer, Encoders(fleet), options.image_hosts, self.metrics)
        self._planner = OutputPlanner(tokenizer, preparer.dialect)
        self._inputs_digest = preparer.digest()

    @property
    def accepts_requests(self) -> bool:
        """Whether a decode worker is up, or was so recently that it may be restarting."""
        fleet = self.fleet
        return fleet.ready or (bool(fleet.max_model_len) and time.monotonic() - fleet.last_ready < WORKER_WAIT_SECONDS)

    def describe_limits(self) -> dict[str, Any]:
        """The limits that both gateways tell their clients. The first two are unknown until a worker has been up."""
        has_vision = self._options.checkpoint.has_vision
        return {
            "max_model_len": self.fleet.max_model_len or None,
            "vocab_size": self.fleet.vocab_size or None,
            "max_request_bytes": self.max_body_bytes,
            "max_choices": MAX_CHOICES,
            "max_logprobs": MAX_LOGPROBS,
            "max_messages": MAX_MESSAGES,
            "max_tools": MAX_TOOLS,
            "max_images": MAX_PARTS * has_vision,
            "max_image_bytes": MAX_IMAGE_BYTES * has_vision,
            "max_video_bytes": MAX_VIDEO_BYTES * ("video" in self.tokenizer.placeholders),
        }

    @contextmanager
    def track(self, route: str, trace: Trace) -> Iterator[RequestRecord]:
        """Give a call its span, and count and log how it ends."""
        with self._tracer.span("request", trace) as span:
            self._records.add(record := RequestRecord(route, span))
            try:
                try:
                    yield record
                except asyncio.CancelledError:
                    if record.interruption and (task := asyncio.current_task()) and not task.uncancel():
                        raise record.interruption from None
                    raise
            except EkidenError as error:
                self.has_garbage |= record.has_files
                self.metrics.count_error(error)
                record.log(error.cause, error)
                raise
            except BaseException as error:
                self.has_garbage |= record.has_files
                record.log("cancelled" if isinstance(error, asyncio.CancelledError) else "failed", None)
                raise
            else:
                record.log("ok", None)
            finally:
                self._records.remove(record)
                span.attributes |= record.counts

    def interrupt_all(self, error: EkidenError) -> None:
        for record in self._records:
            record.interrupt(error)

    async def prepare(
        self, read: Read[Extra], receive: ReceiveBody, record: RequestRecord
    ) -> tuple[PreparedRequest, Extra]:
        """Receive, validate and tokenize a request, and refuse it if it could not start now."""
        prepared, extra = await self._run(Preparer.prepare, read, receive, record)
        record.has_files = any(prompt.images for prompt in prepared.prompts)
        if not (self.accepts_requests or prepared.request.deadline):
            raise UnavailableError(NOT_READY)
        self.admission.check(prepared.sequences)
        return prepared, extra

    @asynccontextmanager
    async def generate(
        self, prepared: PreparedRequest, record: RequestRecord, tenant: str = ""
    ) -> AsyncIterator[Generation]:
        """Start a request. Leaving the `async with` frees whatever it still holds, on every worker.

        At the deadline it is left with a DeadlineError, whatever it waits for.
        """
        request, deadline = prepared.request, prepared.request.deadline
        timeout = asyncio.timeout(deadline and record.arrival + deadline - time.monotonic())
        try:
            async with timeout, AsyncExitStack() as stack:
                generation = Generation(prepared.sequences, self.throttle)
                stack.enter_context(self.admission.admit(generation, record))
                stack.callback(lambda: record.counts.update(generation.usage._asdict() if generation.choices else {}))
                patience = math.inf if deadline else WORKER_WAIT_SECONDS
                context = self._context(tenant, request.cache_salt, request.priority, patience, record)
                try:
                    await self._start(prepared, generation, context, stack)
                except InvalidRequestError as error:
                    raise request.rename(error) from None
                yield generation
        except TimeoutError:
            if not timeout.expired():
                raise
            raise DeadlineError(deadline or 0) from None

    async def tokenize(
        self, read: Read[Extra], receive: ReceiveBody, record: RequestRecord, tenant: str
    ) -> tuple["array[int]", Extra]:
        """Return the prompt tokens that a request would have. They may be more than the context holds."""
        prompt, extra = await self._run(Preparer.tokenize, read, receive, record)
        record.has_files = bool(prompt.images)
        with self.admission.queue():
            context = self._context(tenant, "", 0, WORKER_WAIT_SECONDS, record)
            self._note_rendering(prompt, context)
            async with self._images.open(prompt, context) as (ids, _):
                return ids, extra

    async def detokenize(self, read: Read[None], receive: ReceiveBody, record: RequestRecord) -> str:
        return (await self._run(Preparer.detokenize, read, receive, record))[0]

    async def _run(
        self, method: Callable[..., _Result], read: Read[Any], receive: ReceiveBody, record: RequestRecord
    ) -> _Result:
        """Receive a body, and give it to a method of `Preparer`. A full queue refuses before it costs anything."""
        self.admission.check()
        with ExitStack() as counted:
            add_bytes = counted.enter_context(self.admission.hold_body())
            with record.timing("read"):
                body = counted.enter_context(closing(HeldBody(await receive(add_bytes))))
            with self.admission.queue():
                work = partial(method, read=partial(read_within_limit, read), limits=self._limits())
                return await self._offload.run(work, body, counted, record)

    def _context(
        self, tenant: str, cache_salt: str, priority: int, patience: float, record: RequestRecord
    ) -> RequestContext:
        # Workers see only a digest, which no other pair of tenant and salt can produce.
        scope = hashlib.sha256(repr((tenant, cache_salt)).encode()).hexdigest()
        return RequestContext(scope, priority, patience, record, Provenance(self._inputs_digest))

    def _limits(self) -> ModelLimits:
        if not self.fleet.max_model_len:
            raise UnavailableError(NOT_READY)
        return ModelLimits(self.fleet.vocab_size, self.fleet.max_model_len, self.tokenizer.eos_token_ids)

    def _note_rendering(self, prompt: PreparedPrompt, context: RequestContext) -> None:
        for fact in prompt.facts:
            context.provenance.record(fact)
        if prompt.is_fallback:
            self.metrics.template_fallbacks.inc()
            problem = "the chat template could carry a conversation only as text from the user and the assistant"
            log.warning(problem, extra=about(context.span.trace))

    async def _start(
        self, prepared: PreparedRequest, generation: Generation, context: RequestContext, stack: AsyncExitStack
    ) -> None:
        """Compile the grammar, measure the images, and submit each prompt. `stack` takes what must be released."""
        limits, planned, grammar = self._limits(), [], ""
        if job := prepared.grammar_job:
            field = "structured_outputs" if prepared.is_structured else "tools"
            grammar = await self._grammars.compile(job, field, context.cache_salt, context.record)
        for prompt in prepared.prompts:
            self._note_rendering(prompt, context)
            ids, images = await stack.enter_async_context(self._images.open(prompt, context))
            own_limits = limit_positions(limits, len(ids), images.placed, "messages") if images else limits
            choices = self._planner.plan(prepared, prompt, ids, grammar, own_limits)
            submission = Submission(ids, images, context, self.fleet, self._quarantine, self.metrics, self.throttle)
            planned.append((submission, choices))
            if len(prepared.prompts) > 1:
                await self.throttle.turn()
        for submission, choices in planned:
            await generation.add_prompt(submission, choices)
        self.metrics.requests.inc()
