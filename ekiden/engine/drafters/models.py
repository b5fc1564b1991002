"""The drafters that run a model. They draw with the target's settings and noise, so that like logits agree."""

from copy import copy
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.cache.storage import CacheStorage
from ekiden.engine.drafters.drafter import Drafter
from ekiden.engine.inputs import Inputs
from ekiden.engine.request_state import RequestState
from ekiden.engine.shapes import BatchShape, StepShapes
from ekiden.kernels.attention.metadata import Chunks, Ints
from ekiden.kernels.by_position import read_cells, write_cells
from ekiden.kernels.sampling.sample import Draws, sample
from ekiden.models.drafters.head import DraftHead
from ekiden.models.layers import Batch
from ekiden.models.model import Model


class _ModelDrafter(Drafter):
    def __init__(self, model: Model, shapes: StepShapes, state: RequestState, storage: CacheStorage) -> None:
        super().__init__()
        self._shapes, self._state, self._cache = shapes, state, model.view_cache(storage)
        if model.layout.specs:  # Whatever their windows, all its layers have their cache in the first group's blocks.
            state, table = copy(state), next(iter(state.block_tables.values()))
            widest_first = sorted(model.part_tokens, key=lambda window: -(window or np.inf))
            state.block_tables = dict.fromkeys(widest_first, table)
        self._inputs = Inputs(model, shapes, state, self._cache)

    def _draw(self, logits: torch.Tensor, draws: Draws) -> None:
        write_cells(self._state.tokens, draws.rows, draws.positions, sample(logits, draws)[0])


class SmallModelDrafter(_ModelDrafter):
    """It needs only tokens, so it takes in those of a stream without drafts a block at a time."""

    def __init__(
        self, model: Model, shapes: StepShapes, state: RequestState, storage: CacheStorage, vocab_size: int
    ) -> None:
        """`vocab_size` is the target's. Models of one family pad theirs differently."""
        super().__init__(model, shapes, state, storage)
        self._model, self._vocab_size = model, vocab_size
        self._computed = np.zeros(shapes.max_requests, np.int32)
        self._drafted = np.zeros(shapes.max_requests, np.bool_)  # Then it lacks the last draft, which may be accepted.
        self.passes.add(self._run, self._inputs.graph_shapes.all, self._inputs.load_padding)

    def join(self, row: int) -> None:
        self._computed[row] = self._shapes.max_length  # What precedes its first chunk came with its blocks.
        self._drafted[row] = False

    def propose(self, chunks: Chunks, samples: Ints, follows_drafts: bool) -> None:
        rows, drafts = chunks.rows, np.maximum(samples - 1, 0)
        ends = chunks.starts + chunks.counts - drafts
        starts = self._computed[rows] = np.minimum(self._computed[rows], chunks.starts - self._drafted[rows])
        self._drafted[rows] = drafts > 0
        is_due = (samples != 1) | (chunks.counts > 1) | (ends % PAGE_TOKENS == 0) | follows_drafts
        self._computed[rows[is_due]] = (ends + drafts)[is_due]
        while (lacking := (ends - starts) * is_due).any():
            counts = np.clip(self._shapes.max_step_tokens - (np.cumsum(lacking) - lacking), 0, lacking).astype(np.int32)
            self._launch(Chunks(rows, starts, counts), (counts == lacking) & (drafts > 0), follows_drafts)
            starts = starts + counts
        for depth in range(1, drafts.max()):
            counts = (drafts > depth).astype(np.int32)
            self._launch(Chunks(rows, ends + depth - 1, counts), drafts > depth, follows_drafts)

    def _launch(self, chunks: Chunks, samples: NDArray[np.bool_], follows_drafts: bool) -> None:
        which = chunks.counts.nonzero()[0]
        loaded = self._inputs.load(chunks.take(which), samples[which].astype(np.int32), (), follows_drafts)
        self.passes.run(self._run, loaded.shape)

    def _run(self, shape: BatchShape) -> None:
        model, batch = self._model, self._inputs.batch(shape)
        tokens = read_cells(self._state.tokens, batch.rows, batch.positions)
        state = model.embed(tokens.clamp_(max=model.vocab_size - 1), batch)
        model.run_sublayers(range(model.num_sublayers), state, batch, self._cache)
        if count := self._shapes.sample_rows(shape):
            logits = model.logits(model.final_norm(state).index_select(0, self._inputs.sample_tokens(count)))
            self._draw(logits[:, : self._vocab_size].contiguous(), self._inputs.draws(count))


class HeadDrafter(_ModelDrafter):
    """Runs an MTP layer or an EAGLE-3 head.

    Its keys and values depend on its inputs alone, so it keeps up with every step for a few small GEMMs.
    """

    def __init__(
        self, head: DraftHead, shapes: StepShapes, state: RequestState, storage: CacheStorage, target: Inputs
    ) -> None:
        super().__init__(head, shapes, state, storage)
        self._head, self._target = head, target
        size = shapes.padded(shapes.max_step_tokens), len(head.taps) * target.hidden_size
        self._tapped = torch.zeros(size, dtype=head.weights.dtype, device=state.tokens.device)
        self.taps = dict(zip(head.taps, self._tapped.chunk(len(head.taps), dim=1), strict=True))
        # Each row's last hidden states, in a ring by position: only the host learns which drafts were accepted.
        ring = len(state.tokens), shapes.max_drafts + 1, head.state_size or head.hidden_size
        self._hidden = self._tapped.new_zeros(ring)
        self.passes.add(self._take_in, target.graph_shapes.all, target.load_padding)
        self.passes.add(self._draft, self._inputs.graph_shapes.streams, self._inputs.load_padding)

    def propose(self, chunks: Chunks, samples: Ints, follows_drafts: bool) -> None:
        drafts, loaded_until = samples - 1, 0
        for depth in range(drafts.max()):
            if depth == loaded_until:  # One load serves all the depths that have the same streams.
                own = _before_last_token(chunks, samples, depth)
                loaded_until = int(drafts[drafts > depth].min()) if self._inputs.can_advance else depth + 1
                own = own._replace(starts=own.starts + depth)
                shape = self._inputs.load(own, own.counts, (), follows_drafts, loaded_until - 1 - depth).shape
            else:
                self._inputs.advance()
            self.passes.run(self._draft, shape)

    def follow(self, shape: BatchShape) -> None:
        self.passes.run(self._take_in, shape)

    def _take_in(self, shape: BatchShape) -> None:
        head = self._head
        hidden = head.combine(self._tapped[: shape.tokens])
        if count := self._shapes.sample_rows(shape):
            draws, sampled = self._target.draws(count), hidden.index_select(0, self._target.sample_tokens(count))
            write_cells(self._hidden, draws.rows, draws.positions, sampled, ahead=-1)
        if head.layout.specs:
            batch = self._inputs.batch_to_cache(*self._target.places(shape))
            next_tokens = read_cells(self._state.tokens, batch.rows, batch.positions, ahead=1)
            head.write_last_cache(head.enter(hidden, next_tokens, batch.positions), batch, self._cache)

    def _draft(self, shape: BatchShape) -> None:
        batch = self._inputs.batch(shape)
        self._run_head(batch, batch.positions, self._inputs.draws(self._shapes.sample_rows(shape)))

    def _run_head(self, batch: Batch, positions: torch.Tensor, draws: Draws) -> None:
        """From the hidden states at `positions` and the tokens after those, draw the next tokens."""
        head, order = self._head, self._inputs.sample_tokens(len(draws.rows))
        next_tokens = read_cells(self._state.tokens, batch.rows, positions, ahead=1)
        state = head.enter(read_cells(self._hidden, batch.rows, positions), next_tokens, positions)
        head.run_sublayers(range(head.num_sublayers), state, batch, self._cache)
        normed, hidden = (states.index_select(0, order) for states in head.leave(state))
        write_cells(self._hidden, draws.rows, draws.positions, hidden)
        self._draw(head.logits(normed), draws._replace(positions=draws.positions + 1))


class CachelessHeadDrafter(HeadDrafter):
    """Runs a head that attends to the target's cache and has none of its own, so every depth attends from one place."""

    def __init__(
        self, head: DraftHead, shapes: StepShapes, state: RequestState, storage: CacheStorage, target: Inputs
    ) -> None:
        super().__init__(head, shapes, state, storage, target)
        self._depth = state.tokens.new_zeros(())

    def propose(self, chunks: Chunks, samples: Ints, follows_drafts: bool) -> None:
        drafts = samples - 1
        for depth in range(drafts.max()):
            if depth == 0 or depth in drafts:  # Then some streams have all their drafts.
                own = _before_last_token(chunks, samples, depth)
                shape = self._inputs.load(own, own.counts, (), follows_drafts).shape
            self._depth.fill_(depth)
            self.passes.run(self._draft, shape)

    def _draft(self, shape: BatchShape) -> None:
        batch, draws = self._inputs.batch(shape), self._inputs.draws(self._shapes.sample_rows(shape))
        # Its queries are those of the token after the target's last key.
        batch = replace(batch, cos_sin=self._inputs.cos_sin(batch.positions + 1))
        self._run_head(batch, batch.positions + self._depth, draws._replace(positions=draws.positions + self._depth))


def _before_last_token(chunks: Chunks, samples: Ints, depth: int) -> Chunks:
    """For each stream with more than `depth` drafts, the position of its last hidden state."""
    which = np.flatnonzero(samples - 1 > depth)
    starts = chunks.starts + chunks.counts - samples - 1
    return Chunks(chunks.rows[which], starts[which], np.ones(len(which), np.int32))
