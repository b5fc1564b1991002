"""Every process logs to standard error, under its role."""

import json
import logging
import os
from datetime import UTC, datetime

FORMAT_VARIABLE, LEVEL_VARIABLE = "EKIDEN_LOG_FORMAT", "EKIDEN_LOG_LEVEL"
_REQUEST_FIELDS = "request_id", "trace_id"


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
        line |= {name: value for name in (*_REQUEST_FIELDS, "memory") if (value := getattr(record, name, None))}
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


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False for the traceback that gRPC logs when a caller has gone before its call's status could be sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
