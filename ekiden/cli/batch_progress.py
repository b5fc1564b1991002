"""Shows how far a batch has come: as a bar on a terminal, and elsewhere as a line now and then."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ekiden.cli.batch_output import BatchOutput

_BAR_SECONDS, _LINE_SECONDS = 0.25, 10.0
_FIGURES = "{n_fmt} of {total_fmt} lines{postfix}, {rate_noinv_fmt}, {remaining} left"


@contextmanager
def showing_progress(output: BatchOutput, num_lines: int) -> Iterator[None]:
    on_terminal, ended = sys.stderr.isatty(), threading.Event()
    started, resumed = time.monotonic(), output.num_done

    def describe() -> str:
        return tqdm.format_meter(
            output.num_done,
            num_lines,
            time.monotonic() - started,
            initial=resumed,
            unit=" lines",
            postfix=f"{output.num_failed} failed",
            bar_format=("{percentage:3.0f}% |{bar:16}| " if on_terminal else "{percentage:.0f}%: ") + _FIGURES,
        )

    def show() -> None:
        while not ended.wait(_BAR_SECONDS if on_terminal else _LINE_SECONDS):
            # Without wrapping, so that on a narrow terminal the next one still replaces it.
            sys.stderr.write(f"\r\033[?7l{describe()}\033[?7h\033[K" if on_terminal else f"{describe()}\n")
            sys.stderr.flush()
        if on_terminal:
            sys.stderr.write("\r\033[K")

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_LINE_SECONDS)
