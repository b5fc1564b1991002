"""An image in a prompt, as every service but the encoder knows it. A video is one whose tiles are groups of frames."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ekiden.core.errors import InvalidRequestError
from ekiden.protos import internal_pb2

if TYPE_CHECKING:
    from ekiden.core.request import ModelLimits
    from ekiden.core.tokenizer import Tokenizer

MAX_IMAGE_BYTES = 20 * 2**20
MAX_BYTES_OF_ALL_IMAGES = 256 * 2**20
MAX_IMAGE_PIXELS = 2**26
MAX_VIDEO_BYTES, MAX_VIDEOS = 128 * 2**20, 64
Kind = Literal["image", "video"]
_PUNCTUATION, _MAX_JOINED_CHARACTERS = re.compile(r"[^\w\N{REPLACEMENT CHARACTER}]+"), 64


class Detail(NamedTuple):
    """A request's bounds on the size at which the model sees an image. 0 leaves one to the model."""

    min_pixels: int = 0
    max_pixels: int = 0
    longest_edge: int = 0  # As the model's image processor means it: a side for SmolVLM, and pixels for Qwen.
    fps: float = 0  # These three choose a video's frames.
    num_frames: int = 0
    max_frames: int = 0
    max_soft_tokens: int = 0  # Gemma 4's token budget for a picture, which may also exceed its usual one.

    @classmethod
    def from_proto(cls, detail: internal_pb2.SupplyMessage.Detail) -> "Detail":
        return cls(*(getattr(detail, name) for name in cls._fields))

    def within(self, other: "Detail") -> "Detail":
        """Return the lower of each pair of bounds."""
        pairs: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return Detail(*(min(filter(None, pair), default=0) for pair in pairs))


MODELS_DETAIL, LOW_DETAIL = Detail(), Detail(max_pixels=512**2)


class Layout(NamedTuple):
    text: str  # What stands for an image in a prompt, with one image token for each tile.
    rows: int  # Rows and columns of tokens in a tile.
    columns: int
    times: tuple[int, ...] = ()  # As in `PromptImage`.
    replaces: str = ""  # The placeholder with the markup around it, if `text` takes the place of that too.
    repeats: str = ""  # The image token in `text`, if the placeholder is another.

    @classmethod
    def from_proto(cls, layout: internal_pb2.SupplyEvent.Layout) -> "Layout":
        return cls(layout.text, layout.rows, layout.columns, tuple(layout.times), layout.replaces, layout.repeats)


class PromptImage(NamedTuple):
    """Where an image's placeholder tokens are.

    Its tokens lie in runs, which may have text between them: one for each tile, or with `times` one for all.
    """

    digest: bytes  # Covers the file, and all that shapes its embedding.
    starts: tuple[int, ...]  # The position of each tile's first token.
    rows: int  # Rows and columns of tokens in a tile.
    columns: int
    encoder: str = ""  # The id of the worker that it is offered to.
    encoder_address: str = ""
    times: tuple[int, ...] = ()  # Each tile's place on M-RoPE's time axis, if they are one run of a video.

    @classmethod
    def from_proto(cls, image: internal_pb2.PromptImage) -> "PromptImage":
        grid = tuple(image.starts), image.rows, image.columns
        return cls(image.digest, *grid, image.encoder, image.encoder_address, tuple(image.times))

    def to_proto(self) -> internal_pb2.PromptImage:
        return internal_pb2.PromptImage(**self._asdict())

    @property
    def end(self) -> int:
        return self.starts[-1] + self.rows * self.columns

    @property
    def run_starts(self) -> tuple[int, ...]:
        return self.starts[:1] if self.times else self.starts

    @property
    def run_offset(self) -> int:
        """How many more of M-RoPE's positions than tokens a run takes up. Mostly it is fewer."""
        times = self.times or (0,)
        return max(self.rows, self.columns, times[-1] + 1) - len(times) * self.rows * self.columns

    def positions(self) -> list[int]:
        """Return the position in the prompt of each row of its embedding."""
        return [start + offset for start in self.starts for offset in range(self.rows * self.columns)]


def expand_images(
    prompt: "array[int]", layouts: Iterable[Layout], tokenizer: "Tokenizer"
) -> tuple["array[int]", list[PromptImage]]:
    """Put each image's tokens in place of its placeholder. Returns the prompt, and its images without their digests."""
    markers, expanded, images, done = list(tokenizer.placeholders.values()), array("I"), [], 0
    marks, encode = np.flatnonzero(np.isin(prompt, markers)).tolist(), cache(tokenizer.encode_markup)
    for (text, rows, columns, times, replaces, repeats), mark in zip(layouts, marks, strict=False):
        is_wrapped = bool(replaces) and prompt[mark - 1 : mark + 2].tolist() == encode(replaces)
        expanded += prompt[done : mark - is_wrapped]
        done, starts = mark + 1 + is_wrapped, []
        if is_wrapped:
            text = _pop_punctuation(expanded, tokenizer) + text
        if text[0] == text[-1] == "\n":  # As Gemma 3's is, whose tokenizer joins these with the newlines beside them.
            before = _spell_newlines(reversed(expanded), tokenizer)
            after = _spell_newlines(map(prompt.__getitem__, range(done, len(prompt))), tokenizer)
            del expanded[len(expanded) - len(before) :]
            text, done = "".join([*before, text, *after]), done + len(after)
        repeated = encode(repeats) if repeats else markers
        for token in encode(text):
            if token in repeated:
                starts.append(len(expanded))
            expanded += array("I", [token]) * (rows * columns if token in repeated else 1)
        images.append(PromptImage(b"", tuple(starts), rows, columns, times=times))
    return expanded + prompt[done:], images


def rotary_positions(images: Sequence[PromptImage]) -> tuple[NDArray[np.int32], int]:
    """Return M-RoPE's time, row and column for each token up to the last image's end, and the offset of the rest.

    Text has one position on all three axes. A run takes up only as many positions as its longest axis has.
    """
    positions, offset, done = np.empty((3, images[-1].end), np.int32), 0, 0
    for image in images:
        grid = np.stack(np.meshgrid(image.times or [0], range(image.rows), range(image.columns), indexing="ij"))
        for start in image.run_starts:
            positions[:, done:start] = np.arange(done, start) + offset
            done = start + grid[0].size
            positions[:, start:done] = grid.reshape(3, -1) + start + offset
            offset += image.run_offset
    return positions, offset


def limit_positions(limits: "ModelLimits", length: int, images: Sequence[PromptImage], field: str) -> "ModelLimits":
    """Shorten the context of a prompt that takes up more positions than it has tokens, as a long, sparse video does."""
    if not any(image.times for image in images):
        return limits
    extra = max(0, sum(image.run_offset * len(image.run_starts) for image in images))
    if extra and length + extra >= limits.max_model_len:
        problem = f"the videos' length in time needs {length + extra} positions"
        raise InvalidRequestError(field, f"{problem}, and the context has {limits.max_model_len}")
    return replace(limits, max_model_len=limits.max_model_len - extra)


def _spell_newlines(tokens: Iterable[int], tokenizer: "Tokenizer") -> list[str]:
    """Spell the first tokens, as long as they hold only newlines."""
    return list(takewhile(lambda text: set(text) == {"\n"}, map(tokenizer.spell, tokens)))


def _pop_punctuation(tokens: "array[int]", tokenizer: "Tokenizer") -> str:
    """Take the punctuation and spaces off the end, which may share a token with a timestamp's opening bracket."""
    text = ""
    while tokens and len(text) < _MAX_JOINED_CHARACTERS and _PUNCTUATION.fullmatch(tokenizer.spell(tokens[-1])):
        text = tokenizer.spell(tokens.pop()) + text
    return text
