"""The model runner: it launches each step's forward pass and sampling on the device.

On a GPU it only queues work, and only a grammar waits for the step before.
"""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ekiden.cache.storage import CacheStorage, EmbeddingStorage
from ekiden.core.grammars import Grammars
from ekiden.engine.drafters.drafter import Drafter
from ekiden.engine.drafters.models import CachelessHeadDrafter, HeadDrafter, SmallModelDrafter
from ekiden.engine.drafters.ngram import NgramDrafter
from ekiden.engine.grammar_bitmasks import GrammarBitmasks
from ekiden.engine.graphs import Cut, Graphs
from ekiden.engine.inputs import Inputs
from ekiden.engine.plan import Plan
from ekiden.engine.request_state import RequestState
from ekiden.engine.sampler import Indexes, PendingLogprobs, PendingSamples, Sampler, to_host
from ekiden.engine.shapes import BatchShape
from ekiden.engine.time_slicer import TimeSlice, TimeSlicer
from ekiden.kernels.attention.metadata import Chunks, Ints
from ekiden.kernels.by_position import read_cells
from ekiden.kernels.launch import stage
from ekiden.models.drafters.head import DraftHead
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
    ready: float = 0.0  # When it asked for its turn on the device,
    start: float = 0.0  # and when it got that.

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

    def __init__(self, plan: Plan, model: Model, grammars: Grammars, draft_model: Model | None = None) -> None:
        self._shapes, self._device, self._model = plan.shapes, plan.device, model
        self.time_slicer: TimeSlicer | None = None
        self.followers: TpFollowers | None = None  # Set once they have warmed up by themselves.
        self.counts = Counter(graph_steps=0, eager_steps=0, blocks_zeroed=0)
        self.storage = CacheStorage(plan.budget.layout, plan.budget.group_blocks, plan.device, plan.budget.host_blocks)
        self.embeddings = None
        if (layout := model.embedding_layout) and (size := plan.budget.embedding_pool_bytes):
            self.embeddings = EmbeddingStorage(layout, size // layout.block_bytes, plan.dtype, plan.device)
        self.cache = model.view_cache(self.storage)
        self.state = RequestState(model, plan.shapes, plan.device)
        embedding_rows = self.embeddings.rows if self.embeddings else None
        self.inputs = Inputs(model, plan.shapes, self.state, self.cache, embedding_rows)
        self.bitmasks = GrammarBitmasks(grammars, model.vocab_size, bool(plan.shapes.max_drafts))
        overlaps = plan.shapes.max_drafts and plan.scheduler_limits.drafts.overlap
        self._sampler = Sampler(self.state, self.bitmasks, self.inputs.later_samples if overlaps else None)
        # The layers leave the final hidden states of the tokens to sample from here, for the LM head.
        max_rows = plan.shapes.padded(plan.shapes.max_samples)
        self._to_sample = torch.zeros(max_rows, model.hidden_size, dtype=plan.dtype, device=plan.device)
        self._graphs: Graphs | None = None
        self._draft_model, self._drafter = draft_model, Drafter()

    def prepare(self) -> None:
        """Make the drafter and capture CUDA graphs, once the forms of the kernels are settled."""
        self._drafter = self._make_drafter()
        if shapes := list(self.inputs.graph_shapes.all):
            run_layers = partial(self._run_layers, needs_logits=self._shapes.samples)
            self._graphs = Graphs(
                self.inputs.load_padding, run_layers, shapes, self._run_plain_head, self._shapes.sample_sizes
            )
            self._drafter.passes.capture()

    def launch(self, step: Step) -> Launched:
        """Queue a step: table writes, block copies and zeroing, drafts, the forward pass, logprobs and sampling."""
        own = step
        if self.state.shard is not None and step.blocks:
            own = replace(step, blocks=[step.blocks[0].in_shard(self.state.shard), *step.blocks[1:]])
        self.state.update(own)
        for sequence in step.joined:
            self.bitmasks.join(sequence)
            self._drafter.join(sequence.row)
        for group, changes in enumerate(own.blocks):
            self.storage.copy(changes.copies, group)
            self.storage.zero(changes.zero, group)
            self.counts["blocks_zeroed"] += len(changes.zero)
        if not step.chunks:
            return Launched(self._record_event(), follower_steps=self._send_to_followers(step))

        rows, starts, counts, samples = np.array(step.chunks, np.int32).T
        loaded = self.inputs.load(chunks := Chunks(rows, starts, counts), samples, step.embedded, step.follows_drafts)
        (scored, offsets), ready = self._sampler.list_scored(chunks), time.monotonic()
        # Only now, so that the device does not idle while the host prepares.
        time_slice = self.time_slicer.take() if self.time_slicer else None
        start, follower_steps = time.monotonic(), self._send_to_followers(step)
        near_end = time_slice.mark_near_end if time_slice else None
        self._drafter.propose(chunks, samples, step.follows_drafts)
        if len(loaded.sample_rows) > np.count_nonzero(samples):
            self._sampler.show_drafts(loaded.sample_rows, loaded.sample_positions)
        scores: list[PendingLogprobs] = []
        if self._graphs and loaded.replayable and not len(scored):  # A graph keeps no other tokens' hidden states.
            self.counts["graph_steps"] += 1
            self._graphs.replay_layers(loaded.shape, near_end)
        else:
            self.counts["eager_steps"] += 1
            hidden = self._run_layers(loaded.shape, near_end, needs_logits=bool(samples.any() or len(scored)))
            if hidden is not None:
                tokens, positions = loaded.first_tokens[scored] + offsets, starts[scored] + offsets + 1
                scores = self._score(hidden, tokens, rows[scored], positions, scored)
        sampled = self._sample(loaded.sample_rows, loaded.sample_positions) if len(loaded.sample_rows) else None
        self._drafter.follow(loaded.shape)
        return Launched(self._record_event(), sampled, time_slice, follower_steps, scores, ready, start)

    def zero_embeddings(self, pages: list[int]) -> Launched:
        assert self.embeddings
        self.embeddings.zero(pages)
        self.counts["blocks_zeroed"] += len(pages)
        return Launched(
            self._record_event(),
            follower_steps=self.followers.ask("zero_embeddings", pages=pages) if self.followers else (),
        )

    def write_embeddings(self, parts: Sequence[torch.Tensor]) -> Launched:
        assert self.embeddings
        torch.cat(list(parts), out=self.embeddings.rows[: sum(map(len, parts))])
        return Launched(self._record_event())

    def _make_drafter(self) -> Drafter:
        shapes, model = self._shapes, self._draft_model
        if model and not (shapes.samples or model.layout.specs):  # It has no cache for prefill to fill.
            return Drafter()
        if isinstance(model, DraftHead):
            drafter = HeadDrafter if model.layout.specs else CachelessHeadDrafter
            return drafter(model, shapes, self.state, self.storage, self.inputs)
        if model:
            return SmallModelDrafter(model, shapes, self.state, self.storage, self._model.vocab_size)
        return NgramDrafter(shapes, self.state, self.inputs) if shapes.max_drafts else Drafter()

    def _send_to_followers(self, step: Step) -> Sequence[Future[None]]:
        return self.followers.ask("step", **step.to_message()) if self.followers else ()

    def _record_event(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream(self._device.index).record_event() if self._device.type == "cuda" else None

    def _run_layers(self, shape: BatchShape, near_end: Cut | None, needs_logits: bool) -> torch.Tensor | None:
        """Run the loaded batch, and call `near_end` when about a layer's work is left.

        Returns any final hidden states.
        """
        model, batch = self._model, self.inputs.batch(shape)
        is_whole = needs_logits or max(self._drafter.taps, default=-1) >= model.last_mixer
        end = model.num_sublayers if is_whole else model.last_mixer
        cut = max(0, end - _SUBLAYERS_AFTER_CUT)
        state = model.embed(read_cells(self.state.tokens, batch.rows, batch.positions), batch)
        state.taps = self._drafter.taps
        model.run_sublayers(range(cut), state, batch, self.cache)
        if near_end:
            near_end()
        model.run_sublayers(range(cut, end), state, batch, self.cache)
        if not is_whole:
            model.write_last_cache(state, batch, self.cache)
            return None
        hidden, count = model.final_norm(state), self._shapes.sample_rows(shape)
        torch.index_select(hidden, 0, self.inputs.sample_tokens(count), out=self._to_sample[:count])
        return hidden

    def _run_plain_head(self, count: int) -> torch.Tensor:
        logits = self._model.logits(self._to_sample[:count])
        return self._sampler.sample_plain(logits, self.inputs.draws(count))

    def _sample(self, rows: Ints, positions: Ints) -> PendingSamples:
        count, is_plain = len(rows), self._sampler.is_plain(rows, positions)
        if self._graphs and is_plain and (drawn := self._graphs.replay_head(count)) is not None:
            return PendingSamples(count, to_host(drawn))
        logits = self._model.logits(self._to_sample[: self._shapes.padded(count)])[:count]
        return self._sampler.sample(logits, self.inputs.draws(count), rows, positions)

    def _score(
        self, hidden: torch.Tensor, tokens: Ints, rows: Ints, positions: Ints, chunks: Indexes
    ) -> list[PendingLogprobs]:
        """The logprobs of the prompt tokens at these positions, from the logits of these tokens of the batch."""
        scores, most = [], self._shapes.max_scores  # The reserve holds no more logits than that.
        for some in (slice(start, start + most) for start in range(0, len(tokens), most)):
            indexes = stage(np.resize(tokens[some], self._shapes.padded(len(tokens[some]))), self._device)
            logits = self._model.logits(hidden.index_select(0, indexes))[: len(tokens[some])]
            scores += self._sampler.score(logits, rows[some], positions[some], chunks[some])
        return scores
