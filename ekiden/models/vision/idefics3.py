"""Idefics3 and SmolVLM: a SigLIP tower on square tiles of the picture, and on a small copy of all of it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from transformers import PreTrainedConfig

from ekiden.cache.layout import round_up
from ekiden.core.errors import StartupError
from ekiden.core.images import Detail
from ekiden.models.vision.layers import Dense, Merger
from ekiden.models.vision.patches import Fit, PatchShape, Tiles
from ekiden.models.vision.siglip import load_siglip
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights

# The tokenizer has names for this many rows and columns.
_MAX_TILES_ACROSS = 6


class TileResizer:
    def __init__(self, settings: Mapping[str, Any], side: int, tile_tokens: int, max_tokens: int | None) -> None:
        # The import takes seconds, which only an encoder should pay.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self.processor = Idefics3ImageProcessorPil.from_dict(dict(settings))
        if max_tokens and max_tokens < tile_tokens:
            raise StartupError(f"--max-image-tokens is {max_tokens}, but this model's least is {tile_tokens}")
        longest = self.processor.size["longest_edge"] if self.processor.do_image_splitting else side
        across = min(-(-longest // side), _MAX_TILES_ACROSS)
        if max_tokens:
            across = min(across, max(1, math.isqrt(max_tokens // tile_tokens - 1)))
        self.max_tokens = (across**2 + (across > 1)) * tile_tokens
        self._side, self._tile_side, self._longest_edge = side, math.isqrt(tile_tokens), min(longest, across * side)

    def fit(self, width: int, height: int, detail: Detail) -> Fit:
        # A bound on pixels becomes one on whole tiles, as they are what costs.
        across = max(1, math.isqrt(detail.max_pixels) // self._side) if detail.max_pixels else _MAX_TILES_ACROSS
        edge = max(self._side, min(filter(None, (self._longest_edge, across * self._side, detail.longest_edge))))
        rows, columns = self._count_tiles(width, height, edge)
        text = "".join(
            "".join(f"<fake_token_around_image><row_{row + 1}_col_{column + 1}><image>" for column in range(columns))
            + "\n"
            for row in range(rows)
        )
        text += "\n" * bool(rows) + "<fake_token_around_image><global-img><image><fake_token_around_image>"
        return Fit(text, rows * columns + 1, self._tile_side, self._tile_side, edge)

    def resize(self, picture: Image.Image, fit: Fit) -> Tiles:
        # The processor's own first step would copy the picture twice before it shrinks it.
        picture = picture.resize(_scale_evenly(*picture.size, fit.longest_edge), self.processor.resample)
        steps = {"do_resize": False, "do_rescale": False, "do_normalize": False, "do_pad": False}
        sizes = {"size": {"longest_edge": fit.longest_edge}, "max_image_size": {"longest_edge": self._side}}
        cut = self.processor([[picture]], **sizes, **steps)
        return np.stack(cut["pixel_values"][0]).transpose(0, 2, 3, 1)

    def _count_tiles(self, width: int, height: int, edge: int) -> tuple[int, int]:
        """Foresee the rows and columns of tiles, or 0 and 0 for a picture that fits one.

        The processor scales to the edge with an even short side, and then up to whole tiles. Its own count differs.
        """
        even = _scale_evenly(width, height, edge)
        columns, rows = (-(-length // self._side) for length in _scale(*even, round_up(max(even), self._side)))
        return (rows, columns) if rows * columns > 1 else (0, 0)


def _scale_evenly(width: int, height: int, edge: int) -> tuple[int, int]:
    columns, rows = _scale(width, height, edge)
    return (edge, max(1, rows + rows % 2)) if width >= height else (max(1, columns + columns % 2), edge)


def _scale(width: int, height: int, long_side: int) -> tuple[int, int]:
    aspect = width / height
    return (long_side, int(long_side / aspect)) if width >= height else (int(long_side * aspect), long_side)


def idefics3(config: PreTrainedConfig, weights: Weights, settings: Mapping[str, Any], max_tokens: int | None) -> Tower:
    vision = config.vision_config
    shape = PatchShape(vision.patch_size, config.scale_factor, learned=vision.image_size // vision.patch_size)
    stem, positions, blocks, norm = load_siglip(vision, weights, "model.vision_model")
    projection = (config.text_config.hidden_size, vision.hidden_size * shape.per_token)
    merger = Merger(norm, [Dense(weights, "model.connector.modality_projection.proj", projection, bias=False)])
    resizer = TileResizer(settings, vision.image_size, shape.learned**2 // shape.per_token, max_tokens)
    return Tower(weights, resizer, shape, stem, blocks, [(len(blocks) - 1, merger)], positions, whole_budget=True)
