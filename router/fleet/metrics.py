"""The metrics that a router exports about its workers."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ekiden.core.membership import ROLES
from ekiden.core.worker_metrics import WorkerMetrics
from ekiden.protos.internal_pb2 import WorkerStatus
from ekiden.router.fleet.fleet import Fleet

# An inference gateway asks 20 times a second, and the workers need not be asked as often.
_STATUS_TTL_SECONDS = 0.2
_DESCRIBE_SECONDS = 0.5


class FleetMetrics:
    def __init__(self, fleet: Fleet, model_name: str, each_worker: bool) -> None:
        self._fleet, self._model_name, self._each_worker = fleet, model_name, each_worker
        self._statuses: list[WorkerStatus] = []
        self._refreshed_at = -math.inf
        self._refresh_lock = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refresh_lock:
            if time.monotonic() - self._refreshed_at > _STATUS_TTL_SECONDS:
                self._statuses = await self._fleet.describe(_DESCRIBE_SECONDS)
                self._refreshed_at = time.monotonic()

    def collect(self) -> Iterator[Metric]:
        reached = Counter(worker.status.role for worker in self._fleet.workers)
        workers = GaugeMetricFamily("ekiden_workers", "Workers that this router can reach.", labels=["role"])
        for role in ROLES:
            workers.add_metric([role], reached[role])
        yield workers
        refusing = sum(any(link.refusal for link in status.links) for status in self._statuses)
        yield GaugeMetricFamily("ekiden_workers_refusing", "Workers that cannot pair with some peer.", refusing)
        yield CounterMetricFamily("ekiden_placements_heard", "Other routers' placements.", self._fleet.shared.heard)

        decodes = [status for status in self._statuses if status.role == "decode"]
        # A sequence that waits at prefill already has its blocks at decode, and counts as running there.
        at_prefill = sum(status.waiting for status in self._statuses if status.role == "prefill")
        waiting = sum(status.waiting for status in decodes) + at_prefill
        running = max(0, sum(status.running for status in decodes) - at_prefill)
        held, total = (sum(status.blocks[state] for status in decodes) for state in ("held", "total"))
        for name, description, value in (
            ("num_requests_waiting", "Sequences that wait for a worker's room.", waiting),
            ("num_requests_running", "Sequences that workers compute.", running),
            ("kv_cache_usage_perc", "The share of decode's blocks held.", held / max(1, total)),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", description, labels=["model_name"])
            gauge.add_metric([self._model_name], value)
            yield gauge
        if self._each_worker:
            yield from WorkerMetrics(self._statuses).collect()
