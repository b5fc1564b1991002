"""Ekiden: a disaggregated inference cluster that returns the same bits on every path."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ekiden.core.threads import let_openmp_threads_sleep

if TYPE_CHECKING:
    from ekiden.core.errors import EkidenError, InvalidRequestError, StartupError
    from ekiden.core.sampling import SamplingParams
    from ekiden.llm.api import LLM

__all__ = ["LLM", "EkidenError", "InvalidRequestError", "SamplingParams", "StartupError"]
_HOMES = {"LLM": "ekiden.llm.api", "SamplingParams": "ekiden.core.sampling"}


def __getattr__(name: str) -> Any:
    # Lazy, because LLM imports torch and the router must not.
    if name not in __all__:
        raise AttributeError(f"module 'ekiden' has no attribute {name!r}")
    if name == "LLM":
        let_openmp_threads_sleep()
    return getattr(import_module(_HOMES.get(name, "ekiden.core.errors")), name)
