"""Each service's entry point, imported only when it is wanted: the router must not load torch."""

from collections.abc import Callable
from functools import partial
from typing import Any


def load_service(role: str) -> Callable[[Any, Callable[[], None]], None]:
    """Import a service's entry point: a function of its options, and of what to call once it is ready."""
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
