"""Runs a vision tower on packed images, from one CUDA graph for each token budget."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ekiden.encoder_service.buffers import Buffers
from ekiden.encoder_service.packing import find_budget, pack
from ekiden.engine.graphs import Cut, capture
from ekiden.models.vision.patches import PatchBatch, Patches
from ekiden.models.vision.tower import Tower


class GraphStatistics(NamedTuple):
    hits: int  # Of images.
    misses: int
    graphs: int
    budgets: tuple[int, ...]

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class LoadedBatch(NamedTuple):
    images: Sequence[Patches]
    buffers: Buffers
    batch: PatchBatch
    budget: int | None


class EncoderGraphs:
    """Packs and encodes images. Make it and call it on one thread, whose current stream it uses."""

    def __init__(
        self, tower: Tower, budgets: Sequence[int], max_images: int, eager: bool, batch_tokens: int = 0
    ) -> None:
        """With `eager`, as on a CPU, images are packed in the same way and count as misses.

        A budget beyond `batch_tokens` serves only images that go alone.
        """
        self._tower, self._budgets, self._max_images = tower, tuple(sorted(set(budgets))), max_images
        self._batch_tokens = batch_tokens or self._budgets[-1]
        self._buffers = Buffers(tower, self._budgets[-1])
        self._hits = self._misses = 0
        captured = () if eager else self._budgets[::-1]
        self._graphs = dict(zip(captured, capture(map(self._padded_pass, captured), len(captured)), strict=True))

    @property
    def statistics(self) -> GraphStatistics:
        return GraphStatistics(self._hits, self._misses, len(self._graphs), self._budgets)

    def pack(self, sizes: Sequence[int]) -> list[list[int]]:
        return pack(sizes, self._batch_tokens, self._max_images)

    def encode(self, images: Sequence[Patches]) -> list[torch.Tensor]:
        """Each image's embedding, in order. They are the caller's to keep."""
        embeddings: dict[int, torch.Tensor] = {}
        for batch in self.pack([image.tokens for image in images]):
            embeddings.update(zip(batch, self.run(self.load([images[index] for index in batch])), strict=True))
        return [embeddings[index] for index in range(len(images))]

    def load(self, images: Sequence[Patches]) -> LoadedBatch:
        """Copy one of `pack`'s batches into the input buffers. It must run before the next is loaded."""
        tokens = sum(image.tokens for image in images)
        budget = find_budget(self._budgets, tokens)
        buffers = self._buffers if budget else Buffers(self._tower, tokens)
        return LoadedBatch(images, buffers, buffers.fill(images), budget)

    def run(self, loaded: LoadedBatch, pause: Cut = lambda: None) -> Sequence[torch.Tensor]:
        """Encode a batch. An image beyond `batch_tokens` calls `pause` after about each batch's worth of work."""
        images, buffers, batch, budget = loaded
        pieces, blocks = math.ceil((batch.packed.tokens / self._batch_tokens) ** 2), len(self._tower.blocks)

        def before_block(index: int) -> None:
            if index and index * pieces // blocks > (index - 1) * pieces // blocks:
                pause()

        if budget in self._graphs:
            for index, graph in enumerate(self._graphs[budget][0]):
                before_block(index)
                graph.replay()
            self._hits += len(images)
        else:
            self._tower.forward(batch, buffers.out[: batch.packed.tokens], before_block)
            self._misses += len(images)
        return buffers.take(images)

    def reset_statistics(self) -> None:
        self._hits = self._misses = 0

    def _padded_pass(self, budget: int) -> Callable[[Cut], None]:
        """A pass beyond `batch_tokens` gets a graph for each block."""
        batch, out, is_long = self._buffers.view(budget), self._buffers.out[:budget], budget > self._batch_tokens
        return lambda cut: self._tower.forward(batch, out, lambda index: cut() if index and is_long else None)
