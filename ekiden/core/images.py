"""An image in a prompt, as every service but the encoder knows it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ekiden.protos import internal_pb2

MAX_IMAGES = 32
MAX_IMAGE_BYTES = 20 * 2**20
MAX_BYTES_OF_ALL_IMAGES = 256 * 2**20
MAX_IMAGE_PIXELS = 2**26


class PromptImage(NamedTuple):
    """Where an image's placeholder tokens are.

    Its tokens lie in runs, one for each tile, which may have text between them.
    """

    digest: bytes  # Covers the file, and all that shapes its embedding.
    starts: tuple[int, ...]  # The position of each run's first token.
    rows: int  # Rows and columns of tokens in a tile.
    columns: int
    encoder: str = ""  # The id of a worker that has had its embedding.
    encoder_address: str = ""

    @classmethod
    def from_proto(cls, image: internal_pb2.PromptImage) -> "PromptImage":
        return cls(image.digest, tuple(image.starts), image.rows, image.columns, image.encoder, image.encoder_address)

    def to_proto(self) -> internal_pb2.PromptImage:
        return internal_pb2.PromptImage(**self._asdict())

    @property
    def end(self) -> int:
        return self.starts[-1] + self.rows * self.columns

    def positions(self) -> list[int]:
        """Return the position in the prompt of each row of its embedding."""
        return [start + offset for start in self.starts for offset in range(self.rows * self.columns)]


def rotary_positions(images: Sequence[PromptImage]) -> tuple[NDArray[np.int32], int]:
    """Return M-RoPE's time, row and column for each token up to the last image's end, and the offset of the rest.

    Text has one position on all three axes. A tile takes up only as many positions as its longer side has tokens.
    """
    positions, offset, done = np.empty((3, images[-1].end), np.int32), 0, 0
    for image in images:
        grid = np.indices((1, image.rows, image.columns)).reshape(3, -1)
        for start in image.starts:
            positions[:, done:start] = np.arange(done, start) + offset
            done = start + image.rows * image.columns
            positions[:, start:done] = grid + start + offset
            offset += max(image.rows, image.columns) - image.rows * image.columns
    return positions, offset
