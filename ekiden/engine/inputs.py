"""The runner's persistent input buffers (token ids, block tables), and each step's batch and attention metadata."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ekiden.cache.layout import CacheKind, round_up
from ekiden.engine.attention_group import AttentionGroup, write_runs
from ekiden.engine.rope_cache import RopeCache
from ekiden.engine.shapes import GRAPH_PROMPTS, StepShapes
from ekiden.engine.ssm_metadata import SsmMetadata
from ekiden.kernels.attention.metadata import Chunks, Ints, choose_split, expand_counts, list_tiles
from ekiden.kernels.attention.paged import TILE_ROWS
from ekiden.kernels.launch import stage
from ekiden.models.layers import Batch, GroupBatch
from ekiden.models.model import Model
from ekiden.scheduler.step import Step


class PreparedBatch(NamedTuple):
    batch: Batch
    last_tokens: Ints  # For each chunk, the index of its last token in the batch.
    replayable: bool  # Whether the batch has the size and the addresses of a graph's.


class _BatchShape(NamedTuple):
    """The counts that fix a step's kernel grids and buffer addresses."""

    tokens: int
    split: int
    tiles: int
    sequences: int


class Inputs:
    """Holds the sequences' tokens and block tables on the device, and prepares each step's batch.

    Tokens stay on the device from being sampled to being embedded, so no step waits for the one before.
    """

    def __init__(self, model: Model, shapes: StepShapes, cache: Mapping[int, Any], device: torch.device) -> None:
        self._shapes, self._device, layout = shapes, device, model.layout
        self.splits_attention = True  # Whether short chunks may use split-KV attention, with segments in parallel.
        self._tile_tokens = max(1, TILE_ROWS // model.heads.group)
        self._padding_row = shapes.max_requests
        self.tokens = torch.zeros(shapes.max_requests + 1, shapes.max_length + 1, dtype=torch.int32, device=device)
        self._rope_cache = RopeCache(model, shapes, device)
        self.attention_groups = [
            AttentionGroup(model, shapes, group.window, cache[model.first_attention[group.window]])
            for group in layout.groups
            if group.kind is not CacheKind.STATE
        ]
        has_state = layout.groups[-1].kind is CacheKind.STATE
        self._ssm_metadata = SsmMetadata(shapes, layout.page_tokens, device) if has_state else None
        self._partials = torch.empty(shapes.attention_parts, model.heads.queries, model.heads.width + 4, device=device)
        tokens = round_up(shapes.padded(shapes.max_step_tokens), 4)
        self._buffer = torch.empty(2 * tokens + 4 * (tokens + GRAPH_PROMPTS), dtype=torch.int32, device=device)

    def update(self, step: Step) -> None:
        """Write the step's new sequences and blocks to the tables."""
        for sequence in step.joined:
            self._rope_cache.join(sequence)
        write_runs(self.tokens, [(sequence.row, 0, sequence.tokens) for sequence in step.joined])
        for group, changes in zip((*self.attention_groups, self._ssm_metadata), step.blocks, strict=False):
            assert group
            group.update(changes.table_writes)

    def token_ids(self, batch: Batch) -> torch.Tensor:
        return self.tokens[batch.rows, batch.positions]

    def prepare(self, chunks: Chunks) -> PreparedBatch:
        if self._shapes.on_gpu:
            return self._prepare_on_gpu(chunks, 0)
        rows, positions = map(torch.from_numpy, host := _list_tokens(chunks))
        groups = {group.window: group.on_cpu(rows, positions) for group in self.attention_groups}
        ssm_metadata = self._ssm_metadata.describe(chunks, len(chunks.rows)) if self._ssm_metadata else None
        batch = Batch(rows, positions, groups, self._rope_cache.look_up(*host, positions), ssm_metadata)
        return PreparedBatch(batch, np.cumsum(chunks.counts) - 1, False)

    def padding(self, size: int) -> Batch:
        """A batch with the size and addresses of a graph's, which touches only the spare block."""
        return self._prepare_on_gpu(Chunks(np.array([self._padding_row]), np.array([0]), np.array([1])), size).batch

    def _prepare_on_gpu(self, chunks: Chunks, min_tokens: int) -> PreparedBatch:
        widest = self.attention_groups[0].window  # No other group has more parts.
        is_split = choose_split(chunks, len(self._partials) if self.splits_attention else 0, widest)
        order = np.argsort(~is_split, kind="stable")
        ordered = chunks.take(order)
        rows, positions = _list_tokens(ordered)
        last_tokens = np.empty_like(chunks.counts)
        last_tokens[order] = np.cumsum(ordered.counts) - 1
        split = int(chunks.counts[is_split].sum())
        tiles = list_tiles(chunks.take(np.flatnonzero(~is_split)), split, self._tile_tokens)

        shape, replayable = self._pad(_BatchShape(len(rows), split, len(tiles), len(order)), min_tokens)
        stride = round_up(shape.tokens, 4)  # Kernels are compiled for addresses aligned to 16 bytes.
        per_token = np.repeat(np.array([[self._padding_row], [0]], np.int32), stride, axis=1)
        per_token[:, : len(rows)] = rows, positions
        empty_tiles = np.zeros(4 * (shape.tiles - len(tiles)), np.int32)
        words = stage(np.concatenate([per_token.ravel(), tiles.ravel(), empty_tiles]), self._device)
        by_token, by_tile = self._buffer[: len(words)].copy_(words).tensor_split([2 * stride])

        device_rows, device_positions = by_token.view(2, stride)[:, : shape.tokens]
        work = rows[:split], positions[:split], shape.split, by_tile.view(shape.tiles, 4), self._partials
        groups = {
            group.window: GroupBatch(group.places(device_rows, device_positions), group.gpu_metadata(*work))
            for group in self.attention_groups
        }
        cos_sin = self._rope_cache.look_up(per_token[0, : shape.tokens], per_token[1, : shape.tokens], device_positions)
        ssm_metadata = self._ssm_metadata.describe(ordered, shape.sequences) if self._ssm_metadata else None
        batch = Batch(device_rows, device_positions, groups, cos_sin, ssm_metadata)
        return PreparedBatch(batch, last_tokens, replayable)

    def _pad(self, unpadded: _BatchShape, min_tokens: int) -> tuple[_BatchShape, bool]:
        """Pad to the shape of the smallest CUDA graph that holds the step. Also returns whether there is one."""
        size = next((size for size in self._shapes.graph_sizes if size >= max(unpadded.tokens, min_tokens)), None)
        if size and self._shapes.samples and not self.splits_attention:
            return _BatchShape(size, 0, size, size), True
        if size and self._shapes.samples and not unpadded.tiles:
            return _BatchShape(size, size, 0, size), True
        if size and not self._shapes.samples and unpadded.sequences <= GRAPH_PROMPTS:
            sequences = min(size, GRAPH_PROMPTS)  # Each may end in a partial tile.
            return _BatchShape(size, 0, size // self._tile_tokens + sequences, sequences), True
        return unpadded._replace(tokens=self._shapes.padded(unpadded.tokens)), False


def _list_tokens(chunks: Chunks) -> tuple[Ints, Ints]:
    """Each token's row and position."""
    chunk, offset = expand_counts(chunks.counts)
    return chunks.rows[chunk], (chunks.starts[chunk] + offset).astype(np.int32)
