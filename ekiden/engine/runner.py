"""Carries out steps on the device. On a GPU it only queues work, and never waits for it."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch

from ekiden.cache.storage import CacheStorage
from ekiden.engine.graphs import Graphs
from ekiden.engine.inputs import Inputs
from ekiden.engine.plan import Plan
from ekiden.engine.sampler import Sampled, Sampler
from ekiden.engine.turns import Turns
from ekiden.kernels.attention_plan import Chunks
from ekiden.kernels.launch import stage
from ekiden.models.layers import Batch, prefer_library
from ekiden.models.model import Model
from ekiden.scheduler.step import Step, StepResult

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launched:
    finished: torch.cuda.Event | None
    sampled: Sampled | None = None
    turn: tuple[Turns, torch.cuda.Event] | None = None  # And the point near the step's end at which to hand it on.

    def wait(self) -> StepResult:
        if self.turn:
            # The next worker needs about as long to get its first kernel to the GPU as this step has left.
            turns, near_end = self.turn
            near_end.synchronize()
            turns.hand_on()
        if self.finished:
            self.finished.synchronize()
        return self.sampled.read() if self.sampled else StepResult([], {})


class Runner:
    """Make it and call it on one thread, whose current stream it uses."""

    def __init__(self, plan: Plan, model: Model) -> None:
        self._shapes, self._device, self._model = plan.shapes, plan.device, model
        self.turns: Turns | None = None
        self.counts = Counter(graph_steps=0, eager_steps=0, blocks_zeroed=0, matmul_fallbacks=0)
        self.storage = CacheStorage(model.layout, plan.budget.blocks, plan.device)
        self._cache = model.view_cache(self.storage)
        self._inputs = Inputs(model, plan.shapes, plan.device)
        self._sampler = Sampler(self._inputs.tokens)
        if plan.dtype.itemsize == (2 if plan.shapes.on_gpu else 4):  # Only then is a library any faster.
            self._choose_matmuls()
        self._graphs = Graphs(self._forward, map(self._inputs.padding, reversed(plan.shapes.graph_sizes)))

    def launch(self, step: Step) -> Launched:
        self._inputs.update(step)
        for sequence in step.joined:
            self._sampler.join(sequence)
        self.storage.zero(step.zero)
        self.counts["blocks_zeroed"] += len(step.zero)
        self.storage.copy(step.copies)
        if not step.chunks:
            return Launched(self._mark())

        rows, starts, counts, samples = np.array(step.chunks, np.int32).T
        batch, last_tokens, replayable = self._inputs.prepare(Chunks(rows, starts, counts))
        self.counts["graph_steps" if replayable else "eager_steps"] += 1
        sampling = np.flatnonzero(samples)
        turn = None
        if self.turns:  # Only now, so that the GPU does not idle while the host prepares.
            turn = self.turns, torch.cuda.Event()
            batch = replace(batch, near_end=turn[1])
            self.turns.take()
        if not (replayable or len(sampling)):
            self._model.write_cache(self._inputs.token_ids(batch), batch, self._cache)
            return Launched(self._mark(), None, turn)

        hidden = self._graphs.replay(batch) if replayable else self._forward(batch)
        sampled = None
        if len(sampling):
            wanted = stage(np.resize(last_tokens[sampling], self._shapes.padded(len(sampling))), self._device)
            logits = self._model.head(hidden.index_select(0, wanted))[: len(sampling)]
            sampled = self._sampler.sample(logits, rows[sampling], (starts + counts)[sampling])
        return Launched(self._mark(), sampled, turn)

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self._shapes.on_gpu else None

    def _forward(self, batch: Batch) -> torch.Tensor:
        return self._model.forward(self._inputs.token_ids(batch), batch, self._cache)

    def _choose_matmuls(self) -> None:
        differing = prefer_library(self._model.linears, self._shapes.library_rows(self._shapes.max_step_tokens))
        differing += prefer_library([self._model.head], self._shapes.library_rows(self._shapes.max_samples))
        self.counts["matmul_fallbacks"] = differing
        if differing:
            log.warning(
                "the matrix library does not keep bits stable for %d weight shapes; using a slower form", differing
            )
        torch.cuda.empty_cache()
