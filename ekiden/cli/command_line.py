"""Rewrites a command line in vLLM's names and forms, and its `--config`, into the flags that the command declares."""

import logging
import os
import re
from collections import deque
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from ekiden.cli.config_file import read_config
from ekiden.core.errors import StartupError
from ekiden.core.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, start_logging
from ekiden.core.vllm_names import SHORT_FLAGS, TABLE, Takes, parse_switch, translate

log = logging.getLogger(__name__)

_NOTES = "ekiden.notes"
_FLAG = re.compile(r"--?[A-Za-z]")
_LONE_FLAG = re.compile(rf"(--[a-z][a-z0-9_.-]*|{'|'.join(SHORT_FLAGS)})(=|$)")  # A random key may begin with a dash.


@dataclass
class _Words:
    """A command line, taken apart."""

    flags: dict[str, Any] = field(default_factory=dict)  # By their names, with underscores.
    positional: list[str] = field(default_factory=list)
    # For each flag with several values in a row, the last of them, which may be MODEL instead.
    trailing: list[tuple[str, str]] = field(default_factory=list)


class ModelCommand(TyperCommand):
    """A command that takes MODEL. Its `--help` has one name for each thing, and it also understands vLLM's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args or "-h" in args:
            return super().parse_args(ctx, ["--help"])
        words, options = self._split(args), _options(self)
        path = words.flags.pop("config", None) or os.environ.get("EKIDEN_CONFIG")
        in_file = self._read_file(path, ctx) if path and "config" in options else {}
        _settle_model(words, in_file.pop("model", None))
        stored, given = translate(in_file, lambda name: f"{_spell(name)[2:]} in {path}"), translate(words.flags, _spell)
        # One file may serve routers and workers, so each takes what it knows.
        settings = {name: value for name, value in stored.settings.items() if _option_for(name, options)}
        os.environ.update(stored.variables | given.variables)
        ctx.meta[_NOTES] = stored.notes + given.notes
        flags: dict[str, list[str]] = {}
        for name, value in (*settings.items(), *given.settings.items()):
            if not (option := _option_for(name, options)):
                raise StartupError(f"`ekiden {self.name}` has no use for {_spell(name)}, by that name or vLLM's")
            flags[option.name] = _write(option, name, value)
            if not flags[option.name]:  # The default was asked for, and a variable must not replace it.
                os.environ.pop(option.envvar, None)
        return super().parse_args(ctx, [*(word for flag in flags.values() for word in flag), "--", *words.positional])

    def invoke(self, ctx: Any) -> Any:
        if notes := ctx.meta[_NOTES]:
            chosen = {FORMAT_VARIABLE: ctx.params.get("log_format"), LEVEL_VARIABLE: ctx.params.get("log_level")}
            os.environ.update({variable: value for variable, value in chosen.items() if value})
            start_logging(str(self.name))
            for note in notes:
                log.warning("%s", note)
        return super().invoke(ctx)

    def _split(self, args: list[str]) -> _Words:
        words, rest = _Words(), deque(args)
        while rest:
            if (word := rest.popleft()) == "--":
                words.positional += rest
                break
            if _FLAG.match(word):
                self._take_flag(re.sub(r"^-O(?=\d)", "-O=", word), rest, words)
            else:
                words.positional.append(word)
        return words

    def _take_flag(self, word: str, rest: deque[str], words: _Words) -> None:
        """Add a flag to `words`, with the values that follow it in `rest`."""
        flag, has_value, value = word.partition("=")
        base, is_nested, key = flag.partition(".")  # vLLM writes a key of a JSON value as --flag.key.
        name = SHORT_FLAGS.get(base) or base.removeprefix("--").replace("-", "_")
        is_negated = not self._takes(name) and self._takes(name.removeprefix("no_")) == "switch"
        name = name.removeprefix("no_") if is_negated else name
        if not (takes := self._takes(name)) or (is_nested and name not in TABLE):
            raise self._unknown(name, flag)
        if takes == "switch":
            words.flags[name] = _switch(flag, value if has_value else True) != is_negated
            return
        # An empty shell variable leaves the next flag where the value should be.
        if not has_value and (not rest or _LONE_FLAG.match(rest[0])):
            raise StartupError(f"{flag} needs a value")
        values = [value if has_value else rest.popleft()]
        if takes == "value":
            if name in words.flags and isinstance(words.flags[name], dict) != bool(is_nested):
                raise StartupError(f"{base} is given both whole and by its keys. Give it one way")
            earlier = words.flags.get(name, {})
            words.flags[name] = earlier | {key.replace("-", "_"): values[0]} if is_nested else values[0]
            return
        while not has_value and rest and rest[0] != "--" and not _FLAG.match(rest[0]):
            values.append(rest.popleft())
        words.flags.setdefault(name, []).extend(values)
        if len(values) > 1:
            words.trailing.append((name, values[-1]))

    def _takes(self, name: str) -> Takes | None:
        """What follows the flag of this name, or None if there is no such flag."""
        if option := _options(self).get(name):
            return "switch" if option.is_flag else "values" if option.multiple else "value"
        return TABLE[name].takes if name in TABLE else "value" if name == "model" else None

    def _read_file(self, path: str, ctx: Any) -> dict[str, Any]:
        """Return the file's flags that are vLLM's or this command's. Those of other commands are passed over."""
        others = {name for command in ctx.find_root().command.commands.values() for name in _options(command)}
        flags: dict[str, Any] = {}
        for key, value in read_config(path).items():
            is_negated = not self._takes(key) and self._takes(key.removeprefix("no_")) == "switch"
            name, where = key.removeprefix("no_") if is_negated else key, f"{_spell(key)[2:]} in {path}"
            if not (takes := self._takes(name)):
                if name not in others:
                    raise self._unknown(name, where)
            elif takes == "switch":
                flags[name] = _switch(where, value) != is_negated
            elif takes == "values":
                flags[name] = value if isinstance(value, list) else [value]
            else:
                flags[name] = value
        return flags

    def _unknown(self, name: str, where: str) -> StartupError:
        close = get_close_matches(name, [*_options(self), *TABLE], 1, 0.85)
        advice = f"Did you mean {_spell(close[0])}?" if close else "See --help, or docs/from-vllm.md for vLLM's flags"
        return StartupError(f"{where} is not supported by `ekiden {self.name}`. {advice}")


def _options(command: Any) -> dict[str, Any]:
    """A command's declared flags by their names, with underscores."""
    return {param.opts[0][2:].replace("-", "_"): param for param in command.params if param.opts[0].startswith("--")}


def _option_for(setting: str, options: dict[str, Any]) -> Any:
    return options.get(setting) or options.get(f"no_{setting}")


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def _switch(where: str, value: object) -> bool:
    try:
        return parse_switch(value)
    except ValueError as error:
        raise StartupError(f"{where} {error}") from None


def _write(option: Any, setting: str, value: Any) -> list[str]:
    """Write a setting as its flag, or as nothing if it has the default."""
    flag = option.opts[0]
    if option.is_flag:
        return [flag] if value == (flag == _spell(setting)) else []
    values = value if option.multiple else [] if value is None else [value]
    if any(isinstance(item, list | dict) for item in values) or (option.multiple and not values):
        raise StartupError(f"{flag} takes {'one value or a list of them' if option.multiple else 'a single value'}")
    return [f"{flag}={item}" for item in values]


def _settle_model(words: _Words, in_file: object) -> None:
    """Put MODEL first among the positional words, if the command line or the config file has it."""
    if (named := words.flags.pop("model", None)) is not None:
        words.positional.insert(0, named)
    if words.positional:
        return
    if isinstance(in_file, list | dict):
        raise StartupError("model in --config takes a single value")
    candidates = words.trailing
    if is_given := bool(in_file or os.environ.get("EKIDEN_MODEL")):
        candidates = [(name, last) for name, last in candidates if "/" in last or Path(last).is_dir()]
    if len(candidates) > 1 or (candidates and is_given):
        flag = _spell(candidates[-1][0])
        raise StartupError(f"MODEL cannot be told from the values of {flag}. Put it first, or repeat the flag for each")
    if candidates:
        ((name, model),) = candidates
        values = words.flags[name]
        del values[len(values) - 1 - values[::-1].index(model)]
        words.positional.append(model)
    elif in_file:
        words.positional.append(str(in_file))
