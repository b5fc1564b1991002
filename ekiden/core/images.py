"""An image in a prompt, as every service but the encoder knows it."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ekiden.protos import internal_pb2

if TYPE_CHECKING:
    from ekiden.core.tokenizer import Tokenizer

MAX_IMAGE_BYTES = 20 * 2**20
MAX_BYTES_OF_ALL_IMAGES = 256 * 2**20
MAX_IMAGE_PIXELS = 2**26


class Detail(NamedTuple):
    """A request's bounds on the size at which the model sees an image. 0 leaves one to the model."""

    min_pixels: int = 0
    max_pixels: int = 0
    longest_edge: int = 0  # As the model's image processor means it: a side for SmolVLM, and pixels for Qwen.

    @classmethod
    def from_proto(cls, detail: internal_pb2.SupplyMessage.Detail) -> "Detail":
        return cls(*(getattr(detail, name) for name in cls._fields))

    def within(self, other: "Detail") -> "Detail":
        """Return the lower of each pair of bounds."""
        return Detail(*(min(filter(None, pair), default=0) for pair in zip(self, other, strict=True)))


MODELS_DETAIL, LOW_DETAIL = Detail(), Detail(max_pixels=512**2)


class Layout(NamedTuple):
    text: str  # What stands for an image in a prompt, with one image token for each tile.
    rows: int  # Rows and columns of tokens in a tile.
    columns: int


class PromptImage(NamedTuple):
    """Where an image's placeholder tokens are.

    Its tokens lie in runs, one for each tile, which may have text between them.
    """

    digest: bytes  # Covers the file, and all that shapes its embedding.
    starts: tuple[int, ...]  # The position of each run's first token.
    rows: int  # Rows and columns of tokens in a tile.
    columns: int
    encoder: str = ""  # The id of the worker that it is offered to.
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


def expand_images(
    prompt: "array[int]", layouts: Iterable[Layout], tokenizer: "Tokenizer"
) -> tuple["array[int]", list[PromptImage]]:
    """Put each image's tokens in place of its placeholder. Returns the prompt, and its images without their digests."""
    marker, expanded, images = tokenizer.image_token_id, array("I"), []
    marks, encode = np.flatnonzero(np.asarray(prompt) == marker).tolist(), cache(tokenizer.encode_markup)
    for (text, rows, columns), after, mark in zip(layouts, [-1, *marks], marks, strict=False):
        expanded += prompt[after + 1 : mark]
        starts = []
        for token in encode(text):
            if token == marker:
                starts.append(len(expanded))
            expanded += array("I", [token]) * (rows * columns if token == marker else 1)
        images.append(PromptImage(b"", tuple(starts), rows, columns))
    return expanded + prompt[marks[-1] + 1 :], images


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
