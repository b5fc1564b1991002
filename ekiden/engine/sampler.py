"""Sampling: from logits to tokens, for every sequence of a step at once.

Logit biases, penalties and grammar bitmasks are applied here. The kernel does temperature, top-k, top-p and min-p.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.core.sampling import MAX_STOP_TOKENS, TokenLogprobs
from ekiden.engine.grammar_bitmasks import GrammarBitmasks
from ekiden.engine.shapes import COPIED_ROWS
from ekiden.kernels.attention.metadata import Chunks, Ints, expand_counts
from ekiden.kernels.launch import stage
from ekiden.kernels.sampling.logprobs import logprobs
from ekiden.kernels.sampling.sample import Draws, mix, sample
from ekiden.scheduler.sequence import Failure, Sequence
from ekiden.scheduler.step import StepResult

Indexes = NDArray[np.intp]
_ROW = np.dtype(
    [
        ("stream", np.uint64),  # Of random numbers: a hash of the seed and the choice.
        ("settings", np.float32, 4),  # As in `Draws`.
        ("penalties", np.float32, 3),  # Repetition, presence, frequency.
        ("prompt_length", np.int32),
        ("min_length", np.int32),
        ("logprobs", np.int32),
        ("prompt_logprobs", np.int32),
        ("biased", np.bool_),
        ("guided", np.bool_),
    ],
    align=True,
)
_NO_PENALTIES = (1, 0, 0)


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
    drawn: torch.Tensor  # As `sample` gives it.
    logprobs: list[PendingLogprobs]
    failed_grammars: set[int]

    def read(self) -> StepResult:
        by_index = dict(entry for pending in self.logprobs for entry in pending.read())
        tokens, non_finite = self.drawn.numpy()
        failures: dict[int, Failure] = dict.fromkeys(self.failed_grammars, "grammar_failed")
        failures.update(dict.fromkeys(non_finite.nonzero()[0].tolist(), "non_finite"))
        return StepResult(tokens.tolist(), by_index, failures)


class Sampler:
    """Batch-invariant sampling: a token depends only on its logits, position, and sequence's settings and history."""

    def __init__(self, tokens: torch.Tensor, bitmasks: GrammarBitmasks) -> None:
        self._tokens, self._device, self._bitmasks = tokens, tokens.device, bitmasks
        self._rows = np.zeros(len(tokens), _ROW)
        self._stop_ids = np.zeros((len(tokens), MAX_STOP_TOKENS), np.int64)
        self._biases = [np.empty((0, 2))] * len(tokens)
        self._bits = stage(1 << np.arange(8, dtype=np.uint8), self._device)

    def join(self, sequence: Sequence) -> None:
        if not (sampling := sequence.sampling):
            return
        seed, choice = np.array([[sampling.seed], [sampling.choice]], np.uint64)
        self._rows[sequence.row] = (
            mix(mix(seed, np.zeros_like(seed)), choice)[0],
            (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
            (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
            sequence.prompt_length,
            sequence.prompt_length + sampling.min_tokens if sampling.stop_token_ids else 0,
            -1 if sampling.logprobs is None else sampling.logprobs,
            sampling.prompt_logprobs if sequence.scores_prompt else -1,
            bool(sampling.logit_bias),
            bool(sampling.grammar),
        )
        self._stop_ids[sequence.row] = np.resize(sampling.stop_token_ids, MAX_STOP_TOKENS)
        self._biases[sequence.row] = np.array(sampling.logit_bias).reshape(-1, 2)
        self._bitmasks.join(sequence)

    def sample(self, logits: torch.Tensor, rows: Ints, positions: Ints) -> PendingSamples:
        """Sample the tokens at these positions, and append them to their rows."""
        state = self._rows[rows]
        keys = mix(state["stream"], positions.astype(np.uint64)).view(np.int64)
        draws = Draws(stage(keys, self._device), stage(state["settings"], self._device))
        drawn = logits.new_empty(2, len(rows), dtype=torch.int32) if state["guided"].all() else sample(logits, draws)
        chosen, failed = drawn[0], set[int]()
        penalised = (state["penalties"] != _NO_PENALTIES).any(axis=1) | (positions < state["min_length"])

        def resample(group: Indexes, masks: torch.Tensor | None = None) -> None:
            indexes = stage(group, self._device)
            adjusted = (raw := logits[indexes]).to(torch.float32, copy=True)
            if state["biased"][group].any():
                self._add_biases(adjusted, rows[group])
            if penalised[group].any():  # For the other rows this changes no bit.
                adjusted = self._penalise(adjusted, rows[group], positions[group])
            if masks is not None:
                adjusted.masked_fill_(
                    (masks[:, :, None] & self._bits).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf
                )
            drawn[:, indexes] = sample(adjusted, Draws(draws.keys[indexes], draws.settings[indexes]), raw)

        for group in _in_groups((penalised | state["biased"]) & ~state["guided"]):
            resample(group)
        if len(guided := np.flatnonzero(state["guided"])):
            masks, failures = self._bitmasks.masks(rows[guided].tolist())
            for group, group_masks in zip(
                _in_groups(state["guided"]), stage(masks, self._device).split(COPIED_ROWS), strict=True
            ):
                resample(group, group_masks)
            self._bitmasks.advance(chosen[stage(guided, self._device)])
            failed.update(guided[failures].tolist())
        self._tokens.view(-1)[self._flat_indexes(rows, positions)] = chosen
        pending = self._gather_logprobs(logits, chosen, state["logprobs"], np.arange(len(rows)))
        return PendingSamples(_to_host(drawn), pending, failed)

    def list_scored(self, chunks: Chunks) -> tuple[Indexes, Indexes]:
        """List the tokens whose logits give prompt logprobs: the chunk of each, and its offset in that chunk."""
        state = self._rows[chunks.rows]
        counts = np.clip(state["prompt_length"] - 1 - chunks.starts, 0, chunks.counts)
        return expand_counts(counts * (state["prompt_logprobs"] >= 0))

    def score(
        self, logits: torch.Tensor, rows: Ints, positions: Ints, result_indexes: Indexes
    ) -> list[PendingLogprobs]:
        """The logprobs of the prompt tokens at these positions."""
        given = self._tokens.view(-1)[self._flat_indexes(rows, positions)]
        return self._gather_logprobs(logits, given, self._rows["prompt_logprobs"][rows], result_indexes)

    def _flat_indexes(self, rows: Ints, positions: Ints) -> torch.Tensor:
        return stage(rows.astype(np.int64) * self._tokens.shape[1] + positions, self._device)

    def _gather_logprobs(
        self, logits: torch.Tensor, chosen: torch.Tensor, top_counts: Ints, result_indexes: Indexes
    ) -> list[PendingLogprobs]:
        pending = []
        for group in _in_groups(top_counts >= 0):
            indexes = stage(group, self._device)
            ids, values = logprobs(logits[indexes], chosen[indexes], int(top_counts[group].max()))
            pending.append(
                PendingLogprobs(
                    result_indexes[group].tolist(), top_counts[group].tolist(), _to_host(ids), _to_host(values)
                )
            )
        return pending

    def _add_biases(self, logits: torch.Tensor, rows: Ints) -> None:
        by_row = [self._biases[row] for row in rows]
        ids, biases = np.concatenate(by_row).T
        places = np.repeat(np.arange(len(by_row)) * logits.shape[1], list(map(len, by_row))) + ids.astype(np.int64)
        logits.view(-1)[stage(places, self._device)] += stage(biases.astype(np.float32), self._device)

    def _penalise(self, logits: torch.Tensor, rows: Ints, lengths: Ints) -> torch.Tensor:
        """Apply the penalties, and hide stop tokens until `min_tokens` are there."""
        state, longest = self._rows[rows], int(lengths.max())
        repetition, presence, frequency = stage(state["penalties"].T[:, :, None], self._device)
        bounds = np.stack([rows, state["prompt_length"], lengths, state["min_length"]])[:, :, None]
        row, prompt_length, length, min_length = stage(bounds, self._device)
        history = self._tokens[:, :longest][row[:, 0]].long()
        position = torch.arange(longest, device=self._device)

        def occurrences(counted: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(logits).scatter_add_(1, history, counted.float())  # Exact in any order.

        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(occurrences(position < length) > 0, repeated, logits)
        generated = occurrences((position >= prompt_length) & (position < length))
        logits -= frequency * generated + presence * (generated > 0)
        stop_ids = stage(self._stop_ids[rows], self._device)
        return logits.scatter_add_(1, stop_ids, torch.where(length < min_length, -torch.inf, 0.0).expand_as(stop_ids))


def _in_groups(selected: NDArray[np.bool_]) -> Iterator[Indexes]:
    """The selected indexes, in groups of at most `COPIED_ROWS`."""
    indexes = np.flatnonzero(selected)
    return (indexes[start : start + COPIED_ROWS] for start in range(0, len(indexes), COPIED_ROWS))


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True)
