"""Every process logs to standard error, under its role."""

import logging
import os


def start_logging(role: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {role:<7} %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("ekiden").setLevel(logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller has gone before its call's status could be sent."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
