"""All that the runner keeps about its sequences, in tables with a row for each.

What a CUDA graph reads lies on the device, so a step sends only changes. Tokens stay there from being sampled to being
embedded, so no step waits for the one before.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.layout import CacheKind
from ekiden.core.images import rotary_positions
from ekiden.core.sampling import MAX_BAD_WORD_TOKENS, MAX_STOP_TOKENS, Sampling
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.attention.metadata import Ints, expand_counts
from ekiden.kernels.launch import stage, stage_into
from ekiden.kernels.sampling.sample import mix
from ekiden.models.model import Model
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step, TableWrite

_WORD_WIDTH = MAX_BAD_WORD_TOKENS + 1  # With a space before it.
# The options that need the sampler's eager tail.
_OPTIONS = np.dtype(
    [
        ("penalties", np.float32, 3),  # Repetition, presence, frequency.
        ("prompt_length", np.int32),
        ("min_length", np.int32),
        ("logprobs", np.int32),
        ("biased", np.bool_),
        ("has_bans", np.bool_),
        ("guided", np.bool_),
    ],
    align=True,
)


class RequestState:
    def __init__(self, model: Model, shapes: StepShapes, device: torch.device) -> None:
        self.padding_row, rows = shapes.max_requests, shapes.max_requests + 1
        self._groups = model.layout.groups

        # On the device.
        self.tokens = torch.zeros(rows, shapes.max_length + 1, dtype=torch.int32, device=device)
        self.streams = torch.zeros(rows, dtype=torch.int64, device=device)  # These two as in `Draws`.
        self.settings = torch.zeros(rows, 4, device=device)
        self.rejected = torch.zeros(rows, dtype=torch.int32, device=device)  # Drafts, by the last step that sampled.
        table_size = rows, model.layout.blocks_for(shapes.max_length)
        self.block_tables = {  # By sliding window.
            group.window: torch.full(table_size, SPARE_BLOCK, dtype=torch.int32, device=device)
            for group in self._groups
            if group.kind is not CacheKind.STATE
        }

        # On the host.
        self.shard = model.weights.ranks.rank if model.layout.by_request else None  # Under data-parallel attention,
        self.attends = np.ones(rows, np.bool_)  # and whether a row's KV cache is in that one.
        # A copy of full attention's table, which shows who shares a prefix. Ranks must agree on that.
        is_copied = shapes.on_gpu and self.shard is None and model.part_tokens.get(0, 1) > 1
        self.full_table = np.full(table_size, SPARE_BLOCK, np.int32) if is_copied else None
        self.slots = np.full((rows, 2), SPARE_BLOCK, np.int32)  # Of SSM state: the live one, and the snapshot.
        self.options = np.zeros(rows, _OPTIONS)
        self.plain_from = np.zeros(rows, np.int32)  # The first position whose token needs none of the options.
        self.scored_length = np.zeros(rows, np.int32)  # How many of its first tokens' logits give prompt logprobs,
        self.top_scores = np.zeros(rows, np.int32)  # and with how many alternatives.
        self.stop_ids = np.zeros((rows, MAX_STOP_TOKENS), np.int64)
        self.biases = [np.empty((0, 2))] * rows
        self.allowed: dict[int, NDArray[np.uint8]] = {}  # For a row that has bans, their bitmask,
        self.bad_words: dict[int, Ints] = {}  # and their words, with -1 before the shorter ones.
        self._streams, self._settings = np.zeros(rows, np.uint64), np.zeros((rows, 4), np.float32)
        # Under M-RoPE, the tokens up to a sequence's last image have three positions each, and the rest an offset.
        self._has_mrope = bool(model.images and model.images.axes)
        self._mrope_offsets, self._images_ends = np.zeros((2, rows), np.int32)
        self._mrope_positions: dict[int, Ints] = {}

    def update(self, step: Step) -> None:
        """Write the step's new sequences and blocks to the tables."""
        for sequence in step.joined:
            self._join(sequence)
        if step.joined:
            write_runs(self.tokens, [(sequence.row, 0, sequence.tokens) for sequence in step.joined])
        if any(sequence.sampling for sequence in step.joined):
            stage_into(self.streams, self._streams.view(np.int64))
            stage_into(self.settings, self._settings)
        for group, changes in zip(self._groups, step.blocks, strict=False):  # A warm-up step has no blocks.
            if group.kind is CacheKind.STATE:
                _write_on_host(self.slots, changes.table_writes)
            elif changes.table_writes:
                write_runs(self.block_tables[group.window], changes.table_writes)
                if self.full_table is not None and not group.window:
                    _write_on_host(self.full_table, changes.table_writes)

    def mrope_positions(self, rows: Ints, positions: Ints) -> Ints:
        """These tokens' time, row and column, as [tokens, 3]."""
        result = np.repeat((positions + self._mrope_offsets[rows])[:, None], 3, axis=1)
        before_offset = positions < self._images_ends[rows]
        for row in set(rows[before_offset].tolist()):
            in_row = before_offset & (rows == row)
            result[in_row] = self._mrope_positions[row][:, positions[in_row]].T
        return result

    def _join(self, sequence: Sequence) -> None:
        row = sequence.row
        self.attends[row] = self.shard in (None, sequence.shard)
        self._mrope_positions.pop(row, None)
        self._mrope_offsets[row] = self._images_ends[row] = 0
        if sequence.images and self._has_mrope:
            self._mrope_positions[row], self._mrope_offsets[row] = rotary_positions(sequence.images)
            self._images_ends[row] = sequence.images_end
        self.scored_length[row] = 0 if sequence.top_scores is None else len(sequence.tokens) - 1
        self.top_scores[row] = sequence.top_scores or 0
        if sequence.sampling:
            self._set_sampling(row, sequence.prompt_length, sequence.sampling)

    def _set_sampling(self, row: int, prompt_length: int, sampling: Sampling) -> None:
        seed, choice = np.array([[sampling.seed], [sampling.choice]], np.uint64)
        self._streams[row] = mix(mix(seed, np.zeros_like(seed)), choice)[0]
        self._settings[row] = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        min_length = prompt_length + sampling.min_tokens if sampling.stop_token_ids else 0
        logprobs = -1 if sampling.logprobs is None else sampling.logprobs
        steering = bool(sampling.logit_bias), bool(sampling.bans), bool(sampling.grammar)
        self.options[row] = sampling.penalties, prompt_length, min_length, logprobs, *steering
        eager_tokens = np.inf if logprobs >= 0 or sampling.logit_bias else sampling.tokens_that_read_history
        self.plain_from[row] = min(prompt_length + eager_tokens, np.iinfo(np.int32).max)
        self.stop_ids[row] = np.resize(sampling.stop_token_ids, MAX_STOP_TOKENS)
        self.biases[row] = np.array(sampling.logit_bias).reshape(-1, 2)
        if sampling.bans:
            bitmask, words = sampling.bans
            self.allowed[row] = np.frombuffer(bytes.fromhex(bitmask), np.uint8)
            padded = [[-1] * (_WORD_WIDTH - len(word)) + list(word) for word in words]
            self.bad_words[row] = np.array(padded, np.int32).reshape(-1, _WORD_WIDTH)


def _write_on_host(table: Ints, writes: list[TableWrite]) -> None:
    for row, first, values in writes:
        table[row, first : first + len(values)] = values


def write_runs(table: torch.Tensor, writes: list[TableWrite]) -> None:
    """Write runs of values into the rows of a table on the device, all in one copy."""
    rows, firsts, runs = zip(*writes, strict=True)
    run, offset = expand_counts(np.array([len(values) for values in runs]))
    entries = np.array([np.take(rows, run), np.take(firsts, run) + offset, np.concatenate(runs)], np.int32)
    row_indexes, column_indexes, values = stage(entries, table.device)
    table[row_indexes, column_indexes] = values
