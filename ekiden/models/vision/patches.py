"""A resized picture, cut into the patches that a tower takes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ekiden.core.images import Detail, Layout
from ekiden.core.video_header import VideoHeader
from ekiden.kernels.attention.metadata import Ints
from ekiden.kernels.vision.attention import Segments
from ekiden.kernels.vision.packed import Packed

Tiles = NDArray[np.uint8]  # [tiles, height, width, 3]


class Fit(NamedTuple):
    """How a picture or a video will be resized. With its file, this fixes its embedding."""

    text: str  # What stands for the picture in a prompt, with one image token for each tile.
    tiles: int
    rows: int  # Rows and columns of tokens in a tile.
    columns: int
    longest_edge: int = 0  # To which it is scaled before it is cut into tiles.
    frames: tuple[int, ...] = ()  # The indexes of a video's frames, as many for each tile.
    times: tuple[int, ...] = ()  # These are as in `Layout`.
    replaces: str = ""
    repeats: str = ""

    def digest(self, file_key: bytes) -> bytes:
        """Name the embedding of the file with this key."""
        return hashlib.sha256(file_key + repr(self).encode()).digest()

    @property
    def layout(self) -> Layout:
        return Layout(self.text, self.rows, self.columns, self.times, self.replaces, self.repeats)

    @property
    def tokens(self) -> int:
        return self.tiles * self.rows * self.columns


class Resizer(Protocol):
    """A model's own way to fit a picture to its tower. Safe to call from several threads."""

    processor: Any  # The image processor of transformers.
    max_tokens: int

    def fit(self, width: int, height: int, detail: Detail) -> Fit: ...

    def resize(self, picture: Image.Image, fit: Fit) -> Tiles: ...


class VideoResizer(Protocol):
    """A model's own way to choose a video's frames and their size. Its `Resizer` then resizes each."""

    max_tokens: int

    def fit(self, video: VideoHeader, detail: Detail) -> Fit: ...


@dataclass(frozen=True)
class Patches:
    """A picture, or one tile of a video, on the host. A token's patches lie together, and a window's tokens do."""

    grid: tuple[int, int, int]  # Tiles, and the rows and columns of tokens in each.
    pixels: NDArray[np.uint8]  # [frames, patches, pixels of a patch * 3]. A picture has one frame.
    places: Ints  # [patches, 2]: row and column in the tile
    taps: Ints  # [patches, 4]: the rows of the learned table that make up the patch's position
    tap_weights: NDArray[np.float32]
    segments: tuple[Ints, ...]  # The lengths of the tiles, then those of the windows if there are any.
    order: NDArray[np.intp]  # Where each of the prompt's tokens lies here.
    first_token: int = 0  # Where its tokens start in its video's embedding.

    @property
    def tokens(self) -> int:
        return len(self.order)


class PatchBatch(NamedTuple):
    """The fields of `Patches`, for several images end to end on the device."""

    packed: Packed
    pixels: torch.Tensor
    places: torch.Tensor
    taps: torch.Tensor
    tap_weights: torch.Tensor
    segments: tuple[Segments, ...]


@dataclass(frozen=True)
class PatchShape:
    size: int  # Pixels on a patch's side.
    merge: int  # Patches on a token's side.
    learned: int = 1  # Positions on the side of the learned table.
    window: int = 0  # Tokens on a window's side.
    axial: bool = False  # Whether that table is no grid, but the positions of columns and then those of rows.

    @property
    def per_token(self) -> int:
        return self.merge**2

    @property
    def token_pixels(self) -> int:
        return (self.size * self.merge) ** 2

    def cut(self, tiles: Tiles) -> Patches:
        """Cut the tiles into patches, ordered by window and then by token."""
        count, height, width, _ = tiles.shape
        size, merge, side = self.size, self.merge, self.size * self.merge
        rows, columns = height // side, width // side
        tile, row, column = np.indices((count, rows, columns)).reshape(3, -1)
        segments = [np.full(count, rows * columns * self.per_token, np.int32)]
        windows = tile
        if self.window:
            windows = (tile * rows + row // self.window) * columns + column // self.window
            segments.append(np.unique(windows, return_counts=True)[1].astype(np.int32) * self.per_token)
        window_order = np.argsort(windows, kind="stable")
        tile, row, column = tile[window_order], row[window_order], column[window_order]

        cropped = tiles[:, : rows * side, : columns * side]
        by_token = cropped.reshape(count, rows, merge, size, columns, merge, size * 3).transpose(0, 1, 4, 2, 5, 3, 6)
        pixels = by_token[tile, row, column].reshape(1, -1, size * size * 3)
        within = np.indices((merge, merge)).reshape(2, -1).T
        places = (np.stack([row, column], axis=1)[:, None] * merge + within).reshape(-1, 2).astype(np.int32)
        sides = np.array([rows, columns]) * merge
        taps, weights = self._look_up(places) if self.axial else self._interpolate(places, sides)
        grid = count, rows, columns
        return Patches(grid, pixels, places, taps, weights, tuple(segments), np.argsort(window_order))

    def cut_frames(self, frames: Sequence[Tiles], index: int) -> Patches:
        """Cut the frames of a video's tile with this index."""
        cuts = list(map(self.cut, frames))
        pixels = np.concatenate([cut.pixels for cut in cuts])
        return replace(cuts[0], pixels=pixels, first_token=index * cuts[0].tokens)

    def _look_up(self, places: Ints) -> tuple[Ints, NDArray[np.float32]]:
        """Find the learned positions of each patch's column and row. The other two taps have no weight."""
        taps = np.tile(places[:, ::-1] + np.array([0, self.learned], np.int32), 2)
        return taps, np.tile(np.array([1, 1, 0, 0], np.float32), (len(places), 1))

    def _interpolate(self, places: Ints, sides: NDArray[np.intp]) -> tuple[Ints, NDArray[np.float32]]:
        """Find each patch's four learned positions and bilinear weights, with the corners of both grids aligned."""
        exact = places * (self.learned - 1) / np.maximum(sides - 1, 1)
        below = exact.astype(np.int32)
        rows, columns = np.stack([below, np.minimum(below + 1, self.learned - 1)]).T
        down, across = np.stack([1 - (exact - below), exact - below]).T
        taps = rows[:, :, None] * self.learned + columns[:, None, :]
        return taps.reshape(-1, 4), (down[:, :, None] * across[:, None, :]).reshape(-1, 4).astype(np.float32)
