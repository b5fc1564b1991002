"""A scheduler and a runner, with the next step prepared while the last one runs."""

import gc
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.settings import format_size
from ekiden.engine.devices import watch_peak
from ekiden.engine.plan import Plan, check_free, check_reserve
from ekiden.engine.runner import Launched, Runner
from ekiden.engine.sharing import SharedWeights
from ekiden.engine.turns import Seat, Turns
from ekiden.engine.warmup import warmup_steps
from ekiden.models.registry import build_model
from ekiden.models.weights import CpuWeights, GpuWeights, Weights
from ekiden.scheduler.scheduler import Scheduler, SchedulerLimits
from ekiden.scheduler.step import StepResult

# Raise it with any change to the bits that a kernel or the sampler gives.
NUMERICS_VERSION = 2
_STEPS_IN_FLIGHT = 2


class Engine:
    """The scheduler belongs to the caller's thread, and needs no lock. The device is driven from two others."""

    runner: Runner
    weights_checksum: str
    vocab_size: int

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, shared: SharedWeights | None = None, seat: Seat | None = None
    ) -> None:
        self.plan = plan
        shapes, budget = plan.shapes, plan.budget
        self.scheduler = Scheduler(
            SchedulerLimits(
                budget.blocks, budget.layout.page_tokens, shapes.max_requests, shapes.max_step_tokens, plan.prefix_cache
            )
        )
        self.in_flight: deque[Future[StepResult]] = deque()
        self._launcher = ThreadPoolExecutor(1, "ekiden-launch")
        self._waiter = ThreadPoolExecutor(1, "ekiden-wait")
        check_free([plan], weights_held=shared is not None, runtime_held=True)
        try:
            self._launcher.submit(self._start, checkpoint, shared).result()
        except torch.OutOfMemoryError:
            raise StartupError(
                f"{plan.device} ran out of memory before this worker had its {format_size(budget.memory_bytes)}. "
                "If other processes use the device, lower --memory"
            ) from None
        self.runner.turns = Turns(seat, plan.device) if seat else None

    @property
    def counts(self) -> dict[str, int]:
        return {**self.runner.counts, "preemptions": self.scheduler.preemptions}

    def fill(self) -> None:
        """Start as many steps as may be in flight."""
        while len(self.in_flight) < _STEPS_IN_FLIGHT and (step := self.scheduler.schedule()):
            launched = self._launcher.submit(self.runner.launch, step)
            self.in_flight.append(self._waiter.submit(_wait, launched))

    def collect(self) -> None:
        """Wait for the oldest step in flight, and commit it."""
        result = self.in_flight[0].result()
        self.in_flight.popleft()
        self.scheduler.commit(result)

    def close(self) -> None:
        """Return the memory."""
        self._waiter.shutdown()
        self._launcher.shutdown()
        del self.runner
        gc.collect()
        torch.cuda.empty_cache()

    def _start(self, checkpoint: Checkpoint, shared: SharedWeights | None) -> None:
        plan = self.plan
        torch.set_grad_enabled(False)
        if plan.shapes.on_gpu:
            torch.cuda.set_device(plan.device)
            torch.cuda.set_stream(torch.cuda.Stream())
        weights = _open_weights(checkpoint, plan, shared)
        model = build_model(checkpoint, weights)
        self.weights_checksum = weights.checksum()
        self.vocab_size = model.vocab_size
        with watch_peak(plan.device) as peak:
            self.runner = Runner(plan, model)
            for step in warmup_steps(plan.shapes):
                self.runner.launch(step).wait()
        self.runner.counts["graph_steps"] = self.runner.counts["eager_steps"] = 0
        check_reserve(plan, peak.growth - plan.budget.pool_bytes)


def _wait(launched: Future[Launched]) -> StepResult:
    return launched.result().wait()


def _open_weights(checkpoint: Checkpoint, plan: Plan, shared: SharedWeights | None) -> CpuWeights | GpuWeights:
    if shared:
        return GpuWeights(plan.dtype, shared.open(plan.device))
    wanted = build_model(checkpoint, Weights(plan.dtype)).weights
    if plan.shapes.on_gpu:
        return GpuWeights(plan.dtype, wanted.load(checkpoint, plan.device))
    return CpuWeights(plan.dtype, wanted.locate(checkpoint))
