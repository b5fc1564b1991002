"""Reads keys and secrets from flags and variables, as people and scripts write them."""

import os
import re
from pathlib import Path

import typer

from ekiden.core.errors import StartupError

_BYTE_ORDER_MARK = "\ufeff"


def read_api_keys(context: typer.Context, flag: typer.CallbackParam, given: list[str] | None) -> list[str]:
    """Return the keys, one from each line of a value. Spaces and commas may be part of a key, and separate nothing."""
    keys = [key for value in _whole_values(context, flag, given) for key in _lines(value) or [""]]
    if not all(re.fullmatch(r"[ -~]+", key) for key in keys):
        raise StartupError(
            f"--api-key must be printable ASCII and not empty, as clients send it in a header. Check {flag.envvar} too"
        )
    return keys


def read_lines(context: typer.Context, flag: typer.CallbackParam, given: list[str] | None) -> list[str]:
    """Return a repeated flag's values, of which its variable has one on each line."""
    return list(dict.fromkeys(line for value in _whole_values(context, flag, given) for line in _lines(value)))


def read_client_key(given: str | None) -> str | None:
    """Return the first key, so that a client can run with its server's EKIDEN_API_KEY."""
    return next(iter(_lines(given or "")), None)


def read_secret(flag: typer.CallbackParam, given: str | None) -> str | None:
    if given is None and flag.envvar not in os.environ:
        return None
    if not (secret := (given or "").removeprefix(_BYTE_ORDER_MARK).strip()):
        raise _empty_value_error(flag)
    return secret


def read_tls_path(flag: typer.CallbackParam, given: Path | None) -> Path | None:
    if given is None and flag.envvar in os.environ:
        raise _empty_value_error(flag)
    return given


def _empty_value_error(flag: typer.CallbackParam) -> StartupError:
    """Return the error for an empty value.

    Typer takes an empty variable for none, so a script's unset variable would drop a guard without a word.
    """
    return StartupError(f"{flag.opts[0]} or {flag.envvar} is empty. Give it a value, or leave it out")


def _whole_values(context: typer.Context, flag: typer.CallbackParam, given: list[str] | None) -> list[str]:
    """Return a repeated flag's values, or its whole variable, which Typer has split at its spaces."""
    source = context.get_parameter_source(str(flag.name))
    if source and source.name == "COMMANDLINE":
        return given or []
    return [os.environ[str(flag.envvar)]] if flag.envvar in os.environ else []


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, re.split(r"[\r\n]", text.removeprefix(_BYTE_ORDER_MARK))) if line]
