"""A vision tower's inputs and outputs at fixed addresses, as CUDA graphs need them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden.kernels.launch import stage
from ekiden.kernels.vision.attention import Segments, count_query_rows, list_segment_tiles
from ekiden.kernels.vision.packed import Packed
from ekiden.models.vision.patches import PatchBatch, Patches
from ekiden.models.vision.tower import Tower


class Buffers:
    def __init__(self, tower: Tower, tokens: int) -> None:
        shape, weight = tower.shape, tower.stem.weight
        self._per_token, self._device = shape.per_token, weight.device
        patches = tokens * shape.per_token
        self._pixels = weight.new_zeros(tower.frames, patches, 3 * shape.size**2, dtype=torch.uint8)
        self._per_patch = {
            "places": weight.new_zeros(patches, 2, dtype=torch.int32),
            "taps": weight.new_zeros(patches, 4, dtype=torch.int32),
            "tap_weights": weight.new_zeros(patches, 4),
        }
        kinds = (False, True) if shape.window else (False,)
        self._query_rows = [count_query_rows(tower.head_dim, weight.dtype, weight.device, kind) for kind in kinds]
        # No segment has more tiles than patches.
        self._tiles = weight.new_zeros(len(kinds), 1 + patches, 4, dtype=torch.int32)
        self._real_tokens = weight.new_zeros(1, dtype=torch.int32)
        self.out = weight.new_empty(tokens, tower.embedding_size)

    def view(self, tokens: int, images: Sequence[Patches] = ()) -> PatchBatch:
        """A batch of this many tokens, padding included."""
        segments = tuple(
            Segments(np.concatenate([image.segments[kind] for image in images] or [np.zeros(0, np.int32)]), *own)
            for kind, own in enumerate(zip(self._tiles, self._query_rows, strict=True))
        )
        packed = Packed(tokens, self._real_tokens, tuple(image.tokens for image in images))
        inputs = {name: buffer[: tokens * self._per_token] for name, buffer in self._per_patch.items()}
        return PatchBatch(packed, self._pixels[:, : tokens * self._per_token], segments=segments, **inputs)

    def fill(self, images: Sequence[Patches]) -> PatchBatch:
        """Copy the images in. What lies past them is stale, and no attention tile covers it."""
        batch = self.view(sum(image.tokens for image in images), images)
        only_pictures = all(len(image.pixels) == 1 for image in images)
        for frame, buffer in enumerate(batch.pixels):
            if frame and only_pictures:  # Their pixels cross to the device once.
                buffer.copy_(batch.pixels[0])
            else:
                _copy_in(buffer, [image.pixels[frame % len(image.pixels)] for image in images])
        for name, buffer in self._per_patch.items():
            _copy_in(buffer, [getattr(image, name) for image in images])
        for lengths, buffer, query_rows in batch.segments:
            _copy_in(buffer, [list_segment_tiles(lengths, query_rows)])
        self._real_tokens.fill_(batch.packed.tokens)
        return batch

    def take(self, images: Sequence[Patches]) -> tuple[torch.Tensor, ...]:
        """A copy of each image's embedding, in the order of its tokens in a prompt."""
        sizes = [image.tokens for image in images]
        starts = np.cumsum(sizes) - sizes
        order = np.concatenate([start + image.order for start, image in zip(starts, images, strict=True)])
        return self.out.index_select(0, stage(order, self._device)).split(sizes)


def _copy_in(buffer: torch.Tensor, parts: Sequence[NDArray[Any]]) -> None:
    """Concatenate arrays into the buffer, by way of pinned memory that PyTorch reuses once the copy has run."""
    target = buffer[: sum(map(len, parts))]
    host = torch.empty(target.shape, dtype=torch.from_numpy(parts[0]).dtype, pin_memory=target.is_cuda)
    np.concatenate(parts, out=host.numpy())
    # A copy that also converts would do so on the host, and wait.
    target.copy_(host if host.dtype == target.dtype else host.to(target.device, non_blocking=True), non_blocking=True)
