"""Reads `--config`: a YAML file with a value for each flag, as `vllm serve` takes."""

from pathlib import Path
from typing import Any

import yaml

from ekiden.core.errors import StartupError

_MAX_BYTES = 2**20


def read_config(path: str) -> dict[str, Any]:
    """Return the values by their flags' names, with underscores."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise StartupError(f"--config {path} must be at most {_MAX_BYTES} bytes")
        # Scalars stay text, as on a command line. YAML's own types would make 1.1 of the tag 1.10, and 83 of 0123.
        config = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1
        raise StartupError(f"--config {path} is not valid YAML, at line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartupError(f"--config {path} is not YAML in UTF-8") from None
    if not isinstance(config, dict):
        raise StartupError(f"--config {path} must have lines such as `max-model-len: 8192`")
    for name, value in config.items():
        items = value if isinstance(value, list) else list(value.values()) if isinstance(value, dict) else [value]
        if any(item in ("", "~", "null", "Null", "NULL") for item in items):  # As a template writes an unset variable.
            raise StartupError(f"{name} in {path} has no value. Give it one, or leave it out")
    return {name.lstrip("-").replace("-", "_"): value for name, value in config.items()}
