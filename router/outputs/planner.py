"""Prepares each choice of a prompt: the sampling parameters for its worker, and the processor of its output."""

import asyncio
from dataclasses import replace

from ekiden.core.constraints import Structure
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import ModelLimits, plan_choices
from ekiden.core.sampling import Sampling, SamplingParams
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation
from ekiden.router.chat.dialect import END_THINK, Dialect
from ekiden.router.chat.grammar import AnswerGrammar, needs_grammar
from ekiden.router.chat.splitter import Expectation, Splitter, Stage
from ekiden.router.inputs.processor import Prompt
from ekiden.router.outputs.generation import Echo, OutputProcessor, ReasoningBudget
from ekiden.router.outputs.grammar_compiler import GrammarCompiler
from ekiden.router.request import Request

_PROMPT_END_TOKENS = 16  # Tokens in which a template may have begun the model's reasoning.


def starts_text(request: Request, prompt: Prompt) -> bool:
    """Whether the answer is a text of its own, of which SentencePiece drops the leading space.

    Otherwise it continues the prompt, or it is structured output, where every space is the grammar's.
    """
    is_new_turn = isinstance(prompt, Conversation) and prompt.ending == "new turn"
    return is_new_turn and not request.sampling.get("structured_outputs")


class OutputPlanner:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, grammars: GrammarCompiler) -> None:
        self._tokenizer, self._dialect, self._grammars = tokenizer, dialect, grammars

    async def plan(
        self,
        request: Request,
        prompt: Prompt,
        ids: list[int],
        params: SamplingParams,
        limits: ModelLimits,
        cache_salt: str,
    ) -> list[tuple[Sampling, OutputProcessor]]:
        field, expected, echo = "prompt", None, None
        if isinstance(prompt, Conversation):
            prompt_end = self._tokenizer.decode(ids[-_PROMPT_END_TOKENS:])
            structured = params.structured_outputs is not None
            expectation = Expectation.of(prompt, self._dialect, prompt_end, structured)
            field, expected = "messages", None if expectation.is_plain else expectation
        grammar = await self._compile(params.structured_outputs, expected, limits.vocab_size, cache_salt)
        if not (grammar or isinstance(prompt, Conversation)):
            limits = replace(limits, eos_token_ids=self._tokenizer.completion_eos_token_ids)
        samplings = plan_choices(ids, params, limits, field, grammar)
        if (top := request.prompt_logprobs) is not None:
            samplings = [sampling._replace(prompt_logprobs=top) for sampling in samplings]
        if request.echo or top is not None:
            text = prompt if isinstance(prompt, str) else await asyncio.to_thread(self._tokenizer.decode, ids)
            echo = Echo(text, ids, ())
        shown = self._dialect.markup_ids if expected else frozenset[int]()
        starts_new_text = starts_text(request, prompt)
        detokenizers = (Detokenizer(self._tokenizer, params, shown, starts_new_text) for _ in samplings)
        budget = self._budget(request.reasoning_budget, expected, samplings[0])
        processors = (
            OutputProcessor(detokenizer, Splitter(expected) if expected else None, echo, request.only_echo, budget)
            for detokenizer in detokenizers
        )
        return list(zip(samplings, processors, strict=True))

    def _budget(self, tokens: int | None, expected: Expectation | None, sampling: Sampling) -> ReasoningBudget | None:
        """Return the reasoning budget, if the answer could outrun it."""
        if expected and expected.conversation.template_variables.get("enable_thinking") is False:
            tokens = 0  # The template may have no such switch.
        # Anthropic wants a budget below max_tokens, so one less is how its clients say that there is none.
        if (
            tokens is None
            or tokens >= max(1, sampling.max_tokens - 1)
            or not expected
            or expected.stage is Stage.CONTENT
        ):
            return None
        if sampling.logprobs is not None:
            raise InvalidRequestError(
                "logprobs", "cannot go with reasoning that has to be cut short: its closing tokens have none"
            )
        return ReasoningBudget(tokens, self._tokenizer.encode_markup(f"\n{END_THINK}"))

    async def _compile(
        self, structure: Structure | None, expected: Expectation | None, vocab_size: int, cache_salt: str
    ) -> str:
        """Compile the answer's grammar. Returns "" if it has none."""
        sources = {"start": structure.to_lark()} if structure else {}
        if expected and (structure or needs_grammar(expected)):
            by_id = await self._grammars.tokens_by_id(vocab_size, sorted(self._dialect.markup_ids))
            writer = AnswerGrammar({text: id_ for text, id_ in self._tokenizer.added_tokens.items() if id_ in by_id})
            content = {"content": sources["start"]} if structure else {}
            sources = {"start": await asyncio.to_thread(writer.write, expected, bool(structure)), **content}
        field = "structured_outputs" if structure else "tools"
        return await self._grammars.compile(vocab_size, sources, field, cache_salt) if sources else ""
