"""From logits to tokens, for every sequence of a step at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.core.sampling import MAX_STOP_TOKENS, TokenLogprobs
from ekiden.engine.shapes import COPIED_ROWS
from ekiden.kernels.attention_plan import Ints
from ekiden.kernels.launch import stage
from ekiden.kernels.logprobs import logprobs
from ekiden.kernels.sample import Draws, mix, sample
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import StepResult

_ROW = np.dtype(
    [
        ("stream", np.uint64),
        ("settings", np.float32, 4),  # As in `Draws`.
        ("penalties", np.float32, 3),  # Repetition, presence, frequency.
        ("prompt_length", np.int32),
        ("min_length", np.int32),
        ("logprobs", np.int32),
    ]
)
_NO_PENALTIES = (1, 0, 0)


@dataclass(frozen=True)
class Sampled:
    """Copies to the host that may still be under way."""

    tokens: torch.Tensor
    logprobs: list[tuple[list[int], list[int], torch.Tensor, torch.Tensor]]  # Indexes, top counts, ids, values.

    def read(self) -> StepResult:
        by_index = {
            index: TokenLogprobs(values[0], dict(zip(ids[1 : top + 1], values[1:], strict=False)))
            for indexes, tops, all_ids, all_values in self.logprobs
            for index, top, ids, values in zip(indexes, tops, all_ids.tolist(), all_values.tolist(), strict=True)
        }
        return StepResult(self.tokens.tolist(), by_index)


class Sampler:
    """A token depends on its logits, its sequence's settings and history, and its position. Nothing else."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self._tokens, self._device = tokens, tokens.device
        self._rows = np.zeros(len(tokens), _ROW)
        self._stop_ids = np.zeros((len(tokens), MAX_STOP_TOKENS), np.int64)

    def join(self, sequence: Sequence) -> None:
        if not (own := sequence.sampling):
            return
        seed, choice = np.array([[own.seed], [own.choice]], np.uint64)
        self._rows[sequence.row] = (
            mix(mix(seed, np.zeros_like(seed)), choice)[0],
            (own.temperature, own.top_k, own.top_p, own.min_p),
            (own.repetition_penalty, own.presence_penalty, own.frequency_penalty),
            sequence.prompt_length,
            sequence.prompt_length + own.min_tokens if own.stop_token_ids else 0,
            -1 if own.logprobs is None else own.logprobs,
        )
        self._stop_ids[sequence.row] = np.resize(own.stop_token_ids, MAX_STOP_TOKENS)

    def sample(self, logits: torch.Tensor, rows: Ints, positions: Ints) -> Sampled:
        """Choose the tokens at these positions, and append them to their rows."""
        state = self._rows[rows]
        keys = mix(state["stream"], positions.astype(np.uint64)).view(np.int64)
        draws = Draws(stage(keys, self._device), stage(state["settings"], self._device))
        chosen = sample(logits, draws)
        for some in _in_groups((state["penalties"] != _NO_PENALTIES).any(axis=1) | (positions < state["min_length"])):
            which = stage(some, self._device)
            adjusted = self._adjust(logits[which].float(), rows[some], positions[some])
            chosen[which] = sample(adjusted, Draws(draws.keys[which], draws.settings[which]))
        self._tokens.view(-1)[stage(rows.astype(np.int64) * self._tokens.shape[1] + positions, self._device)] = chosen

        reports = []
        for some in _in_groups(state["logprobs"] >= 0):
            which, tops = stage(some, self._device), state["logprobs"][some].tolist()
            ids, values = logprobs(logits[which], chosen[which], max(tops))
            reports.append((some.tolist(), tops, _to_host(ids), _to_host(values)))
        return Sampled(_to_host(chosen), reports)

    def _adjust(self, logits: torch.Tensor, rows: Ints, lengths: Ints) -> torch.Tensor:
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


def _in_groups(selected: NDArray[np.bool_]) -> Iterator[NDArray[np.intp]]:
    indexes = np.flatnonzero(selected)
    return (indexes[start : start + COPIED_ROWS] for start in range(0, len(indexes), COPIED_ROWS))


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True)
