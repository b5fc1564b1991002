"""All of a request's work that grows with its size: parsing, validating, rendering and tokenizing.

None of it runs on the event loop. What comes back is flat, so that it takes no time to receive, collect or free.
"""

import hashlib
import pickle
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple, TypeVar

import llguidance

from ekiden.core.bans import plan_bans
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.detokenizer import TextDecoder
from ekiden.core.errors import InvalidRequestError, UnknownModelError
from ekiden.core.request import ModelLimits, check_ids, check_prompt, check_room, parse_params
from ekiden.core.sampling import MAX_CHOICES, MAX_LOGPROBS, Bans, SamplingParams
from ekiden.core.tokenizer import Tokenizer
from ekiden.core.truncation import most_to_encode, truncate
from ekiden.router.chat.conversation import Conversation
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.splitter import Expectation
from ekiden.router.inputs.image_files import ImageSource, decode_inline
from ekiden.router.request import Prompt, Request

# Raise it with any change to the prompt or the grammar that a request becomes.
_PROMPTS_VERSION = 7
MAX_SALT_BYTES = 256
MAX_PROMPT_LOGPROBS = 2**19
_PROMPT_END_TOKENS = 16  # Tokens in which a template may have begun the model's reasoning.
Extra = TypeVar("Extra")
# A gateway's translation of a body. Beside the request, it gives what the gateway needs for the reply.
Read = Callable[[bytes], tuple[Request, Extra]]


class EchoText(NamedTuple):
    text: str
    offsets: "array[int]"  # With logprobs, the character in which each token starts,
    firsts: bytes  # and whether it starts a text, and so has lost SentencePiece's leading space.


@dataclass
class PreparedPrompt:
    ids: "array[int]"  # With one for each image.
    is_conversation: bool
    images: list[ImageSource]
    facts: list[str]  # What else shapes it, for `system_fingerprint`.
    is_fallback: bool  # Whether the chat template could carry it only as plain text.
    starts_text: bool = False  # Whether the answer is a text of its own, of which SentencePiece drops the first space.
    expected: Expectation | None = None
    echo: EchoText | None = None
    may_reason: bool = True
    is_truncated: bool = False


@dataclass(frozen=True)
class PreparedRequest:
    request: Request  # Without its prompts and sampling parameters.
    prompts: list[PreparedPrompt]
    params: SamplingParams  # Without its structured output and bans.
    bans: Bans | None
    grammar_job: bytes  # For `grammar_compiler.py`, if it has a grammar.
    is_structured: bool
    only_echo: bool

    @property
    def sequences(self) -> int:
        return self.params.n * len(self.prompts)


def check_scores(tokens: int, top: int) -> None:
    if top > MAX_LOGPROBS or tokens * (1 + top) > MAX_PROMPT_LOGPROBS:
        limit = f"{MAX_LOGPROBS} for a token, and {MAX_PROMPT_LOGPROBS} in all"
        raise InvalidRequestError("prompt_logprobs", f"must be at most {limit}")


class Preparer:
    """Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, names: tuple[str, ...], chat_date: date | None) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        self.tokenizer.prepare_for_chat()
        self.dialect = Dialect(self.tokenizer)
        self._names, self._chat_date, self._defaults = names, chat_date, checkpoint.sampling_defaults

    def digest(self) -> str:
        """Hash all that shapes what a request becomes."""
        tokenizer = self.tokenizer
        inputs = (
            tokenizer.to_json(), tokenizer.chat_template, tokenizer.template.special_tokens, tokenizer.eos_token_ids,
            tokenizer.completion_eos_token_ids, self._defaults, llguidance.__version__,
        )  # fmt: skip
        return hashlib.sha256(repr((_PROMPTS_VERSION, inputs)).encode()).hexdigest()

    def prepare(self, raw: bytes, read: Read[Extra], limits: ModelLimits) -> tuple[PreparedRequest, Extra]:
        """Prepare a request to generate."""
        request, extra = read(raw)
        self._check_model(request.model)
        try:
            return self._prepare(request, limits), extra
        except InvalidRequestError as error:
            raise request.rename(error) from None

    def tokenize(self, raw: bytes, read: Read[Extra], limits: ModelLimits) -> tuple[PreparedPrompt, Extra]:
        """Give the tokens of a request's prompt. They may be more than the context holds."""
        request, extra = read(raw)
        self._check_model(request.model)
        sizes = {name: request.sampling.get(name) for name in ("truncate_prompt_tokens", "max_tokens")}
        params = parse_params(sizes if sizes["truncate_prompt_tokens"] else {})
        return self._tokenize(request.prompts[0], request, params, limits), extra

    def detokenize(self, raw: bytes, read: Read[Extra], limits: ModelLimits) -> tuple[str, Extra]:
        request, extra = read(raw)
        self._check_model(request.model)
        (tokens,) = request.prompts
        assert isinstance(tokens, list)
        if len(tokens) > limits.max_model_len:
            raise InvalidRequestError("tokens", f"must be at most {limits.max_model_len}")
        check_ids("tokens", tokens, limits.vocab_size)
        return self.tokenizer.decode(tokens), extra

    def _check_model(self, model: str) -> None:
        if model and model not in self._names:
            raise UnknownModelError(self._names)

    def _prepare(self, request: Request, limits: ModelLimits) -> PreparedRequest:
        if len(request.cache_salt.encode(errors="replace")) > MAX_SALT_BYTES:
            raise InvalidRequestError("cache_salt", f"must be at most {MAX_SALT_BYTES} bytes")
        # An answer to a conversation ends by itself.
        defaults = self._defaults | ({"max_tokens": None} if isinstance(request.prompts[0], Conversation) else {})
        params = parse_params({**defaults, **request.sampling, **({"max_tokens": 1} if request.only_echo else {})})
        if params.n * len(request.prompts) > MAX_CHOICES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
        prompts = [self._prepare_prompt(prompt, request, params, limits) for prompt in request.prompts]
        if (top := request.prompt_logprobs) is not None:
            check_scores(sum(len(prompt.ids) for prompt in prompts) * params.n, top)
        # Only raw prompts come several at once, and those have no expectation.
        structure, expected, job = params.structured_outputs, prompts[0].expected, b""
        if structure or (expected and expected.constrained):
            job = pickle.dumps((structure.pack() if structure else "", expected))
        bans = plan_bans(params, self.tokenizer, limits)
        if structure or bans:
            params = replace(params, structured_outputs=None, allowed_token_ids=(), bad_words=())
        slim = replace(request, prompts=[], sampling={})
        return PreparedRequest(slim, prompts, params, bans, job, structure is not None, request.only_echo)

    def _prepare_prompt(
        self, prompt: Prompt, request: Request, params: SamplingParams, limits: ModelLimits
    ) -> PreparedPrompt:
        if isinstance(prompt, list):  # Before it becomes an array, which cannot hold every integer.
            check_prompt(prompt := truncate(prompt, params, limits), params, limits)
        prepared, structured = self._tokenize(prompt, request, params, limits), params.structured_outputs is not None
        if prepared.images:
            check_room(len(prepared.ids), params, limits, "messages", whole=False)
        if not isinstance(prompt, list):
            check_prompt(prepared.ids, params, limits, "messages" if prepared.is_conversation else "prompt")
        if isinstance(prompt, Conversation):
            prompt_end = self.tokenizer.decode(prepared.ids[-_PROMPT_END_TOKENS:].tolist())
            expected = Expectation.of(prompt, self.dialect, prompt_end, structured)
            prepared.expected = None if expected.is_plain else expected
            # In structured output, every space is the grammar's.
            prepared.starts_text = prompt.ending == "new turn" and not structured
            prepared.may_reason = prompt.template_variables.get("enable_thinking") is not False
        if request.echo or request.prompt_logprobs is not None:
            ids, with_offsets = prepared.ids.tolist(), request.echo and params.logprobs is not None
            prepared.echo = self._echo(ids if prepared.is_truncated else prompt, ids, request, with_offsets)
        return prepared

    def _tokenize(
        self, prompt: Prompt, request: Request, params: SamplingParams, limits: ModelLimits
    ) -> PreparedPrompt:
        most = most_to_encode(params, limits)
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, most, request.add_special_tokens)
            kept = truncate(ids, params, limits, self.tokenizer if request.add_special_tokens else None)
            return PreparedPrompt(array("I", kept), False, [], [], False, is_truncated=len(kept) < len(ids))
        if isinstance(prompt, list):
            return PreparedPrompt(array("I", truncate(prompt, params, limits)), False, [], [], False)
        sources, facts, fallbacks = prompt.images, list[str](), list[bool]()
        if sources and params.truncate_prompt_tokens:
            raise InvalidRequestError("truncate_prompt_tokens", "cannot go with images")
        prompt = replace(prompt, structure=params.structured_outputs)
        ids = self.dialect.encode(prompt, most, self._chat_date, facts.append, lambda: fallbacks.append(True))
        ids = truncate(ids, params, limits)
        images = [replace(decode_inline(source), detail=source.detail.within(request.detail)) for source in sources]
        return PreparedPrompt(array("I", ids), True, images, facts, bool(fallbacks))

    def _echo(self, prompt: Prompt, ids: list[int], request: Request, with_offsets: bool) -> EchoText:
        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids) if request.echo else ""
        if not with_offsets:
            return EchoText(text if request.echo else "", array("I"), b"")
        if text == self.tokenizer.decode(ids):
            places = list(map(TextDecoder(self.tokenizer, True).place, ids))
        else:  # The tokenizer has added to the text that was sent, or normalised it.
            offsets = self.tokenizer.token_offsets(text, request.add_special_tokens)
            places = [(offset, not text[offset : offset + 1].isspace()) for offset in offsets]
        return EchoText(text, array("I", (offset for offset, _ in places)), bytes(first for _, first in places))
