"""Sampling: from logits to tokens, for every sequence of a step at once.

The kernel does temperature, top-k, top-p and min-p, in a CUDA graph. Logit biases, penalties, bans, grammar bitmasks
and logprobs are applied here, eagerly.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.core.sampling import NO_PENALTIES, TokenLogprobs
from ekiden.engine.grammar_bitmasks import GrammarBitmasks
from ekiden.engine.request_state import RequestState
from ekiden.engine.shapes import COPIED_ROWS
from ekiden.kernels.attention.metadata import Chunks, Ints, expand_counts
from ekiden.kernels.by_position import read_cells, write_cells
from ekiden.kernels.launch import stage
from ekiden.kernels.sampling.logprobs import logprobs
from ekiden.kernels.sampling.sample import Draws, sample
from ekiden.scheduler.sequence import Failure
from ekiden.scheduler.step import StepResult

Indexes = NDArray[np.intp]
_DEAD_END = 2  # Beside the flag of `sample`: the bans leave no token that the grammar allows.
_NONE_SCORED = np.empty(0, np.intp), np.empty(0, np.intp)


class PendingLogprobs(NamedTuple):
    """Logprobs, in copies to the host that may still be under way."""

    result_indexes: list[int]
    top_counts: list[int]
    ids: torch.Tensor
    values: torch.Tensor

    def read(self) -> Iterator[tuple[int, TokenLogprobs]]:
        for index, top, ids, values in zip(
            self.result_indexes, self.top_counts, self.ids.tolist(), self.values.tolist(), strict=True
        ):
            yield index, TokenLogprobs(values[0], dict(zip(ids[1 : top + 1], values[1:], strict=False)))


@dataclass(frozen=True)
class PendingSamples:
    count: int
    drawn: torch.Tensor  # As `sample` gives it, with a third row of drafts, and then any padding.
    logprobs: Sequence[PendingLogprobs] = ()
    failed_grammars: Collection[int] = ()
    unmasked: Sequence[int] = ()  # Samples that follow a draft, and are void as their grammar gave no mask.

    def read(self) -> StepResult:
        by_index = dict(entry for pending in self.logprobs for entry in pending.read())
        tokens, flags, drafts = self.drawn.numpy()[:, : self.count]
        for index in self.unmasked:
            drafts[index - 1] = -1
        failures: dict[int, Failure] = dict.fromkeys(self.failed_grammars, "grammar_failed")
        for index in flags.nonzero()[0].tolist():
            failures[index] = "grammar_failed" if flags[index] == _DEAD_END else "non_finite"
        return StepResult(tokens.tolist(), by_index, failures, drafts=drafts.tolist())


class Sampler:
    """Batch-invariant sampling: a token depends only on its logits, position, and sequence's settings and history."""

    def __init__(self, state: RequestState, bitmasks: GrammarBitmasks, later_samples: torch.Tensor | None) -> None:
        """`later_samples` is that of `Inputs`, if the device is to count rejected drafts."""
        self._later_samples = later_samples
        self._state, self._device, self._bitmasks = state, state.tokens.device, bitmasks
        self._bits = stage(1 << np.arange(8, dtype=np.uint8), self._device)

    def is_plain(self, rows: Ints, positions: Ints) -> bool:
        """Whether `sample_plain` can draw all these tokens."""
        return bool((positions >= self._state.plain_from[rows]).all())

    def sample_plain(self, logits: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Sample tokens, and append them to their rows. It reads nothing on the host, so a graph can capture it."""
        return self._append(sample(logits, draws), draws)

    def show_drafts(self, rows: Ints, positions: Ints) -> None:
        """Start copying the drafts of the sequences with a grammar to the host, ahead of the forward pass."""
        if len(guided := np.flatnonzero(self._state.options["guided"][rows])):
            places = stage(np.array([rows[guided], positions[guided]]), self._device)
            self._bitmasks.expect(self._state.tokens[tuple(places)])

    def sample(self, logits: torch.Tensor, draws: Draws, rows: Ints, positions: Ints) -> PendingSamples:
        """Sample tokens with all their options, and append them. `rows` and `positions` are those of `draws`."""
        state = self._state.options[rows]
        drawn = logits.new_empty(2, len(rows), dtype=torch.int32) if state["guided"].all() else sample(logits, draws)
        chosen, failed, unmasked = drawn[0], set[int](), list[int]()
        penalised = (state["penalties"] != NO_PENALTIES).any(axis=1) | (positions < state["min_length"])

        def resample(group: Indexes, masks: torch.Tensor | None = None) -> None:
            indexes = stage(group, self._device)
            adjusted = (raw := logits[indexes]).to(torch.float32, copy=True)
            if state["biased"][group].any():
                self._add_biases(adjusted, rows[group])
            if penalised[group].any():  # For the other rows this changes no bit.
                adjusted = self._penalise(adjusted, rows[group], positions[group])
            if masks is not None:
                self._mask(adjusted, masks)
            dead_ends = self._ban(adjusted, rows[group], positions[group]) if state["has_bans"][group].any() else None
            own_draws = draws._replace(rows=draws.rows[indexes], positions=draws.positions[indexes])
            redrawn = sample(adjusted, own_draws, raw)
            if dead_ends is not None:
                redrawn[1] += dead_ends * _DEAD_END
            drawn[:, indexes] = redrawn

        for group in _in_groups((penalised | state["biased"] | state["has_bans"]) & ~state["guided"]):
            resample(group)
        if len(guided := np.flatnonzero(state["guided"])):
            masks, failures, lacking = self._bitmasks.masks(rows[guided].tolist())
            for group, group_masks in zip(
                _in_groups(state["guided"]), stage(masks, self._device).split(COPIED_ROWS), strict=True
            ):
                resample(group, group_masks)
            self._bitmasks.advance(chosen[stage(guided, self._device)])
            failed, unmasked = set(guided[failures].tolist()), guided[lacking].tolist()
        drawn = self._append(drawn, draws)
        pending = self._gather_logprobs(logits, chosen, state["logprobs"], np.arange(len(rows)))
        return PendingSamples(len(rows), to_host(drawn), pending, failed, unmasked)

    def list_scored(self, chunks: Chunks) -> tuple[Indexes, Indexes]:
        """List the tokens whose logits give prompt logprobs: the chunk of each, and its offset in that chunk."""
        unscored = self._state.scored_length[chunks.rows] - chunks.starts
        return expand_counts(np.clip(unscored, 0, chunks.counts)) if unscored.max() > 0 else _NONE_SCORED

    def score(
        self, logits: torch.Tensor, rows: Ints, positions: Ints, result_indexes: Indexes
    ) -> list[PendingLogprobs]:
        """The logprobs of the prompt tokens at these positions."""
        given = self._state.tokens[tuple(stage(np.array([rows, positions]), self._device))]
        return self._gather_logprobs(logits, given, self._state.top_scores[rows], result_indexes)

    def _append(self, drawn: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Put the tokens in the places of any drafts, and return `drawn` with those."""
        with_drafts = torch.cat([drawn, read_cells(self._state.tokens, draws.rows, draws.positions)[None]])
        write_cells(self._state.tokens, draws.rows, draws.positions, drawn[0])
        if self._later_samples is not None:
            void = self._later_samples[: len(draws.rows)] * (with_drafts[0] != with_drafts[2])
            self._state.rejected.zero_().scatter_reduce_(0, draws.rows.long(), void, "amax")
        return with_drafts

    def _gather_logprobs(
        self, logits: torch.Tensor, chosen: torch.Tensor, top_counts: Ints, result_indexes: Indexes
    ) -> list[PendingLogprobs]:
        pending = []
        for group in _in_groups(top_counts >= 0):
            indexes = stage(group, self._device)
            ids, values = logprobs(logits[indexes], chosen[indexes], int(top_counts[group].max()))
            pending.append(
                PendingLogprobs(
                    result_indexes[group].tolist(), top_counts[group].tolist(), to_host(ids), to_host(values)
                )
            )
        return pending

    def _add_biases(self, logits: torch.Tensor, rows: Ints) -> None:
        by_row = [self._state.biases[row] for row in rows]
        ids, biases = np.concatenate(by_row).T
        places = np.repeat(np.arange(len(by_row)) * logits.shape[1], list(map(len, by_row))) + ids.astype(np.int64)
        logits.view(-1)[stage(places, self._device)] += stage(biases.astype(np.float32), self._device)

    def _mask(self, logits: torch.Tensor, bitmasks: torch.Tensor) -> None:
        logits.masked_fill_((bitmasks[:, :, None] & self._bits).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def _ban(self, logits: torch.Tensor, rows: Ints, lengths: Ints) -> torch.Tensor:
        """Hide the tokens that are not allowed, or would end a bad word. Returns which rows had no other."""
        state = self._state
        indexes = np.flatnonzero(state.options["has_bans"][rows])
        bitmasks = np.full((len(rows), len(state.allowed[rows[indexes[0]]])), 255, np.uint8)
        bitmasks[indexes] = [state.allowed[row] for row in rows[indexes]]
        self._mask(logits, stage(bitmasks, self._device))
        by_row = [state.bad_words[row] for row in rows[indexes]]
        if len(owners := np.repeat(indexes, list(map(len, by_row)))):
            words = stage(np.concatenate(by_row), self._device)
            bounds = np.stack([owners, rows[owners], state.options["prompt_length"][rows[owners]], lengths[owners]])
            owner, row, prompt_length, length = stage(bounds[:, :, None], self._device)
            positions = length + torch.arange(1 - words.shape[1], 0, device=self._device)
            starts = words[:, :-1]
            is_said = (state.tokens[row, positions.clamp(min=0)] == starts) & (positions >= prompt_length)
            bans = torch.where((is_said | (starts < 0)).all(1), -torch.inf, 0.0)
            logits.view(-1).scatter_add_(0, owner[:, 0] * logits.shape[1] + words[:, -1], bans)
        dead_ends = logits.amax(1) == -torch.inf
        logits.masked_fill_(dead_ends[:, None], 0)
        return dead_ends

    def _penalise(self, logits: torch.Tensor, rows: Ints, lengths: Ints) -> torch.Tensor:
        """Apply the penalties, and hide stop tokens until `min_tokens` are there."""
        state, longest = self._state.options[rows], int(lengths.max())
        repetition, presence, frequency = stage(state["penalties"].T[:, :, None], self._device)
        bounds = np.stack([rows, state["prompt_length"], lengths, state["min_length"]])[:, :, None]
        row, prompt_length, length, min_length = stage(bounds, self._device)
        history = self._state.tokens[:, :longest][row[:, 0]].long()
        position = torch.arange(longest, device=self._device)

        def occurrences(counted: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(logits).scatter_add_(1, history, counted.float())  # Exact in any order.

        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(occurrences(position < length) > 0, repeated, logits)
        generated = occurrences((position >= prompt_length) & (position < length))
        logits -= frequency * generated + presence * (generated > 0)
        stop_ids = stage(self._state.stop_ids[rows], self._device)
        return logits.scatter_add_(1, stop_ids, torch.where(length < min_length, -torch.inf, 0.0).expand_as(stop_ids))


def _in_groups(selected: NDArray[np.bool_]) -> Iterator[Indexes]:
    """The selected indexes, in groups of at most `COPIED_ROWS`."""
    indexes = np.flatnonzero(selected)
    return (indexes[start : start + COPIED_ROWS] for start in range(0, len(indexes), COPIED_ROWS))


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True)
