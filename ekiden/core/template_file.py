"""Reads the chat template that a user gives in place of a checkpoint's."""

from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from ekiden.core.errors import StartupError

MAX_TEMPLATE_BYTES = 120 * 1024  # It fits one argument of a process.


def read_chat_template(given: str | Path) -> str:
    """Return the source in this file. As in vLLM, a text that has Jinja's brackets is itself the source."""
    is_source = isinstance(given, str) and ("{{" in given or "{%" in given)
    where = "--chat-template" if is_source else f"--chat-template {given}"
    try:
        if is_source:
            source = str(given).removeprefix("\ufeff")  # As Helm's --set-file leaves it.
        else:
            with Path(given).expanduser().open(encoding="utf-8-sig") as file:
                source = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(source.encode()) > MAX_TEMPLATE_BYTES:
            raise StartupError(f"{where} must be at most {MAX_TEMPLATE_BYTES} bytes")
        if source.lstrip().startswith('{"') or source.replace(" ", "").startswith('{\n"'):
            raise StartupError(f"{where} is JSON. Give a file with only the Jinja template")
        if "messages" not in source:
            raise StartupError(f"{where} never reads `messages`, so it is no chat template")
        render_jinja_template([], chat_template=source)  # With no conversation, it only compiles.
    except OSError as error:
        raise StartupError(f"{where} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"{where} is not UTF-8 text") from None
    except TemplateSyntaxError as error:
        raise StartupError(f"{where} is not valid Jinja, at line {error.lineno}: {error.message}") from None
    return source
