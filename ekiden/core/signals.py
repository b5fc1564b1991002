"""How a service learns that it is to stop."""

import asyncio
import signal

# How long work may go on after a signal to stop. A worker then hands it over, and a router has to fail it,
# so a router waits for as long as an answer of 100,000 tokens may take. Either ends as soon as it is idle.
WORKER_DRAIN_SECONDS = 15
ROUTER_DRAIN_SECONDS = 3600


def stop_events() -> tuple[asyncio.Event, asyncio.Event]:
    """Return events for the next SIGTERM or SIGINT, which asks for a drain, and the one after, which cuts it short."""
    first, second = asyncio.Event(), asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, lambda: (second if first.is_set() else first).set())
    return first, second
