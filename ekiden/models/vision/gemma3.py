"""Gemma 3: a SigLIP tower on the picture stretched to one square, whose patches are averaged into tokens."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.core.images import Detail
from ekiden.kernels.vision.pool import Pooling
from ekiden.models.model import ImageFormat
from ekiden.models.shards import Expected, Part
from ekiden.models.vision.layers import Gemm, Merger
from ekiden.models.vision.patches import Fit, PatchShape, Tiles
from ekiden.models.vision.siglip import load_siglip
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights

_PROJECTOR = "multi_modal_projector"
_IMAGE_TOKEN = "<image_soft_token>"  # The chat template's placeholder is <start_of_image>.


class SquareResizer:
    def __init__(self, settings: Mapping[str, Any], side: int, across: int, max_tokens: int | None) -> None:
        # The import takes seconds, which only an encoder should pay.
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        self.processor = Gemma3ImageProcessorPil.from_dict(dict(settings))
        self._side, self._across, self.max_tokens = side, across, across**2
        if self.processor.do_pan_and_scan:
            raise StartupError("do_pan_and_scan in the image processor's config is not supported")
        if max_tokens and max_tokens < self.max_tokens:
            raise StartupError(f"--max-image-tokens is {max_tokens}, but this model's least is {self.max_tokens}")

    def fit(self, width: int, height: int, detail: Detail) -> Fit:
        text = f"\n\n<start_of_image>{_IMAGE_TOKEN}<end_of_image>\n\n"
        return Fit(text, 1, self._across, self._across, repeats=_IMAGE_TOKEN)

    def resize(self, picture: Image.Image, fit: Fit) -> Tiles:
        return np.asarray(picture.resize((self._side, self._side), self.processor.resample))[None]


def gemma3_format(config: PreTrainedConfig) -> ImageFormat:
    return ImageFormat(two_way_tokens=config.mm_tokens_per_image)


def gemma3(config: PreTrainedConfig, weights: Weights, settings: Mapping[str, Any], max_tokens: int | None) -> Tower:
    vision, tokens = config.vision_config, config.mm_tokens_per_image
    width, patches, across = vision.hidden_size, vision.image_size // vision.patch_size, math.isqrt(tokens)
    if across**2 != tokens or patches % across:
        raise StartupError(f"mm_tokens_per_image in config.json must be a square that divides {patches**2} patches")
    stem, positions, blocks, norm = load_siglip(vision, weights, "vision_tower")
    stored = width, config.text_config.hidden_size
    projection = Part(stored[::-1], {f"{_PROJECTOR}.mm_input_projection_weight": Expected(stored)}, torch.t)
    gamma = Part((width,), {f"{_PROJECTOR}.mm_soft_emb_norm.weight": Expected((width,))}, lambda x: 1 + x.float())
    merger = Merger(
        norm,
        [Gemm(weights.take_parts([projection], aligned_rows=True))],
        Pooling(vision.layer_norm_eps, weights.take_parts([gamma], torch.float32)),
    )
    resizer = SquareResizer(settings, vision.image_size, across, max_tokens)
    shape = PatchShape(vision.patch_size, patches // across, learned=patches)
    return Tower(weights, resizer, shape, stem, blocks, [(len(blocks) - 1, merger)], positions, whole_budget=True)
