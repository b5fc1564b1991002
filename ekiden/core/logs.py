"""Every process logs to standard error, under its role."""

import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

FORMAT_VARIABLE, LEVEL_VARIABLE = "EKIDEN_LOG_FORMAT", "EKIDEN_LOG_LEVEL"
_REQUEST_FIELDS = "request_id", "trace_id"
_QUEUED_LINES = 2**14
_FLUSH_SECONDS = 2


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        return f"{line} [{id_}]" if (id_ := getattr(record, "request_id", "")) else line


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "role": self._role, "message": record.getMessage()}
        line |= {
            name: value for name in (*_REQUEST_FIELDS, "memory", "request") if (value := getattr(record, name, None))
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def logs_json() -> bool:
    return os.environ.get(FORMAT_VARIABLE) == "json"


def start_logging(role: str) -> None:
    """Log to standard error. The settings are environment variables, so that child processes have them too."""
    handler, line = logging.StreamHandler(), f"%(asctime)s {role:<7} %(levelname)-7s %(message)s"
    handler.setFormatter(_JsonFormatter(role) if logs_json() else _TextFormatter(line, "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("ekiden").setLevel((os.environ.get(LEVEL_VARIABLE) or "info").upper())
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


class _BackgroundHandler(logging.Handler):
    """Leaves the writing to a thread. If that falls too far behind, lines are dropped, and a later one counts them."""

    def __init__(self) -> None:
        super().__init__()
        self._lines, self._dropped = queue.Queue[str | None](_QUEUED_LINES), 0
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._dropped:
                text = f"{self._dropped} lines were dropped, as nothing read the log"
                self._lines.put_nowait(self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, text, (), None)))
                self._dropped = 0
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self._dropped += 1

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=_FLUSH_SECONDS)
            self._writer.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a blocked thread would still hold as Python exits.
        with suppress(OSError), open(2, "w", 1, errors="backslashreplace", closefd=False) as stream:
            for line in iter(self._lines.get, None):
                stream.write(line + "\n")


@contextmanager
def logging_in_background() -> Iterator[None]:
    """During the `with`, a slow reader of standard error blocks nobody who logs."""
    root, handler = logging.getLogger(), _BackgroundHandler()
    handler.setFormatter(root.handlers[0].formatter if root.handlers else None)
    usual, root.handlers = root.handlers, [handler]
    try:
        yield
    finally:
        root.handlers = usual
        handler.finish()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False for the traceback that gRPC logs when a caller has gone before its call's status could be sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
