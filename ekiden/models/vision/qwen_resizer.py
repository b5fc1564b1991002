"""Resizes a picture for Qwen's towers, which take it whole, at about its own size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ekiden.models.vision.patches import PatchShape, Tiles

# transformers refuses a thinner picture. We stretch it.
_MAX_ASPECT = 200


class QwenResizer:
    def __init__(self, settings: Mapping[str, Any], shape: PatchShape, max_tokens: int | None) -> None:
        # The import takes seconds, which only an encoder should pay.
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

        self.processor, self._fit = qwen.Qwen2VLImageProcessorPil.from_dict(dict(settings)), qwen.smart_resize
        self._side = shape.size * shape.merge
        self._max_pixels = self.processor.size["longest_edge"]
        if max_tokens:
            self._max_pixels = min(self._max_pixels, max_tokens * self._side**2)
        self._min_pixels = min(self.processor.size["shortest_edge"], self._max_pixels)
        self.max_tokens = max(1, self._max_pixels // self._side**2)

    def __call__(self, picture: Image.Image) -> Tiles:
        thinnest = -(-max(picture.size) // _MAX_ASPECT)
        sides = max(picture.height, thinnest), max(picture.width, thinnest)
        fitted = self._fit(*sides, self._side, self._min_pixels, self._max_pixels)
        rows, columns = (length // self._side for length in fitted)
        # Rounding a short side up to whole tokens can pass the limit.
        short = min(rows, columns, self.max_tokens)
        long = min(max(rows, columns), self.max_tokens // short)
        rows, columns = (long, short) if rows > columns else (short, long)
        resized = picture.resize((columns * self._side, rows * self._side), self.processor.resample)
        return Tiles(np.asarray(resized)[None], "<|image_pad|>")
