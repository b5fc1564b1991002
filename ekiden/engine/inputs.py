"""The runner's persistent input buffers (token ids, block tables), and each step's batch and attention metadata."""

from typing import NamedTuple

import numpy as np
import torch

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.layout import round_up
from ekiden.engine.rope_cache import RopeCache
from ekiden.engine.shapes import GRAPH_PROMPTS, StepShapes
from ekiden.engine.ssm_metadata import SsmMetadata
from ekiden.kernels.attention.kv_cache import KVPages, LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import (
    Chunks,
    GpuAttentionMetadata,
    Ints,
    choose_split,
    expand_counts,
    list_parts,
    list_tiles,
)
from ekiden.kernels.attention.paged import TILE_ROWS
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata
from ekiden.kernels.launch import stage
from ekiden.models.layers import Batch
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

    def __init__(self, model: Model, shapes: StepShapes, pages: KVPages | LatentPages, slots: int) -> None:
        self._shapes, self._pages = shapes, pages
        self.splits_attention = True  # Whether short chunks may use split-KV attention, with segments in parallel.
        self._device = device = pages[0].device
        self._gqa_group, self._page_tokens = model.heads.group, model.layout.page_tokens
        self._tile_tokens = max(1, TILE_ROWS // self._gqa_group)
        self._max_keys = model.most_keys or shapes.max_length
        self._padding_row = shapes.max_requests
        rows, blocks = shapes.max_requests + 1, model.layout.blocks_for(shapes.max_length)
        self.tokens = torch.zeros(rows, shapes.max_length + 1, dtype=torch.int32, device=device)
        self._block_table = torch.full((rows, blocks), SPARE_BLOCK, dtype=torch.int32, device=device)
        self._rope_cache = RopeCache(model, shapes, device)
        self._ssm_metadata = SsmMetadata(shapes, slots, self._page_tokens, device) if slots else None
        parts = shapes.attention_parts
        self._partials = torch.empty(parts, model.heads.queries, model.heads.width + 4, device=device)
        tokens = round_up(shapes.padded(shapes.max_step_tokens), 4)
        max_tiles = tokens + GRAPH_PROMPTS
        words = 3 * tokens + 4 * max_tiles + 4 * (parts + 1)
        self._buffer = torch.empty(words, dtype=torch.int32, device=device)

    def update(self, step: Step) -> None:
        """Write the step's new sequences, blocks and SSM slots to the tables."""
        for sequence in step.joined:
            self._rope_cache.join(sequence)
        if step.joined:
            rows = np.array([sequence.row for sequence in step.joined])
            sequence_indexes, positions = expand_counts(np.array([len(sequence.tokens) for sequence in step.joined]))
            tokens = np.concatenate([sequence.tokens for sequence in step.joined])
            self._write(self.tokens, np.stack([rows[sequence_indexes], positions, tokens]))
        if step.table_writes:
            self._write(self._block_table, np.array(step.table_writes).T)
        if self._ssm_metadata:
            self._ssm_metadata.update(step.slot_writes)

    def token_ids(self, batch: Batch) -> torch.Tensor:
        return self.tokens[batch.places.rows, batch.places.positions]

    def prepare(self, chunks: Chunks) -> PreparedBatch:
        if self._shapes.on_gpu:
            return self._prepare_on_gpu(chunks, 0)
        rows, positions = _list_tokens(chunks)
        places = TokenPlaces(self._block_table, torch.from_numpy(rows), torch.from_numpy(positions), self._page_tokens)
        attention = (
            CpuAttentionMetadata(places, self._pages, self._gqa_group) if isinstance(self._pages, KVPages) else None
        )
        ssm_metadata = self._ssm_metadata.describe(chunks, len(chunks.rows)) if self._ssm_metadata else None
        batch = Batch(places, attention, self._rope_cache.look_up(rows, positions, places.positions), ssm_metadata)
        return PreparedBatch(batch, np.cumsum(chunks.counts) - 1, False)

    def padding(self, size: int) -> Batch:
        """A batch with the size and addresses of a graph's, which touches only the spare block."""
        return self._prepare_on_gpu(Chunks(np.array([self._padding_row]), np.array([0]), np.array([1])), size).batch

    def _prepare_on_gpu(self, chunks: Chunks, min_tokens: int) -> PreparedBatch:
        is_split = choose_split(chunks, len(self._partials) if self.splits_attention else 0)
        order = np.argsort(~is_split, kind="stable")
        ordered = chunks.take(order)
        rows, positions = _list_tokens(ordered)
        last_tokens = np.empty_like(chunks.counts)
        last_tokens[order] = np.cumsum(ordered.counts) - 1
        split = int(chunks.counts[is_split].sum())
        parts, first_parts = list_parts(rows[:split], np.minimum(positions[:split], self._max_keys - 1))
        tiles = list_tiles(chunks.take(np.flatnonzero(~is_split)), split, self._tile_tokens)

        shape, replayable = self._pad(_BatchShape(len(rows), split, len(tiles), len(order)), min_tokens)
        stride = round_up(shape.tokens, 4)  # Kernels are compiled for addresses aligned to 16 bytes.
        per_token = np.repeat(np.array([[self._padding_row], [0], [-1]], np.int32), stride, axis=1)
        per_token[0, : len(rows)], per_token[1, : len(rows)], per_token[2, :split] = rows, positions, first_parts
        empty_tiles = np.zeros(4 * (shape.tiles - len(tiles)), np.int32)
        words = stage(np.concatenate([per_token.ravel(), tiles.ravel(), empty_tiles, parts.ravel()]), self._device)
        self._buffer[: len(words)] = words

        by_token, by_tile, by_part = self._buffer.tensor_split([3 * stride, 3 * stride + 4 * shape.tiles])
        views = by_token.view(3, stride)[:, : shape.tokens]
        attention = GpuAttentionMetadata(by_part, views[2, : shape.split], by_tile.view(shape.tiles, 4), self._partials)
        places = TokenPlaces(self._block_table, views[0], views[1], self._page_tokens)
        cos_sin = self._rope_cache.look_up(per_token[0, : shape.tokens], per_token[1, : shape.tokens], views[1])
        batch = Batch(
            places,
            attention,
            cos_sin,
            self._ssm_metadata.describe(ordered, shape.sequences) if self._ssm_metadata else None,
        )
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

    def _write(self, table: torch.Tensor, entries: Ints) -> None:
        rows, columns, values = stage(entries.astype(np.int32), self._device)
        table[rows, columns] = values


def _list_tokens(chunks: Chunks) -> tuple[Ints, Ints]:
    """Each token's row and position."""
    chunk, offset = expand_counts(chunks.counts)
    return chunks.rows[chunk], (chunks.starts[chunk] + offset).astype(np.int32)
