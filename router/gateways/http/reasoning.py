"""Whether and how hard a model reasons. Every API that takes a conversation takes each API's fields for it."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ekiden.core.unsupported import EMPTY, Unsupported
from ekiden.router.chat.conversation import TemplateVariables
from ekiden.router.gateways.http.fields import Fields, Text, agreed
from ekiden.router.request import Request

_SWITCHES = "enable_thinking", "thinking"  # Templates know one or the other.
_NO_BUDGET = -1
Budget = Annotated[int, Field(ge=_NO_BUDGET)]


class Reasoning(Fields):
    unsupported: ClassVar[Unsupported] = {"experimental": EMPTY, "mode": ("standard",)}

    effort: Text | None = None
    enabled: bool | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    effort: Text | None = None
    budget_tokens: Budget | None = None
    display: Text | None = None


def _as_reasoning(given: object) -> object:
    return {"enabled": given} if isinstance(given, bool) else given


def _as_thinking(given: object) -> object:
    return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given


class ReasoningOptions(Fields):
    reasoning_effort: Text | None = None
    reasoning: Annotated[Reasoning, BeforeValidator(_as_reasoning)] = Reasoning()
    thinking: Annotated[Thinking, BeforeValidator(_as_thinking)] = Thinking()
    thinking_token_budget: Budget | None = None
    verbosity: Text | None = None
    chat_template_kwargs: TemplateVariables = {}

    def template_variables(self, output_effort: str | None = None, verbosity: str | None = None) -> TemplateVariables:
        """Return the chat template's variables.

        `output_effort` is Anthropic's, which does not turn reasoning on as OpenAI's effort does.
        """
        kwargs = self.chat_template_kwargs
        efforts: dict[str, Any] = {
            "reasoning_effort": self.reasoning_effort or None,
            "reasoning.effort": self.reasoning.effort or None,
            "thinking.effort": self.thinking.effort or None,
        }
        switches: dict[str, Any] = {place: False for place, effort in efforts.items() if effort == "none"}
        switches["reasoning.enabled"] = self.reasoning.enabled
        switches["thinking.type"] = {"enabled": True, "disabled": False}.get(self.thinking.type)
        variables: TemplateVariables = {}
        if any(efforts.values()) or self.reasoning.enabled is not None or self.thinking.model_fields_set:
            _, is_on = agreed(switches | {f"chat_template_kwargs.{name}": kwargs.get(name) for name in _SWITCHES})
            variables = dict.fromkeys(_SWITCHES, True if is_on is None else is_on)
        efforts["output_config.effort"] = output_effort or None
        _, effort = agreed(efforts | {"chat_template_kwargs.reasoning_effort": kwargs.get("reasoning_effort")})
        _, verbosity = agreed({"verbosity": self.verbosity, "text.verbosity": verbosity})
        variables |= {name: value for name, value in (("reasoning_effort", effort), ("verbosity", verbosity)) if value}
        if self.reasoning.context != "auto":  # Under Qwen's name and GLM's.
            keeps = self.reasoning.context == "all_turns"
            variables |= {"preserve_thinking": keeps, "clear_thinking": not keeps}
        return variables | kwargs

    def with_budget(self, request: Request) -> Request:
        _, budget = agreed(
            {"thinking_token_budget": self.thinking_token_budget, "thinking.budget_tokens": self.thinking.budget_tokens}
        )
        if budget is None or budget == _NO_BUDGET:
            return request
        return replace(request, reasoning_budget=budget)
