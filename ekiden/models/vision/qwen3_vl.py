"""Qwen3-VL: features from inside the tower (deepstack) join the first layers, and M-RoPE's axes interleave.

Qwen3.5 has the same tower, without deepstack.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from ekiden.models.layers import Heads
from ekiden.models.model import ImageFormat
from ekiden.models.rotary import rotary_width
from ekiden.models.vision.layers import Block, Dense, Merger, PatchNorm
from ekiden.models.vision.patches import PatchShape
from ekiden.models.vision.qwen_resizer import QwenResizer
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights


def qwen3_vl_format(config: PreTrainedConfig, usual_sections: Sequence[int] = (24, 20, 20)) -> ImageFormat:
    rope = config.text_config.rope_parameters
    sections = rope.get("mrope_section", usual_sections)
    pairs = range(rotary_width(rope, Heads.of(config.text_config).width) // 2)
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)
    return ImageFormat(1 + len(_deepstack_blocks(config)), axes)


def qwen3_5_format(config: PreTrainedConfig) -> ImageFormat:
    return qwen3_vl_format(config, (11, 11, 10))


def _deepstack_blocks(config: PreTrainedConfig) -> Sequence[int]:
    return () if config.model_type.startswith("qwen3_5") else config.vision_config.deepstack_visual_indexes


def qwen3_vl(config: PreTrainedConfig, weights: Weights, settings: Mapping[str, Any], max_tokens: int | None) -> Tower:
    vision = config.vision_config
    width, inner, size = vision.hidden_size, vision.intermediate_size, vision.patch_size
    shape = PatchShape(size, vision.spatial_merge_size, learned=math.isqrt(vision.num_position_embeddings))
    merged = width * shape.per_token

    def merger(name: str, norm_width: int) -> Merger:
        first = Dense(weights, f"{name}.linear_fc1", (merged, merged), "gelu")
        second = Dense(weights, f"{name}.linear_fc2", (config.text_config.hidden_size, merged))
        return Merger(PatchNorm(weights, f"{name}.norm", norm_width), [first, second])

    blocks = [
        Block(
            vision.num_heads,
            PatchNorm(weights, f"{name}.norm1", width),
            Dense(weights, f"{name}.attn.qkv", (3 * width, width)),
            Dense(weights, f"{name}.attn.proj", (width, width)),
            PatchNorm(weights, f"{name}.norm2", width),
            Dense(weights, f"{name}.mlp.linear_fc1", (inner, width), vision.hidden_act),
            Dense(weights, f"{name}.mlp.linear_fc2", (width, inner)),
        )
        for name in (f"visual.blocks.{index}" for index in range(vision.depth))
    ]
    deepstack = [
        (follows, merger(f"visual.deepstack_merger_list.{level}", merged))
        for level, follows in enumerate(_deepstack_blocks(config))
    ]
    return Tower(
        weights,
        QwenResizer(settings, shape, max_tokens),
        shape,
        Dense(weights, "visual.patch_embed.proj", (width, 3, vision.temporal_patch_size, size, size)),
        blocks,
        [(vision.depth - 1, merger("visual.merger", width)), *deepstack],
        positions=weights.take({"visual.pos_embed.weight": (vision.num_position_embeddings, width)}),
        rope_theta=10_000.0,
    )
