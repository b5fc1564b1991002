"""Threads for work that must wait behind no other, and how PyTorch's threads wait."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")
_STACK_SIZE_LOCK = threading.Lock()


def in_new_thread(function: Callable[[], _Result], stack_bytes: int = 0) -> Future[_Result]:
    """Run a function in a thread of its own, with the usual stack or one of this size. It cannot be cancelled."""
    future = Future[_Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    with _STACK_SIZE_LOCK:  # The size is a setting of the process.
        usual = threading.stack_size(stack_bytes)
        try:
            threading.Thread(target=run, daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future


def let_openmp_threads_sleep() -> None:
    """Have PyTorch's threads sleep while they wait. Call it before torch is imported.

    On a busy machine, a thread that spins takes the core from the one that it waits for, after every operation.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
