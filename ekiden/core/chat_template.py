"""A checkpoint's chat template, rendered by transformers."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from functools import lru_cache
from importlib.resources import files
from inspect import signature
from string import ascii_letters
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from ekiden.core import harmony, xtml
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError

Message = Mapping[str, Any]
_ERROR_LENGTH = 300
_INNER_TEMPLATE = "{#- The checkpoint's template -#}"  # Its place in harmony.jinja.
# transformers' strftime_now reads the local clock, and a template can be given only plain data. This macro shadows it.
_STRFTIME_NOW = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in strftime_codes if code in out.text %}{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}\n"
)
TYPESCRIPT_VARIABLE = "tools_ts_str"  # Kimi K2.5's template takes its tools in this, ready written.
BOUNDARY_VARIABLE = "token_boundary"  # A template prints this where no token may reach across.
_RESERVED = {
    "messages", "conversations", "strftime_codes", TYPESCRIPT_VARIABLE, BOUNDARY_VARIABLE,
    *signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
}  # fmt: skip


class TemplateRefusedError(InvalidRequestError):
    """The chat template raised an error for these messages, or left a part of them out."""


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer
        self._sources = _read_sources(checkpoint, tokenizer)
        has_tokens = tokenizer.get_added_vocab().keys() >= set(harmony.TOKENS)
        self.is_harmony = has_tokens and harmony.CHANNEL in self._sources.get("default", "")
        if self.is_harmony and not checkpoint.chat_template:  # One that the operator gives is used as it is.
            self._sources = {"default": _packaged("harmony").replace(_INNER_TEMPLATE, self._sources["default"])}
        self.source = "".join(source for _, source in sorted(self._sources.items()))
        self.is_xtml = _has_xtml(tokenizer) and xtml.SEP in self.source
        self.special_tokens = sorted(tokenizer.special_tokens_map.items())  # Variables such as bos_token.
        self.reads_date = "strftime_now" in self.source

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        today: date | None = None,
        **options: Any,
    ) -> str:
        """Render the prompt's text. `options` are those of transformers' `apply_chat_template`.

        For the template it is 00:00 UTC on `today`, which is by default UTC's date.
        """
        name = "tool_use" if options.get("tools") and "tool_use" in self._sources else "default"
        if not (source := self._sources.get(name)):
            raise InvalidRequestError("messages", "this model has no chat template; send a prompt instead")
        variables = dict(variables or {})
        if reserved := variables.keys() & _RESERVED:
            raise InvalidRequestError("chat_template_kwargs", f"{min(reserved)} is not a variable that may be set")
        if self.reads_date:
            source, variables["strftime_codes"] = _STRFTIME_NOW + source, _strftime_codes(today or utc_today())
        options = {"add_generation_prompt": True} | options
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(map(dict, messages)), chat_template=source, tokenize=False, **options, **variables
                )
            )
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            cause = str(error)[:_ERROR_LENGTH]
            raise TemplateRefusedError("messages", f"the model's chat template refused them: {cause}") from None


def utc_today() -> date:
    return datetime.now(UTC).date()


def _read_sources(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerFast) -> dict[str, str]:
    """Return the templates by name.

    A vision model has only its processor's, as the tokenizer's may be for text alone.
    """
    if checkpoint.chat_template:
        return {"default": checkpoint.chat_template}
    sources = tokenizer.chat_template or _built_in(checkpoint, tokenizer)
    sources = {"default": sources} if isinstance(sources, str) else dict(sources)
    if not checkpoint.has_vision:
        return sources
    for filename in "processor_config.json", "chat_template.json":
        if isinstance(source := checkpoint.read_json(filename).get("chat_template"), str):
            return {"default": source}
    return {"default": sources.get("default", "")}


def _built_in(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerFast) -> str | dict[str, str]:
    """Return Ekiden's own template for a model that is published without one."""
    if _has_xtml(tokenizer):  # The model type does not tell: K3's text model is a `kimi_linear`.
        return _packaged("kimi_k3")
    return _packaged("deepseek_v32") if checkpoint.config.get("model_type") == "deepseek_v32" else {}


def _has_xtml(tokenizer: PreTrainedTokenizerFast) -> bool:
    return {*xtml.TOKENS, xtml.END_OF_MESSAGE}.issubset(tokenizer.get_added_vocab())


def _packaged(name: str) -> str:
    return files(__package__).joinpath(f"templates/{name}.jinja").read_text("utf-8")


@lru_cache(4)
def _strftime_codes(day: date) -> list[tuple[str, str]]:
    """Replacements that, made in order, format the day's midnight."""
    midnight = datetime.combine(day, time(), UTC)
    codes = [f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in ascii_letters]
    seconds = ("%s", str(int(midnight.timestamp())))  # The C library would count these in the local time zone.
    return [("%%", "\0"), seconds, *((code, midnight.strftime(code)) for code in codes), ("\0", "%")]
