"""Resizes a picture for Qwen's towers, which take it whole, at about its own size."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from ekiden.core.images import Detail
from ekiden.models.vision.patches import Fit, PatchShape, Tiles

# transformers refuses a thinner picture. We stretch it.
_MAX_ASPECT = 200


class QwenResizer:
    def __init__(self, settings: Mapping[str, Any], shape: PatchShape, max_tokens: int | None) -> None:
        # The import takes seconds, which only an encoder should pay.
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

        self.processor, self._fit = qwen.Qwen2VLImageProcessorPil.from_dict(dict(settings)), qwen.smart_resize
        self.side = shape.size * shape.merge
        self._max_pixels = self.processor.size["longest_edge"]
        if max_tokens:
            self._max_pixels = min(self._max_pixels, max_tokens * self.side**2)
        self._min_pixels = self.processor.size["shortest_edge"]
        self.max_tokens = max(1, self._max_pixels // self.side**2)

    def fit(self, width: int, height: int, detail: Detail) -> Fit:
        max_pixels = min(filter(None, (self._max_pixels, detail.max_pixels, detail.longest_edge)))
        return self.fit_between(width, height, detail.min_pixels or self._min_pixels, max_pixels)

    def fit_between(self, width: int, height: int, min_pixels: int | Fraction, max_pixels: int | Fraction) -> Fit:
        """Fit a picture or a frame to bounds on its pixels, and to the tower's limit."""
        max_pixels = min(max_pixels, self._max_pixels)
        min_pixels, max_tokens = min(min_pixels, max_pixels), max(1, max_pixels // self.side**2)
        thinnest = -(-max(width, height) // _MAX_ASPECT)
        fitted = self._fit(max(height, thinnest), max(width, thinnest), self.side, min_pixels, max_pixels)
        rows, columns = (length // self.side for length in fitted)
        # Rounding a short side up to whole tokens can pass the limit.
        short = min(rows, columns, max_tokens)
        long = min(max(rows, columns), max_tokens // short)
        return Fit("<|image_pad|>", 1, *((long, short) if rows > columns else (short, long)))

    def resize(self, picture: Image.Image, fit: Fit) -> Tiles:
        size = fit.columns * self.side, fit.rows * self.side
        return np.asarray(picture.resize(size, self.processor.resample))[None]
