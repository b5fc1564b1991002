"""Resizes a picture for Gemma 4, which scales it up or down to a budget of tokens and keeps its aspect ratio."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ekiden.core.errors import StartupError
from ekiden.core.images import Detail
from ekiden.models.vision.patches import Fit, PatchShape, Tiles

_BUDGETS = 70, 140, 280, 560, 1120  # The processor takes no others.


class BudgetResizer:
    def __init__(self, settings: Mapping[str, Any], shape: PatchShape, max_tokens: int | None) -> None:
        # The import takes seconds, which only an encoder should pay.
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma

        try:
            self.processor = gemma.Gemma4ImageProcessorPil.from_dict(dict(settings))
        except ValueError as error:
            raise StartupError(f"the image processor's config is not valid: {error}") from None
        self._shape, self._side, self._fit = shape, shape.size * shape.merge, gemma.get_aspect_ratio_preserving_size
        if max_tokens and max_tokens < _BUDGETS[0]:
            raise StartupError(f"--max-image-tokens is {max_tokens}, but this model's least is {_BUDGETS[0]}")
        self.max_tokens = min(_round_to_budget(max_tokens or _BUDGETS[-1]), most_tokens(shape))

    def fit(self, width: int, height: int, detail: Detail) -> Fit:
        shape, tokens = self._shape, min(detail.max_soft_tokens or self.processor.max_soft_tokens, self.max_tokens)
        if detail.max_pixels:
            tokens = min(tokens, detail.max_pixels // shape.token_pixels)
        fitted = self._fit(height, width, shape.size, _round_to_budget(tokens) * shape.per_token, shape.merge)
        return Fit("<|image><|image|><image|>", 1, fitted[0] // self._side, fitted[1] // self._side)

    def resize(self, picture: Image.Image, fit: Fit) -> Tiles:
        size = fit.columns * self._side, fit.rows * self._side
        return np.asarray(picture.resize(size, self.processor.resample))[None]


def most_tokens(shape: PatchShape) -> int:
    """The largest budget. The thinnest picture spends it on one row, in which each patch needs a learned position."""
    if shape.learned < (least := _BUDGETS[0] * shape.merge):
        raise StartupError(f"position_embedding_size in config.json must be at least {least}")
    return _round_to_budget(shape.learned // shape.merge)


def _round_to_budget(tokens: int) -> int:
    return max((budget for budget in _BUDGETS if budget <= tokens), default=_BUDGETS[0])
