"""What the layers with recurrent state have in common."""

from abc import ABC
from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from ekiden.cache.layout import CacheSpec, Segment
from ekiden.models.layers import Mixer
from ekiden.models.shards import Shape
from ekiden.parallel.ranks import Ranks


class RecurrentMixer(Mixer, ABC):
    """It keeps some float32 tensors for each sequence, in a slot."""

    def _declare_state(self, ranks: Ranks, **shapes: Shape) -> None:
        """Name the tensors of one TP slice, which the cache takes for a head. Peers compare the names."""
        self._shapes = list(map(torch.Size, shapes.values()))
        segments = tuple(map(Segment, shapes, (shape.numel() for shape in self._shapes)))
        size = torch.float32.itemsize
        self.cache = [CacheSpec("state", 1, segments, size, ranks.own_slices, recurrent=True, all_heads=ranks.slices)]

    def _shaped(self, pages: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        return (
            page[:, :, : shape.numel()].unflatten(2, shape) for page, shape in zip(pages, self._shapes, strict=True)
        )


def local_rows(ranks: Ranks, sizes: Sequence[int]) -> Sequence[int]:
    """Return this rank's rows of a tensor that holds parts of these sizes end to end."""
    if ranks.size == 1:
        return range(sum(sizes))
    shards = ((sum(sizes[:index]), ranks.padded_share(size)) for index, size in enumerate(sizes))
    return tuple(chain(*(range(start + rows.start, start + rows.stop) for start, rows in shards)))
