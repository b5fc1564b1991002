"""The model runner: it launches each step's forward pass and sampling on the device.

On a GPU it only queues work, and only a grammar waits for the step before.
"""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ekiden.cache.storage import CacheStorage, EmbeddingStorage
from ekiden.core.grammars import Grammars
from ekiden.engine.grammar_bitmasks import GrammarBitmasks
from ekiden.engine.graphs import Cut, Graphs
from ekiden.engine.inputs import Inputs
from ekiden.engine.plan import Plan
from ekiden.engine.sampler import PendingLogprobs, PendingSamples, Sampler
from ekiden.engine.time_slicer import TimeSlice, TimeSlicer
from ekiden.kernels.attention.metadata import Chunks, Ints
from ekiden.kernels.launch import stage
from ekiden.models.layers import Batch, ImageTokens
from ekiden.models.model import Model
from ekiden.parallel.followers import TpFollowers
from ekiden.scheduler.step import Step, StepResult

# A time slice ends this many sublayers, about one layer, before its forward pass does.
_SUBLAYERS_AFTER_CUT = 2


@dataclass(frozen=True)
class Launched:
    """A step that is queued on the device, with its pending results."""

    finished: torch.cuda.Event | None
    sampled: PendingSamples | None = None
    time_slice: TimeSlice | None = None
    follower_steps: Sequence[Future[None]] = ()  # The same step on the TP followers.
    scores: Sequence[PendingLogprobs] = ()  # Prompt logprobs.

    def wait(self) -> StepResult:
        if self.time_slice:
            self.time_slice.end()
        if self.finished:
            self.finished.synchronize()
        for future in self.follower_steps:
            future.result()
        result = self.sampled.read() if self.sampled else StepResult([], {})
        return replace(result, prompt_logprobs=[entry for pending in self.scores for entry in pending.read()])


class Runner:
    """Owns the KV cache and runs steps. Make it and call it on one thread, whose current stream it uses."""

    def __init__(self, plan: Plan, model: Model, grammars: Grammars) -> None:
        self._shapes, self._device, self._model = plan.shapes, plan.device, model
        self.time_slicer: TimeSlicer | None = None
        self.followers: TpFollowers | None = None  # Set once they have warmed up by themselves.
        self.counts = Counter(graph_steps=0, eager_steps=0, blocks_zeroed=0)
        self.storage = CacheStorage(model.layout, plan.budget.group_blocks, plan.device)
        self.embeddings = None
        if (layout := model.embedding_layout) and (size := plan.budget.embedding_pool_bytes):
            self.embeddings = EmbeddingStorage(layout, size // layout.block_bytes, plan.dtype, plan.device)
        self.cache = model.view_cache(self.storage)
        self.inputs = Inputs(model, plan.shapes, self.cache, plan.device)
        self._sampler = Sampler(self.inputs.tokens, GrammarBitmasks(grammars, model.vocab_size))
        self._graphs: Graphs | None = None

    def capture_graphs(self) -> None:
        samples = self._shapes.samples  # If not, no logits follow a graph to end its time slice, so the graph is cut.
        run = partial(self._forward, needs_logits=samples)
        self._graphs = Graphs(run, self.inputs.padding, self._shapes.graph_sizes, cuts=not samples)

    def launch(self, step: Step) -> Launched:
        """Queue a step: table writes, block copies and zeroing, the forward pass, then logprobs and sampling."""
        self.inputs.update(step)
        for sequence in step.joined:
            self._sampler.join(sequence)
        for group, changes in enumerate(step.blocks):
            self.storage.copy(changes.copies, group)
            self.storage.zero(changes.zero, group)
            self.counts["blocks_zeroed"] += len(changes.zero)
        if not step.chunks:
            return Launched(self._record_event(), follower_steps=self._send_to_followers(step))

        rows, starts, counts, samples = np.array(step.chunks, np.int32).T
        prepared = self.inputs.prepare(chunks := Chunks(rows, starts, counts))
        first_tokens = prepared.last_tokens - counts + 1
        images = self._gather_images(step, first_tokens) if step.embedded else None
        sampling = np.flatnonzero(samples)
        scored, offsets = self._sampler.list_scored(chunks)
        # Only now, so that the device does not idle while the host prepares.
        time_slice = self.time_slicer.take() if self.time_slicer else None
        follower_steps = self._send_to_followers(step)
        near_end = time_slice.near_end.record if time_slice and time_slice.near_end else None
        batch = replace(prepared.batch, images=images)
        hidden = self._run(batch, near_end, prepared.replayable and not images, bool(len(sampling) or len(scored)))
        if hidden is None:
            return Launched(self._record_event(), None, time_slice, follower_steps)

        scores, sampled, max_rows = list[PendingLogprobs](), None, max(1, self._shapes.max_samples)
        for start in range(0, len(scored), max_rows):  # The reserve holds no more logits than that.
            chunk_ids, offset = scored[start : start + max_rows], offsets[start : start + max_rows]
            places = rows[chunk_ids], starts[chunk_ids] + offset + 1
            scores += self._sampler.score(self._logits(hidden, first_tokens[chunk_ids] + offset), *places, chunk_ids)
        if len(sampling):
            logits = self._logits(hidden, prepared.last_tokens[sampling])
            sampled = self._sampler.sample(logits, rows[sampling], (starts + counts)[sampling])
        return Launched(self._record_event(), sampled, time_slice, follower_steps, scores)

    def zero_embeddings(self, pages: list[int]) -> Launched:
        assert self.embeddings
        self.embeddings.zero(pages)
        self.counts["blocks_zeroed"] += len(pages)
        return Launched(
            self._record_event(),
            follower_steps=self.followers.ask("zero_embeddings", pages=pages) if self.followers else (),
        )

    def _send_to_followers(self, step: Step) -> Sequence[Future[None]]:
        return self.followers.ask("step", **step.to_message()) if self.followers else ()

    def _gather_images(self, step: Step, first_tokens: Ints) -> ImageTokens:
        assert self.embeddings
        chunks, offsets, slots = np.array(step.embedded).T
        indexes, rows = stage(np.stack([first_tokens[chunks] + offsets, slots]), self._device)
        by_token = self.embeddings.rows.index_select(0, rows).view(len(rows), -1, self._model.hidden_size)
        return ImageTokens(indexes, by_token.transpose(0, 1))

    def _logits(self, hidden: torch.Tensor, tokens: Ints) -> torch.Tensor:
        indexes = stage(np.resize(tokens, self._shapes.padded(len(tokens))), self._device)
        return self._model.vocabulary.logits(hidden.index_select(0, indexes))[: len(tokens)]

    def _record_event(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self._shapes.on_gpu else None

    def _run(self, batch: Batch, near_end: Cut | None, replays: bool, needs_logits: bool) -> torch.Tensor | None:
        self.counts["graph_steps" if replays else "eager_steps"] += 1
        if replays and self._graphs:
            return self._graphs.replay(batch, near_end)
        return self._forward(batch, near_end, needs_logits)

    def _forward(self, batch: Batch, near_end: Cut | None, needs_logits: bool) -> torch.Tensor | None:
        """Run the model, and call `near_end` when about a layer's work is left. Returns any final hidden states."""
        model = self._model
        end = model.num_sublayers if needs_logits else model.last_mixer
        cut = max(0, end - _SUBLAYERS_AFTER_CUT)
        state = model.embed(self.inputs.token_ids(batch), batch)
        model.run_sublayers(range(cut), state, batch, self.cache)
        if near_end:
            near_end()
        model.run_sublayers(range(cut, end), state, batch, self.cache)
        if needs_logits:
            return model.final_norm(state)
        model.write_last_cache(state, batch, self.cache)
        return None
