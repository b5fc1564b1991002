"""A step's inputs. The host packs its tokens and work lists into one buffer, and the device makes a batch of that.

Each list's address depends only on the batch's shape, so a CUDA graph of that shape finds it.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.cache.layout import round_up
from ekiden.engine.request_state import RequestState
from ekiden.engine.shapes import BatchShape, StepShapes
from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.metadata import (
    PART_FIELDS,
    Chunks,
    GpuAttentionMetadata,
    Ints,
    choose_split,
    count_shared_segments,
    expand_counts,
    list_parts,
    list_tiles,
    most_segments,
    tile_tokens,
)
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata
from ekiden.kernels.launch import stage_into
from ekiden.kernels.sampling.sample import Draws
from ekiden.kernels.ssm.runs import RUN_FIELDS
from ekiden.models.layers import AttentionKind, Batch, GroupBatch, ImageTokens
from ekiden.models.model import ImageFormat, Model
from ekiden.models.rotary import Rotary

_ALIGNMENT = 4  # Kernels are compiled for addresses aligned to 16 bytes.
# A GPU's steps recur in its graphs' shapes. A CPU's have ever new ones, so it keeps only those of a step.
_GPU_PACKINGS, _CPU_PACKINGS = 256, 8


class Loaded(NamedTuple):
    """A step whose inputs are on their way to the device."""

    shape: BatchShape
    first_tokens: Ints  # For each chunk, the index of its first token in the batch.
    replayable: bool  # Whether the shape is a graph's.
    sample_rows: Ints
    sample_positions: Ints  # Of the tokens to draw.


class _Packing(NamedTuple):
    """Where each list lies in the buffer."""

    sections: dict[str, slice]
    padding: Ints  # The buffer's words for a batch of nothing but padding.


class Inputs:
    def __init__(
        self,
        model: Model,
        shapes: StepShapes,
        state: RequestState,
        cache: Mapping[int, Any],
        embeddings: torch.Tensor | None = None,
    ) -> None:
        """`embeddings` are the rows of the pool of images' embeddings, if the worker has one."""
        self._model, self._shapes, self._state, self._cache = model, shapes, state, cache
        self._embeddings, device, self.hidden_size = embeddings, state.tokens.device, model.hidden_size
        self._tables = {window: table for window, table in state.block_tables.items() if window in model.part_tokens}
        self._has_state = any(spec.recurrent for spec in model.layout.specs)
        self._tile_sizes = sorted({tile_tokens(kind.heads.group) for kind in model.first_attention})
        self._max_keys = model.most_keys or shapes.max_length
        self._rope_tables = {rotary: rotary.table(shapes.max_length).to(device) for rotary in model.rotaries}
        self._format, heads = model.images or ImageFormat(), model.widest_heads
        self._mrope_axes = torch.tensor(2 * self._format.axes, device=device) if self._format.axes else None
        self._partials = torch.empty(shapes.attention_parts, heads.queries, heads.width + 4, device=device)
        self._packing = lru_cache(_GPU_PACKINGS if shapes.on_gpu else _CPU_PACKINGS)(self._pack)
        self.hopper_forms = True  # Graphs depend on it.
        self.use_split_attention(True)
        tokens = shapes.padded(shapes.max_step_tokens)
        largest = self._packing(BatchShape(tokens, tokens, 2 * tokens, tokens, images=True))
        words = len(largest.padding) + PART_FIELDS * len(self._partials)
        # Behind the lists there may follow which of their words are positions, and the row of each.
        self._buffer = torch.zeros(3 * words, dtype=torch.int32, device=device)
        self._position_words, self._ones = self._buffer[:0], torch.ones(words, dtype=torch.int32, device=device)
        self.can_advance = list(self._tables) == [0] and state.shard is None
        self._sample_sections = largest.sections  # The samples' lists come first, at the same place in every shape.
        self.later_samples = self._buffer[largest.sections["later samples"]]  # For each, how many more its row has.

    def use_split_attention(self, allowed: bool) -> None:
        """Set whether short chunks may use split-KV attention, with segments in parallel. Graphs depend on it."""
        shapes, self._split_slots = self._shapes, len(self._partials) if allowed else 0
        replays = self._has_state and shapes.max_drafts > 0  # Then streams have up to twice as many tokens as samples.
        stream_tokens = max(shapes.largest_stream_size, shapes.padded((1 + replays) * shapes.max_samples))
        self._most_split = stream_tokens if self._split_slots else 0
        self.graph_shapes = shapes.graph_shapes(self._tile_sizes[0], self._most_split, self._embeddings is not None)

    def load(
        self,
        chunks: Chunks,
        samples: Ints,
        embedded: Sequence[tuple[int, int, int]] = (),
        follows_drafts: bool = False,
        advances: int = 0,
    ) -> Loaded:
        """Queue the copy of a step's lists. `samples` has a count for each chunk, and the next two are as in `Step`.

        If `can_advance`, the lists also serve after this many calls of `advance`.
        """
        if advances:  # The lists are those of the last positions. At earlier ones a part may be empty.
            chunks = chunks._replace(starts=chunks.starts + advances)
        two_way = {chunk for chunk, _, _ in embedded} if self._format.two_way_tokens else ()
        order, num_split = self._order(chunks, two_way)
        ordered = chunks.take(order)
        firsts = ordered.counts.cumsum() - ordered.counts
        first_tokens = np.empty_like(chunks.counts)
        first_tokens[order] = firsts
        rows, positions = _list_tokens(ordered)
        split = len(rows) if num_split == len(firsts) else int(firsts[num_split])
        sampling, nth = expand_counts(samples)
        offsets = (chunks.counts - samples)[sampling] + nth.astype(np.int32)
        lists: dict[str, NDArray[Any]] = {
            "sample tokens": first_tokens[sampling] + offsets,
            "sample rows": chunks.rows[sampling],
            "sample positions": chunks.starts[sampling] + offsets + 1,
            "later samples": samples[sampling] - 1 - nth,
            "rows": rows,
            "positions": positions,
        }
        own_positions = positions
        if self._state.shard is not None:  # Another rank's token attends to one key, in the spare block.
            lists["attends"] = self._state.attends[rows]
            lists["own positions"] = own_positions = positions * lists["attends"]
        for size in self._tile_sizes if self._shapes.on_gpu and split < len(rows) else ():
            tiles = list_tiles(ordered.take(slice(num_split, None)), split, size)
            lists[f"tiles {size}"] = tiles * self._state.attends[tiles[:, 1:2]]
        for window in self._tables if split else ():
            parts = self._list_parts(rows[:split], np.minimum(own_positions[:split], self._max_keys - 1), window)
            lists[f"parts {window}"], lists[f"first parts {window}"] = parts
        if self._mrope_axes is not None:
            # A video can outrun its tokens. A router allows for that, but may not know of a worker's shorter context.
            lists["mrope"] = np.minimum(self._state.mrope_positions(rows, positions), self._shapes.max_length - 1)
        if self._has_state:
            lists["ssm"] = self._ssm_metadata(ordered, firsts, samples[order])
        if embedded:
            chunk, offset, pool_row = np.array(embedded).T
            lists["images"] = np.full(len(rows), -1)
            lists["images"][first_tokens[chunk] + offset] = pool_row
        if two_way:
            lists["ahead"] = _count_ahead(rows, lists["images"] >= 0)

        sequences, most_tiles = max(len(firsts), len(sampling)), len(lists.get(f"tiles {self._tile_sizes[0]}", ()))
        exact = BatchShape(len(rows), split, most_tiles, sequences, bool(embedded))
        graph = self.graph_shapes.holding(exact)
        words = self._to_words(shape := graph or exact._replace(tokens=self._shapes.padded(exact.tokens)), lists)
        if follows_drafts or advances:
            self._copy_moved_back(words, self._list_position_words(shape, lists), advances, follows_drafts)
        else:
            stage_into(self._buffer[: len(words)], words)
        return Loaded(shape, first_tokens, graph is not None, lists["sample rows"], lists["sample positions"])

    def advance(self) -> None:
        """Move every loaded token on by one position."""
        self._buffer.index_add_(0, self._position_words, self._ones[: len(self._position_words)])

    def load_padding(self, shape: BatchShape) -> None:
        """Load a batch that touches only the spare blocks."""
        padding = self._packing(shape).padding
        stage_into(self._buffer[: len(padding)], padding)

    def batch(self, shape: BatchShape) -> Batch:
        """The loaded batch. On a GPU this reads nothing on the host, so a graph can capture it."""
        lists = {name: self._buffer[section] for name, section in self._packing(shape).sections.items()}
        rows, positions, groups = lists["rows"], lists["positions"], {}
        own_positions = positions if self._state.shard is None else lists["own positions"]
        for kind in self._model.first_attention:
            is_two_way = len(lists["ahead"]) and (kind.window or self._format.two_way_without_window)
            places = self._places(kind, rows, own_positions, lists["ahead"] if is_two_way else None)
            groups[kind] = GroupBatch(places, self._attention_metadata(kind, places, lists))
        if self._mrope_axes is None:
            cos_sin = self.cos_sin(positions)
        else:
            by_pair = lists["mrope"].view(-1, 3).long().index_select(1, self._mrope_axes)
            cos_sin = {rotary: rotary.widen(table.gather(0, by_pair)) for rotary, table in self._rope_tables.items()}
        images = None
        if shape.images and self._embeddings is not None:
            images = ImageTokens(lists["images"], self._embeddings.unflatten(1, (-1, self._model.hidden_size)))
        return Batch(rows, positions, groups, cos_sin, lists["ssm"].view(-1, RUN_FIELDS), images, lists["attends"])

    def places(self, shape: BatchShape) -> tuple[torch.Tensor, torch.Tensor]:
        """The loaded tokens' rows and positions."""
        sections = self._packing(shape).sections
        return self._buffer[sections["rows"]], self._buffer[sections["positions"]]

    def batch_to_cache(self, rows: torch.Tensor, positions: torch.Tensor) -> Batch:
        """A batch of any tokens, which is enough to write their KV cache but not to attend."""
        groups = {kind: GroupBatch(self._places(kind, rows, positions), None) for kind in self._model.first_attention}
        return Batch(rows, positions, groups, self.cos_sin(positions), rows[:0])

    def cos_sin(self, positions: torch.Tensor) -> dict[Rotary, torch.Tensor]:
        return {rotary: rotary.widen(table.index_select(0, positions)) for rotary, table in self._rope_tables.items()}

    def sample_tokens(self, count: int) -> torch.Tensor:
        """For the first `count` samples, the index in the batch of the token whose logits they are drawn from."""
        return self._buffer[self._sample_sections["sample tokens"]][:count]

    def draws(self, count: int) -> Draws:
        rows, positions = (self._buffer[self._sample_sections[f"sample {name}"]] for name in ("rows", "positions"))
        return Draws(self._state.streams, self._state.settings, rows[:count], positions[:count])

    def _places(
        self, kind: AttentionKind, rows: torch.Tensor, positions: torch.Tensor, ahead: torch.Tensor | None = None
    ) -> TokenPlaces:
        return TokenPlaces(
            self._tables[kind.window], rows, positions, self._model.layout.page_tokens, kind.window, ahead
        )

    def _order(self, chunks: Chunks, tiled: Collection[int]) -> tuple[NDArray[np.intp] | slice, int]:
        """The chunks' order in the batch, and how many run split-KV. Those come first, grouped by their first block."""
        if not self._split_slots:
            return slice(None), 0
        widest = next(iter(self._tables))  # No other window has more parts.
        is_split = choose_split(chunks, self._split_slots, widest, self._most_split, tiled)
        num_split, table = int(np.count_nonzero(is_split)), self._state.full_table
        if table is not None and num_split > 1:
            return np.lexsort((table[chunks.rows, 0], ~is_split)), num_split
        return slice(None) if num_split == len(is_split) else np.argsort(~is_split, kind="stable"), num_split

    def _list_parts(self, rows: Ints, positions: Ints, window: int) -> tuple[Ints, Ints]:
        shared = None
        if (table := self._state.full_table) is not None and not window and len(rows) > 1:
            shared = count_shared_segments(table, self._model.layout.page_tokens, rows, positions)
        return list_parts(rows, positions, window, self._model.part_tokens[window], shared)

    def _ssm_metadata(self, chunks: Chunks, first_tokens: Ints, samples: Ints) -> Ints:
        page_tokens, (live, snapshot) = self._model.layout.page_tokens, self._state.slots[chunks.rows].T
        without_drafts = chunks.counts - np.maximum(samples - 1, 0)
        last_boundary = (chunks.starts + without_drafts) // page_tokens * page_tokens
        snapshot_after = np.maximum(last_boundary - chunks.starts, 0) * (snapshot != SPARE_BLOCK)
        return np.array([first_tokens, chunks.counts, live, snapshot, snapshot_after, without_drafts]).T

    def _attention_metadata(
        self, kind: AttentionKind, places: TokenPlaces, lists: Mapping[str, torch.Tensor]
    ) -> GpuAttentionMetadata | CpuAttentionMetadata | None:
        if self._shapes.on_gpu:
            parts, first_parts = lists[f"parts {kind.window}"], lists[f"first parts {kind.window}"]
            tiles = lists[f"tiles {tile_tokens(kind.heads.group)}"]
            return GpuAttentionMetadata(
                parts, first_parts, tiles.view(len(tiles) // 4, 4), self._partials, self.hopper_forms
            )
        pages = self._cache[self._model.first_attention[kind]]
        slices = self._model.weights.ranks.own_slices
        return CpuAttentionMetadata(places, pages, kind.heads.group, slices) if isinstance(pages, KVPages) else None

    def _pack(self, shape: BatchShape) -> _Packing:
        """Give each list its place. The last, the widest window's parts, is as long as each step makes it."""
        samples, padding_row = self._shapes.padded(self._shapes.max_samples), self._state.padding_row
        widest, *narrower = self._tables
        sizes_and_padding = {
            "sample tokens": (samples, 0),
            "sample rows": (samples, padding_row),
            "sample positions": (samples, 1),
            "later samples": (samples, 0),
            "rows": (shape.tokens, padding_row),
            "positions": (shape.tokens, 0),
            **dict.fromkeys(("attends", "own positions"), (shape.tokens * (self._state.shard is not None), 0)),
            "mrope": (3 * shape.tokens * (self._mrope_axes is not None), 0),
            "images": (shape.tokens * shape.images, -1),
            "ssm": (RUN_FIELDS * min(shape.sequences, self._shapes.max_requests) * self._has_state, 0),
            "ahead": (shape.tokens * (shape.images and self._format.two_way_tokens > 0), 0),
            **{f"tiles {size}": (4 * shape.tiles, 0) for size in self._tile_sizes},
            **{f"first parts {window}": (shape.split, -1) for window in self._tables},
            **{f"parts {window}": (PART_FIELDS * (1 + shape.split * most_segments(window)), 0) for window in narrower},
            f"parts {widest}": (_ALIGNMENT, 0),
        }
        sections, end = {}, 0
        for name, (size, _) in sizes_and_padding.items():
            sections[name], end = slice(end, end + size), end + round_up(size, _ALIGNMENT)
        words = [np.full(round_up(size, _ALIGNMENT), value, np.int32) for size, value in sizes_and_padding.values()]
        return _Packing(sections | {f"parts {widest}": slice(end - _ALIGNMENT, None)}, np.concatenate(words))

    def _to_words(self, shape: BatchShape, lists: Mapping[str, NDArray[Any]]) -> Ints:
        sections, padding = self._packing(shape)
        starts = [sections[name].start for name in lists]
        ends = [start + values.size for start, values in zip(starts, lists.values(), strict=True)]
        words = np.empty(max([len(padding), *ends]), np.int32)
        words[: len(padding)] = padding
        for start, end, values in zip(starts, ends, lists.values(), strict=True):
            words[start:end] = values.ravel()
        return words

    def _list_position_words(self, shape: BatchShape, lists: Mapping[str, NDArray[Any]]) -> Ints:
        """The indexes of the words that are positions, and below them the row of each."""
        sections = self._packing(shape).sections
        rows = {"positions": lists["rows"], "sample positions": lists["sample rows"]}
        if "mrope" in lists:
            rows["mrope"] = lists["rows"].repeat(3)
        places = [(sections[name].start + np.arange(len(own)), own) for name, own in rows.items()]
        for name, work in lists.items():
            if name.startswith(("parts", "tiles")):  # Both have a row and a position as their second and third field.
                items = np.arange(name.startswith("parts"), len(work))
                places.append((sections[name].start + items * work.shape[1] + 2, work[items, 1]))
        return np.concatenate(places, axis=1).astype(np.int32)

    def _copy_moved_back(self, words: Ints, position_words: Ints, advances: int, by_rejected: bool) -> None:
        """Copy the lists, less `advances` in each position, and less the drafts that its row has just rejected."""
        words[position_words[0]] -= advances
        copied = self._buffer[: len(words) + position_words.size]
        stage_into(copied, np.concatenate([words, *position_words]))  # As one, since the GPU waits for each copy.
        indexes, rows = copied[len(words) :].view(2, -1)
        self._position_words = indexes.long()  # A copy, as PyTorch writes to no tensor that holds its own indexes.
        if by_rejected:
            self._buffer.index_add_(0, self._position_words, self._state.rejected.index_select(0, rows), alpha=-1)


def _count_ahead(rows: Ints, is_image: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For each token, how many more of its image follow."""
    ends = np.flatnonzero(np.append(~(is_image[:-1] & is_image[1:]) | (rows[:-1] != rows[1:]), True))
    return np.repeat(ends, np.diff(ends, prepend=-1)) - np.arange(len(rows))


def _list_tokens(chunks: Chunks) -> tuple[Ints, Ints]:
    """Each token's row and position."""
    if (chunks.counts == 1).all():  # Streams alone, as in most steps.
        return chunks.rows, chunks.starts
    chunk, offset = expand_counts(chunks.counts)
    return chunks.rows[chunk], (chunks.starts[chunk] + offset).astype(np.int32)
