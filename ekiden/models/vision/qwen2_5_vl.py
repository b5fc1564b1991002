"""Qwen2.5-VL: most blocks attend within windows, and each axis of M-RoPE has a run of a head's pairs."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from ekiden.models.model import ImageFormat
from ekiden.models.vision.layers import Block, Dense, Merger, PatchNorm
from ekiden.models.vision.patches import PatchShape
from ekiden.models.vision.qwen_resizer import QwenResizer
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights


def qwen2_5_vl_format(config: PreTrainedConfig) -> ImageFormat:
    sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    return ImageFormat(axes=tuple(axis % 3 for axis, pairs in enumerate(sections) for _ in range(pairs)))


def qwen2_5_vl(
    config: PreTrainedConfig, weights: Weights, settings: Mapping[str, Any], max_tokens: int | None
) -> Tower:
    vision = config.vision_config
    width, inner, size, merge = (
        vision.hidden_size,
        vision.intermediate_size,
        vision.patch_size,
        vision.spatial_merge_size,
    )
    shape = PatchShape(size, merge, window=vision.window_size // (size * merge))
    blocks = [
        Block(
            vision.num_heads,
            PatchNorm(weights, f"{name}.norm1", width, centred=False),
            Dense(weights, f"{name}.attn.qkv", (3 * width, width)),
            Dense(weights, f"{name}.attn.proj", (width, width)),
            PatchNorm(weights, f"{name}.norm2", width, centred=False),
            Dense(weights, f"{name}.mlp.up_proj", (inner, width)),
            Dense(weights, f"{name}.mlp.down_proj", (width, inner)),
            gate=Dense(weights, f"{name}.mlp.gate_proj", (inner, width), vision.hidden_act),
            windowed=index not in vision.fullatt_block_indexes,
        )
        for index, name in ((index, f"visual.blocks.{index}") for index in range(vision.depth))
    ]
    merged = width * shape.per_token
    merger = Merger(
        PatchNorm(weights, "visual.merger.ln_q", width, centred=False),
        [
            Dense(weights, "visual.merger.mlp.0", (merged, merged), "gelu"),
            Dense(weights, "visual.merger.mlp.2", (config.text_config.hidden_size, merged)),
        ],
    )
    stem = Dense(weights, "visual.patch_embed.proj", (width, 3, vision.temporal_patch_size, size, size), bias=False)
    resizer = QwenResizer(settings, shape, max_tokens)
    return Tower(weights, resizer, shape, stem, blocks, [(vision.depth - 1, merger)], rope_theta=10_000.0)
