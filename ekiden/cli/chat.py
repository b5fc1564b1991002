"""The `chat` command."""

import base64
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console

from ekiden.cli.flags import LOOPBACK, ApiKey, Host, Port, Tls, flag
from ekiden.cli.remote import Remote
from ekiden.core.errors import EkidenError

_HELP = "/image FILE... and /video FILE... add to your next message, /new starts again, and /quit or Ctrl-D ends."
_SILENCE_SECONDS = 600
_URL = re.compile(r"https?://|data:")
# A model must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ChatSession:
    def __init__(self, remote: Remote, system: str, fields: dict[str, Any]) -> None:
        self._remote, self._fields = remote, fields
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._messages: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

    def handle_line(self, line: str) -> None:
        """Run a slash command, or send the line as a message."""
        command, _, rest = line.partition(" ")
        if command in ("/image", "/video"):
            urls, part = _file_urls(rest.strip(), command[1:]), f"{command[1:]}_url"
            self._images += [{"type": part, part: {"url": url}} for url in urls]
        elif line == "/new":
            self._messages, self._images = [], []
        elif re.fullmatch(r"/\w+", line):
            raise EkidenError(_HELP)
        else:
            self._answer(line)

    def _answer(self, text: str) -> None:
        """Send a message, and print the answer as it streams.

        A message that is refused is forgotten, with its images. Ctrl-C keeps the answer so far.
        """
        question, self._images = {"role": "user", "content": [*self._images, {"type": "text", "text": text}]}, []
        answer, reasoned = "", False
        with suppress(KeyboardInterrupt):
            for delta in self._stream([*self._system_messages, *self._messages, question]):
                if reasoning := delta.get("reasoning"):
                    self._console.print(_CONTROL.sub("", reasoning), end="", style="dim")
                    reasoned = True
                if content := delta.get("content"):
                    self._console.print("\n\n" * (reasoned and not answer) + _CONTROL.sub("", content), end="")
                    answer += content
        self._console.print()
        self._messages += [question, {"role": "assistant", "content": answer}]

    def _stream(self, messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        body = self._fields | {"messages": messages, "stream": True}
        with self._remote.open("/v1/chat/completions", body, _SILENCE_SECONDS) as reply:
            for line in reply:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    if "error" in (chunk := json.loads(line[6:])):
                        raise EkidenError(chunk["error"]["message"])
                    yield from (choice["delta"] for choice in chunk["choices"])
        raise EkidenError("the answer was cut off")


def _file_urls(typed: str, kind: str) -> list[str]:
    """Return the URL of each file, given URLs and paths as they are typed, or as a terminal quotes dropped files."""
    try:
        words = shlex.split(typed)
    except ValueError:  # A name with an apostrophe.
        words = []
    # A name may have spaces. Unlike Path's, this `exists` takes one that is too long.
    is_one = not words or os.path.exists(os.path.expanduser(typed))  # noqa: PTH110, PTH111
    return [name if _URL.match(name) else _data_url(name, kind) for name in ([typed] if is_one else words)]


def _data_url(name: str, kind: str) -> str:
    from ekiden.core.images import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES  # Here, so that --help loads no NumPy.

    limit = MAX_VIDEO_BYTES if kind == "video" else MAX_IMAGE_BYTES
    try:
        if not (path := Path(name).expanduser()).is_file() or path.stat().st_size > limit:
            raise EkidenError(f"{name or 'FILE'} must be a file of at most {limit >> 20} MiB")
        return "data:;base64," + base64.b64encode(path.read_bytes()).decode()
    except (OSError, ValueError, RuntimeError) as error:
        raise EkidenError(f"{name} cannot be read: {error}") from None


def chat(
    host: Host = LOOPBACK,
    port: Port = 8000,
    tls: Tls = False,
    api_key: ApiKey = None,
    system: Annotated[str, flag("system", "A system message.")] = "",
    temperature: Annotated[float | None, flag("temperature", "By default, the model's.")] = None,
    max_tokens: Annotated[int | None, flag("max-tokens", "Of each answer.")] = None,
    seed: Annotated[int | None, flag("seed", "Repeats the answers.")] = None,
) -> None:
    """Chat with the router at this host and port. Each line is a message."""
    remote, stderr, is_terminal = (
        Remote(host, port, tls, api_key),
        Console(stderr=True, markup=False),
        sys.stdin.isatty(),
    )
    model = remote.get("/v1/models")["data"][0]["id"]
    session = ChatSession(
        remote, system, {"model": model, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    )
    if is_terminal:
        import readline  # noqa: F401 (it gives `input` editing and history)

        stderr.print(f"{model}. {_HELP}", style="dim", highlight=False)
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_terminal else "").strip().removeprefix("\ufeff")) != "/quit":
            try:
                if line:
                    session.handle_line(line)
            except EkidenError as error:
                if not is_terminal:
                    raise
                stderr.print(str(error), style="red", highlight=False)
