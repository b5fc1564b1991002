"""Plans each choice of a prompt: the sampling parameters for its worker, and the processor of its output."""

from array import array
from dataclasses import replace

from ekiden.core.detokenizer import Detokenizer
from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import ModelLimits, plan_choices
from ekiden.core.sampling import Sampling
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.harmony_splitter import HarmonySplitter
from ekiden.router.chat.splitter import Expectation, Splitter, Stage
from ekiden.router.chat.xtml_splitter import XtmlSplitter
from ekiden.router.inputs.preparer import PreparedPrompt, PreparedRequest, check_scores
from ekiden.router.outputs.generation import Echo, OutputProcessor, ReasoningBudget


class OutputPlanner:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer, self._dialect = tokenizer, dialect

    def plan(
        self, prepared: PreparedRequest, prompt: PreparedPrompt, ids: "array[int]", grammar: str, limits: ModelLimits
    ) -> list[tuple[Sampling, OutputProcessor]]:
        """`ids` have the tokens of the prompt's images too."""
        request, params, expected = prepared.request, prepared.params, prompt.expected
        if not (grammar or prompt.is_conversation):
            limits = replace(limits, eos_token_ids=self._tokenizer.completion_eos_token_ids)
        field = "messages" if prompt.is_conversation else "prompt"
        samplings = plan_choices(len(ids), params, limits, field, grammar, prepared.bans)
        if (top := request.prompt_logprobs) is not None:
            check_scores(len(ids) * params.n, top)  # Its images may have made it longer.
            samplings = [sampling._replace(prompt_logprobs=top) for sampling in samplings]
        echo = Echo(*prompt.echo, ids, ()) if prompt.echo else None
        shown = self._dialect.markup_ids if expected else frozenset[int]()
        detokenizer = Detokenizer(
            self._tokenizer, params, prepared.is_structured, shown, prompt.starts_text, samplings[0].stop_token_ids
        )
        budget = self._budget(request.reasoning_budget if prompt.may_reason else 0, prompt, samplings[0])
        processors = (
            OutputProcessor(detokenizer.twin(), self._splitter(expected), echo, prepared.only_echo, budget)
            for _ in samplings
        )
        return list(zip(samplings, processors, strict=True))

    def _splitter(self, expected: Expectation | None) -> Splitter | HarmonySplitter | XtmlSplitter | None:
        if not expected:
            return None
        if expected.is_xtml:
            return XtmlSplitter(expected, self._tokenizer)
        return HarmonySplitter(expected, self._tokenizer) if expected.is_harmony else Splitter(expected)

    def _budget(self, tokens: int | None, prompt: PreparedPrompt, sampling: Sampling) -> ReasoningBudget | None:
        """Return the reasoning budget, if the answer could outrun it."""
        # Anthropic wants a budget below max_tokens, so one less is how its clients say that there is none.
        if tokens is None or tokens >= max(1, sampling.max_tokens - 1):
            return None
        if not prompt.expected or prompt.expected.stage is Stage.CONTENT:
            return None
        if sampling.logprobs is not None:
            raise InvalidRequestError(
                "logprobs", "cannot go with reasoning that has to be cut short: its closing tokens have none"
            )
        return ReasoningBudget(tokens, list(map(self._tokenizer.encode_markup, prompt.expected.closings)))
