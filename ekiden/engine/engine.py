"""A scheduler and a runner, with the next step prepared while the last one runs."""

import gc
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.engine.devices import use_device, watch_peak
from ekiden.engine.plan import Plan, check_free, check_reserve, explain_out_of_memory
from ekiden.engine.runner import Launched, Runner
from ekiden.engine.sharing import SharedWeights
from ekiden.engine.turns import Seat, Turns
from ekiden.engine.warmup import warmup_steps
from ekiden.models.registry import build_model
from ekiden.models.weights import CpuWeights, GpuWeights, Weights, open_weights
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
        with explain_out_of_memory(plan):
            self._launcher.submit(self._start, checkpoint, shared).result()
        self.runner.turns = Turns(seat, plan.device) if seat else None

    @property
    def counts(self) -> dict[str, int]:
        names = "preemptions", "prefix_lookup_tokens", "prefix_hit_tokens"
        return {**self.runner.counts, **{name: getattr(self.scheduler, name) for name in names}}

    def fill(self) -> None:
        """Start as many steps as may be in flight."""
        while len(self.in_flight) < _STEPS_IN_FLIGHT and (step := self.scheduler.schedule()):
            launched = self._launcher.submit(self.runner.launch, step)
            self.in_flight.append(self._waiter.submit(_wait, launched))

    def zero_embeddings(self, pages: list[int]) -> Future[StepResult]:
        """Once this is done, so is every step that was in flight, and none can read these pages any more."""
        return self._waiter.submit(_wait, self._launcher.submit(self.runner.zero_embeddings, pages))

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
        use_device(plan.device)
        weights = _open_weights(checkpoint, plan, shared)
        model = build_model(checkpoint, weights)
        self.weights_checksum = weights.checksum()
        self.vocab_size = model.vocab_size
        with watch_peak(plan.device) as peak:
            self.runner = Runner(plan, model)
            for step in warmup_steps(plan.shapes, images=bool(self.runner.embeddings)):
                self.runner.launch(step).wait()
        self.runner.counts["graph_steps"] = self.runner.counts["eager_steps"] = 0
        check_reserve(plan, peak.growth - plan.budget.pool_bytes)


def _wait(launched: Future[Launched]) -> StepResult:
    return launched.result().wait()


def _open_weights(checkpoint: Checkpoint, plan: Plan, shared: SharedWeights | None) -> CpuWeights | GpuWeights:
    if shared:
        return GpuWeights(plan.dtype, shared.open(plan.device))
    return open_weights(build_model(checkpoint, Weights(plan.dtype)).weights, checkpoint, plan.device)
