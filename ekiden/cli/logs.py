"""Every process logs to standard error, under its role."""

import logging
import os


def start_logging(role: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {role:<7} %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("ekiden").setLevel(logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
