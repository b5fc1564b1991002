"""The ways in which model families write tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import orjson

from ekiden.router.chat.schemas import properties, resolve, value_types

Arguments = dict[str, Any]
Call = tuple[str, Arguments]
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Pair(NamedTuple):
    """What stands around an argument's name and its value."""

    before: str
    between: str
    after: str


@dataclass(frozen=True)
class ToolFormat:
    """A call is `before`, then its name, `between` and its arguments, then `after`.

    Without `between`, name and arguments are one JSON object. Arguments are JSON, unless there is a `pair`.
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

    @property
    def is_bare(self) -> bool:
        """Then only the very start of an answer can be a call."""
        return not self.first + self.before

    @property
    def markup(self) -> list[str]:
        return [self.first, self.before, self.between or "", *(self.pair or ()), self.after, self.last]

    def around_arguments(self, name: str) -> tuple[str, str]:
        if self.between is None:
            return f'{self.before}{{"name": {_dump(name)}, "{self.key}": ', "}" + self.after
        return self.before + name + self.between, self.after

    def write(self, calls: Sequence[Call]) -> str:
        written = (self.write_arguments(arguments).join(self.around_arguments(name)) for name, arguments in calls)
        return self.first + (self.separator or "").join(written) + self.last

    def write_arguments(self, arguments: Arguments) -> str:
        if not (pair := self.pair):
            return _dump(arguments)
        texts = ((key, value if isinstance(value, str) else _dump(value)) for key, value in arguments.items())
        return "".join(pair.before + key + pair.between + text + pair.after for key, text in texts)

    def read(self, text: str, schemas: Mapping[str, Mapping[str, Any]]) -> tuple[list[Call], str]:
        """The whole calls with which the text starts, and what is left of it. `schemas` are the tools', by name."""
        calls: list[Call] = []
        end = 0
        with suppress(ValueError, RecursionError, TypeError):
            while True:
                lead = (self.separator or "") if calls else self.first
                (name, arguments), after = self._read_call(text, _skip(lead + self.before, text, end), schemas)
                if not (isinstance(name, str) and isinstance(arguments, dict)) or (
                    self.is_bare and name not in schemas
                ):
                    break
                orjson.dumps([name, arguments])  # Refuses what no reply could hold.
                calls.append((name, arguments))
                end = after
        with suppress(ValueError):
            end = _skip(self.last, text, end) if calls else 0
        return calls, text[end:]

    def _read_call(self, text: str, at: int, schemas: Mapping[str, Mapping[str, Any]]) -> tuple[tuple[Any, Any], int]:
        if self.between is None:
            whole, at = _read_object(text, at)
            name, arguments = whole.get("name"), whole.get("arguments", whole.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        elif named := re.compile(rf"([\w.:-]+){_loose(self.between).pattern}").match(text, at):
            name, at = named[1], named.end()
            arguments, at = self._read_pairs(text, at, schemas.get(name, {})) if self.pair else _read_object(text, at)
        else:
            raise ValueError
        # JSON shows by itself that it is whole, and models often stop there.
        is_whole = not self.pair and self.after.strip().startswith(text[at:].strip())
        return (name, arguments), len(text) if is_whole else _skip(self.after, text, at)

    def _read_pairs(self, text: str, at: int, schema: Mapping[str, Any]) -> tuple[Arguments, int]:
        assert self.pair
        before, between, after = self.pair
        # One line break on either side belongs to the markup, and all other space to the value.
        opening = r"\s*".join(map(re.escape, _words(between))) + (r"\n?" if between.endswith("\n") else "")
        closing = (r"\n?" if after.startswith("\n") else "") + re.escape(after.strip())
        pattern, arguments = re.compile(rf"{_loose(before).pattern}([^<>]*?){opening}(.*?){closing}", re.DOTALL), {}
        while found := pattern.match(text, at):
            (key, value), at = found.groups(), found.end()
            arguments[key] = _read_value(value, value_types(properties(resolve(schema, schema)).get(key), schema))
        return arguments, at


def _read_value(text: str, types: set[str]) -> Any:
    """Strings stand without quotes, so only the schema can say whether 12 is a number."""
    with suppress(ValueError):
        value = orjson.loads(_PYTHON_WORDS.get(text.strip(), text))
        kinds = {type(None): {"null"}, bool: {"boolean"}, list: {"array"}, dict: {"object"}, str: set()}
        if "string" not in types or types & kinds.get(type(value), {"integer", "number"}):
            return value
    return text


def _read_object(text: str, at: int) -> tuple[Arguments, int]:
    if not text.startswith("{", at):
        raise ValueError
    return json.JSONDecoder(strict=False).raw_decode(text, at)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _words(markup: str) -> list[str]:
    return re.sub(r"(?<=[>\]])", " ", markup).split()


@cache
def _loose(markup: str) -> re.Pattern[str]:
    """With any space around and between its parts."""
    return re.compile(r"\s*+".join(["", *map(re.escape, _words(markup)), ""]))


def _skip(markup: str, text: str, at: int) -> int:
    if not (found := _loose(markup).match(text, at)):
        raise ValueError
    return found.end()


def _deepseek(name: str) -> str:
    return "<|tool name|>".replace("name", name).replace("|", "\uff5c").replace(" ", "\u2581")


_CALLS, _CALL, _SEP = map(_deepseek, ("calls begin", "call begin", "sep"))
_CALL_END, _CALLS_END = map(_deepseek, ("call end", "calls end"))
_GLM_PAIR = Pair("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
# For a model whose template knows no other.
DEFAULT_FORMAT = ToolFormat("<tool_call>", "<tool_call>\n", after="\n</tool_call>")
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
    "Nemotron 2": ToolFormat("<TOOLCALL>", first="<TOOLCALL>[", separator=", ", last="]</TOOLCALL>"),
    "Mixtral": ToolFormat("[TOOL_CALLS]", first="[TOOL_CALLS] [", separator=", ", last="]"),
    "Llama 3": ToolFormat("{", key="parameters", separator=None),
}  # fmt: skip
