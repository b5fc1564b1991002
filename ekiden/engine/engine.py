"""The engine core: a scheduler and a model runner, with the next step scheduled while the last one runs."""

import gc
import logging
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.grammars import Grammars
from ekiden.core.progress import Progress
from ekiden.engine.devices import use_device, watch_peak
from ekiden.engine.host_cache import HostCache, HostCopier
from ekiden.engine.kernel_checks import check_attention, check_gemms, log_fallbacks
from ekiden.engine.matchers import Matchers
from ekiden.engine.memory import check_free, check_host_free, check_reserve, explain_out_of_memory
from ekiden.engine.numerics import probe_numerics
from ekiden.engine.pace import Pace
from ekiden.engine.plan import Plan
from ekiden.engine.runner import Launched, Runner
from ekiden.engine.shared_weights import SharedWeights
from ekiden.engine.step_size import choose_step_tokens
from ekiden.engine.time_slicer import SlicerRow, TimeSlicer
from ekiden.engine.tp_leader import TpTopology, start_tp_group
from ekiden.engine.warmup import timing_step, warmup_steps
from ekiden.kernels.fp8 import has_fp8
from ekiden.models.drafters.registry import build_drafter, open_drafter
from ekiden.models.model import Model
from ekiden.models.registry import build_model
from ekiden.models.weights import CpuWeights, GpuWeights, Weights, open_weights
from ekiden.parallel.followers import RankError, TpFollowers
from ekiden.parallel.ranks import Ranks
from ekiden.scheduler.host_copies import HostCopies
from ekiden.scheduler.scheduler import Scheduler
from ekiden.scheduler.step import Step, StepResult

log = logging.getLogger(__name__)

_STEPS_IN_FLIGHT = 2
_TIMED_ON_A_CPU = 80  # Tokens.
# A collective may fail a moment before its rank's channel says why.
_LOSS_REASON_SECONDS = 2


class Engine:
    """Runs the scheduler's steps on one device, or on one TP group.

    The scheduler belongs to the caller's thread, and needs no lock. One more thread launches steps, and another waits
    for them.
    """

    runner: Runner
    numerics: str
    vocab_size: int
    grammars: Grammars

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        shared: Sequence[SharedWeights] = (),
        slicer_row: SlicerRow | None = None,
        topology: TpTopology | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """Load the model, check its kernels, capture CUDA graphs and warm up.

        `shared` has an entry for each rank. Given `ranks`, this is a TP follower; otherwise it starts its followers.
        """
        self.plan, self.pace = plan, Pace()
        self.in_flight: deque[Future[StepResult]] = deque()
        self._launcher = ThreadPoolExecutor(1, "ekiden-launch")
        self._waiter = ThreadPoolExecutor(1, "ekiden-wait")
        check_free([plan], weights_held=bool(shared), runtime_held=True)
        check_host_free([plan])
        if plan.fp8_cache and not has_fp8(plan.device):
            raise StartupError(f"--kv-cache-dtype fp8 needs compute capability 8.9 or more, which {plan.device} lacks")
        self._tp_group = (
            start_tp_group(checkpoint, plan, topology or TpTopology(), shared) if plan.tp > 1 and not ranks else None
        )
        self.followers: TpFollowers | None = self._tp_group.followers if self._tp_group else None
        joined = self._tp_group.ranks if self._tp_group else ranks or plan.ranks
        ranks = replace(plan.ranks, rank=joined.rank, backend=joined.backend)
        started = self._launcher.submit(self._start, checkpoint, shared[ranks.rank] if shared else None, ranks)
        with explain_out_of_memory(plan):
            self._await_start(started)
        self.runner.followers = self.followers
        limits, time_slicer = plan.scheduler_limits, TimeSlicer(slicer_row, plan.device) if slicer_row else None
        if not ranks.rank:
            tokens = self._measure_steps(time_slicer)
            if not plan.shapes.samples:  # It cannot see whether its neighbours have streams.
                limits = replace(limits, max_step_tokens=tokens)
            limits = replace(limits, tokens_beside_streams=tokens)
        self.runner.time_slicer = time_slicer
        self.scheduler, self.host_copier = Scheduler(limits), HostCopier(self.runner.storage, ranks.rank)
        self.host_cache = HostCache(HostCopies(self.scheduler), self.host_copier, self.followers)
        self.matchers = Matchers(self.runner.bitmasks, self._launcher, self.followers)
        self.runner.counts["graph_steps"] = self.runner.counts["eager_steps"] = 0

    @property
    def counts(self) -> dict[str, int]:
        names = "preemptions", "prefix_lookup_tokens", "prefix_hit_tokens", "prompt_tokens_computed"
        drafts = ("draft_tokens", "draft_tokens_accepted") * self.plan.shapes.samples
        return {
            **self.runner.counts,
            **self.host_cache.counts,
            **{name: getattr(self.scheduler, name) for name in names + drafts},
        }

    def preload_grammar_tokenizer(self) -> None:
        """Load the tokenizer that grammars need, which would otherwise pause every stream at the first grammar."""
        if self.plan.shapes.samples:
            self.grammars.prepare()

    def fill(self) -> None:
        """Schedule and submit as many steps as may be in flight, and the copies to and from the host cache."""
        self.host_cache.collect()
        while len(self.in_flight) < _STEPS_IN_FLIGHT and (step := self.scheduler.schedule()):
            self.in_flight.append(self.submit(step))
        if self.plan.budget.host_blocks:
            self.host_cache.start()

    def submit(self, step: Step) -> Future[StepResult]:
        return self._waiter.submit(self._wait_and_time, step, self._launcher.submit(self.runner.launch, step))

    def call_bitmasks(self, method: str, arguments: list[Any]) -> Future[Future[Any] | None]:
        """On a TP follower, do what the leader's `Matchers` asks, in order with the steps."""
        return self._launcher.submit(getattr(self.runner.bitmasks, method), *arguments)

    def zero_embeddings(self, pages: list[int]) -> Future[StepResult]:
        """Zero pages of the embedding pool. Once that is done, so is every earlier step that could read them."""
        return self._waiter.submit(_wait, self._launcher.submit(self.runner.zero_embeddings, pages))

    def write_embeddings(self, parts: Sequence[torch.Tensor]) -> None:
        """Fill the embedding pool's first rows, after the steps in flight, and wait for that. For one rank only."""
        _wait(self._launcher.submit(self.runner.write_embeddings, parts))

    def collect(self) -> None:
        """Wait for the oldest step in flight, and commit it."""
        try:
            result = self.in_flight[0].result()
        except RuntimeError:
            if self.followers and wait([self.followers.lost], _LOSS_REASON_SECONDS).done:
                raise RankError(self.followers.lost.result()) from None
            raise
        self.in_flight.popleft()
        self.scheduler.commit(result)

    def close(self) -> None:
        """Stop the threads and any TP followers, and free the device's memory."""
        self.host_copier.close()
        self._waiter.shutdown()
        self._launcher.shutdown()
        self._stop_followers()
        del self.runner, self.host_cache, self.host_copier, self.matchers
        gc.collect()
        torch.cuda.empty_cache()

    def _measure_steps(self, time_slicer: TimeSlicer | None) -> int:
        """Time steps, so that the pace is known before the first request. Returns the tokens that one should have."""
        shapes, tokens = self.plan.shapes, self.plan.shapes.max_step_tokens
        time_step = partial(self._time_step, time_slicer)
        # A prefill worker with a GPU of its own makes no stream wait.
        if shapes.on_gpu and (shapes.samples or time_slicer):
            tokens = max(choose_step_tokens(time_step, tokens), self.plan.budget.layout.whole_tokens)
            log.info("beside streams, a step computes up to %d tokens", tokens)
        self.pace = Pace()
        time_step(1)
        time_step(tokens if shapes.on_gpu else min(tokens, _TIMED_ON_A_CPU))
        return tokens

    def _wait_and_time(self, step: Step, launched: Future[Launched]) -> StepResult:
        result, times = _wait(launched), launched.result()
        return replace(result, seconds=self.pace.note(step, times.ready, times.start, time.monotonic()))

    def _time_step(self, time_slicer: TimeSlicer | None, tokens: int) -> float:
        """Run a step, and return its seconds. It keeps its time slice to the end, or a neighbour's would overlap it."""
        step = timing_step(self.plan.shapes, tokens, self.vocab_size)
        with time_slicer.held() if time_slicer else nullcontext():
            self._wait_and_time(step, launched := self._launcher.submit(self.runner.launch, step))
            return time.monotonic() - launched.result().start

    def _await_start(self, started: Future[None]) -> None:
        """Wait until this rank and its followers have started, and check that their numerics agree."""
        if not (group := self._tp_group):
            return started.result()
        try:
            wait([started, group.followers.lost], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
            if not group.followers.lost.done():
                started.result()
                for rank, future in enumerate(group.started, 1):
                    if (theirs := future.result()) != self.numerics:
                        raise StartupError(f"rank {rank} has the numerics {theirs}, and the first {self.numerics}")
                return None
        except BaseException as error:
            if isinstance(error, StartupError) or not wait([group.followers.lost], _LOSS_REASON_SECONDS).done:
                self._stop_followers()
                raise
        self._stop_followers()
        raise StartupError(group.followers.lost.result())

    def _stop_followers(self) -> None:
        if self._tp_group:
            self._tp_group.followers.close()
            for process in self._tp_group.processes:
                process.kill()
                process.wait()

    def _start(self, checkpoint: Checkpoint, shared: SharedWeights | None, ranks: Ranks) -> None:
        plan = self.plan
        use_device(plan.device)
        if ranks.size > 1 and plan.device.type == "cpu":  # Ranks compute at the same time.
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks.size))
        weights = _open_weights(checkpoint, plan, shared, ranks)
        model = build_model(checkpoint, weights, plan.fp8_cache)
        self.vocab_size, self.grammars = model.vocab_size, Grammars(checkpoint, model.vocab_size)
        draft_model = load_drafter(checkpoint, plan, model)
        with watch_peak(plan.device) as peak:
            fallbacks = check_gemms(model, plan.shapes)
            if draft_model:  # For the speed of the libraries' forms. No answer depends on its bits.
                check_gemms(draft_model, plan.shapes)
            self.numerics = probe_numerics(plan, model, self.grammars)
            torch.cuda.empty_cache()
            self.runner = Runner(plan, model, self.grammars, draft_model)
            fallbacks += check_attention(self.runner, model, plan.shapes)
            self.runner.prepare()
            for step in Progress(list(warmup_steps(plan.shapes, bool(self.runner.embeddings))), "warming up"):
                self.runner.launch(step).wait()
        log_fallbacks(fallbacks)
        self.runner.counts["matmul_fallbacks"] = len(fallbacks)
        pools = plan.budget.pool_bytes + plan.budget.host_cache_bytes * (not plan.shapes.on_gpu)
        check_reserve(plan, peak.growth - pools + plan.draft_weights_bytes)


def _wait(launched: Future[Launched]) -> StepResult:
    return launched.result().wait()


def load_drafter(checkpoint: Checkpoint, plan: Plan, target: Model) -> Model | None:
    if not (own := open_drafter(plan.draft, checkpoint)):
        return None
    planned = build_drafter(own, Weights(plan.dtype, target.weights.ranks), target).weights
    return build_drafter(own, open_weights(planned, own, plan.device), target)


def _open_weights(
    checkpoint: Checkpoint, plan: Plan, shared: SharedWeights | None, ranks: Ranks
) -> CpuWeights | GpuWeights:
    if shared:
        return GpuWeights(plan.dtype, shared.open(plan.device), ranks)
    return open_weights(build_model(checkpoint, Weights(plan.dtype, ranks)).weights, checkpoint, plan.device)
