"""The ways in which model families write tool calls and reasoning."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ekiden.core.harmony import FUNCTIONS

Arguments = dict[str, Any]
Call = tuple[str, Arguments]
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = r'[^:,{}<"\n]'  # A character of a key that stands without quotes.


class ThinkTags(NamedTuple):
    """What stands around reasoning."""

    start: str
    end: str


THINK_TAGS = ThinkTags("<think>", "</think>")
GEMMA_THINK_TAGS = ThinkTags("<|channel>thought", "<channel|>")


class Pair(NamedTuple):
    """What stands around an argument's name and its value."""

    before: str
    between: str
    after: str
    before_json: str = ""  # If there is one, it replaces `between` for all but strings, so no schema has to tell.


@dataclass(frozen=True)
class ToolFormat:
    """A call is `before`, then its name, `between` and its arguments, then `after`.

    Without `between`, name and arguments are one JSON object. Arguments are JSON, unless there is a `pair`
    or it `is_gemma`.
    """

    opener: str  # The first sign that calls follow.
    before: str = ""
    between: str | None = None
    after: str = ""
    pair: Pair | None = None
    key: str = "arguments"
    # Around and between the calls. Without a separator there can be only one.
    first: str = ""
    separator: str | None = "\n"
    last: str = ""
    id_prefix: str = ""  # With one, a call's id stands in place of its name: this, the name, a colon and a number.
    is_gemma: bool = False  # Whether arguments are in Gemma 4's notation.

    @property
    def is_bare(self) -> bool:
        """Whether a call is plain JSON, with no markup to tell it from content."""
        return not self.first + self.before

    @property
    def markup(self) -> list[str]:
        inner = [GEMMA_QUOTE] if self.is_gemma else self.pair or ()
        return [self.first, self.before, self.between or "", *inner, self.after, self.last]

    def call_id(self, name: str, number: int) -> str:
        """Return the id by which a prompt knows its call of this number. Mixtral's template wants nine characters."""
        return f"{self.id_prefix}{name}:{number}" if self.id_prefix else f"call{number:05}"

    def read_name(self, written: str) -> str:
        """Return the tool's name in what follows `before`. Models sometimes leave out a part of an id."""
        return re.sub(r":\d+$", "", written.removeprefix(self.id_prefix)) if self.id_prefix else written

    def around_arguments(self, name: str, number: int = 0) -> tuple[str, str]:
        if self.between is None:
            return f'{self.before}{{"name": {dump(name)}, "{self.key}": ', "}" + self.after
        return self.before + (self.call_id(name, number) if self.id_prefix else name) + self.between, self.after

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            self.write_arguments(arguments).join(self.around_arguments(name, number))
            for number, (name, arguments) in enumerate(calls)
        )
        return self.first + (self.separator or "").join(written) + self.last

    def write_arguments(self, arguments: Arguments) -> str:
        if not (pair := self.pair):
            return _gemma_value(arguments) if self.is_gemma else dump(arguments)
        values = (
            pair.between + value if isinstance(value, str) else (pair.before_json or pair.between) + dump(value)
            for value in arguments.values()
        )
        return "".join(pair.before + key + value + pair.after for key, value in zip(arguments, values, strict=True))


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def gemma_key(key: str) -> str:
    """Return the key as Gemma 4 writes it: bare, if it can be read so."""
    return key if re.fullmatch(f"{GEMMA_KEY}+", key) and key == key.strip() else _gemma_value(key)


def _gemma_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{gemma_key(key)}:{_gemma_value(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else dump(value)


def _deepseek(name: str) -> str:
    return "<|tool name|>".replace("name", name).replace("|", "\uff5c").replace(" ", "\u2581")


_CALLS, _CALL, _SEP = map(_deepseek, ("calls begin", "call begin", "sep"))
_CALL_END, _CALLS_END = map(_deepseek, ("call end", "calls end"))
_DSML = "\uff5cDSML\uff5c"
_DSML_CALLS = f"<{_DSML}function_calls>"
_GLM_PAIR = Pair("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
# For a model whose template knows no other.
DEFAULT_FORMAT = ToolFormat("<tool_call>", "<tool_call>\n", after="\n</tool_call>")
_KIMI_CALLS = "<|tool_calls_section_begin|>"
KIMI_FORMAT = ToolFormat(
    _KIMI_CALLS, "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>",
    first=_KIMI_CALLS, separator="", last="<|tool_calls_section_end|>", id_prefix="functions.",
)  # fmt: skip
# Harmony has a call's name in a message's header. This is the call as text, where it cannot be such a message.
HARMONY_FORMAT = ToolFormat("to=", f"to={FUNCTIONS}", " ")
# XTML has its calls in tags of its own. This too is the call as text.
XTML_FORMAT = replace(DEFAULT_FORMAT)
FORMATS = {
    "Qwen": DEFAULT_FORMAT,
    "Qwen3-Coder and Nemotron 3": ToolFormat(
        "<tool_call>", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>",
        Pair("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    "GLM 4.5": ToolFormat(
        "<tool_call>", "<tool_call>", "\n", "</tool_call>",
        Pair("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
    ),
    "GLM 5": ToolFormat("<tool_call>", "<tool_call>", "", "</tool_call>", _GLM_PAIR, separator=""),
    "DeepSeek-V3": ToolFormat(
        _CALLS, f"{_CALL}function{_SEP}", "\n```json\n", f"\n```{_CALL_END}", first=_CALLS, last=_CALLS_END
    ),
    "DeepSeek-V3.1": ToolFormat(_CALLS, _CALL, _SEP, _CALL_END, first=_CALLS, separator="", last=_CALLS_END),
    "DeepSeek-V3.2": ToolFormat(
        _DSML_CALLS, f'<{_DSML}invoke name="', '">\n', f"</{_DSML}invoke>",
        Pair(f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>\n", '" string="false">'),
        first=f"{_DSML_CALLS}\n", last=f"\n</{_DSML}function_calls>",
    ),
    "MiniMax-M2": ToolFormat(
        "<minimax:tool_call>", '<invoke name="', '">\n', "</invoke>", Pair('<parameter name="', '">', "</parameter>\n"),
        first="<minimax:tool_call>\n", last="\n</minimax:tool_call>",
    ),
    "Kimi K2": KIMI_FORMAT,
    "Gemma 4": ToolFormat("<|tool_call>", "<|tool_call>call:", "", "<tool_call|>", separator="", is_gemma=True),
    "Nemotron 2": ToolFormat("<TOOLCALL>", first="<TOOLCALL>[", separator=", ", last="]</TOOLCALL>"),
    "Mixtral": ToolFormat("[TOOL_CALLS]", first="[TOOL_CALLS] [", separator=", ", last="]"),
    "Llama 3": ToolFormat("{", key="parameters", separator=None),
}  # fmt: skip
