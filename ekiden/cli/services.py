"""Each service's entry point, imported only when it is wanted: the router must not load torch."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

# A function of a service's options, and of what to call once it is ready.
EntryPoint = Callable[[Any, Callable[[], None]], None]


def load_service(role: str) -> EntryPoint:
    """Import a service's entry point."""
    gc.disable()  # Collections find next to nothing during these imports, and take a sixth of their time.
    try:
        return _import_service(role)
    finally:
        gc.enable()


def _import_service(role: str) -> EntryPoint:
    if role == "router":
        from ekiden.router.process import run_router

        return run_router

    from ekiden.decode_service.service import DecodeService
    from ekiden.encoder_service.service import EncoderService
    from ekiden.prefill_service.service import PrefillService
    from ekiden.worker.process import run_worker
    from ekiden.worker.worker import Worker

    services: dict[str, type[Worker]] = {"prefill": PrefillService, "decode": DecodeService, "encoder": EncoderService}
    return partial(run_worker, services[role])
