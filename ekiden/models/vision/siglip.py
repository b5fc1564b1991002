"""SigLIP's ViT, which Idefics3 and Gemma 3 follow with projectors of their own."""

from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.models.vision.layers import Block, Dense, PatchNorm
from ekiden.models.weights import Weights


class Siglip(NamedTuple):
    stem: Dense
    positions: torch.Tensor
    blocks: list[Block]
    final_norm: PatchNorm


def load_siglip(vision: PreTrainedConfig, weights: Weights, root: str) -> Siglip:
    width, inner, size, eps = vision.hidden_size, vision.intermediate_size, vision.patch_size, vision.layer_norm_eps
    blocks = [
        Block(
            vision.num_attention_heads,
            PatchNorm(weights, f"{name}.layer_norm1", width, eps),
            Dense(weights, [f"{name}.self_attn.{part}_proj" for part in "qkv"], (width, width)),
            Dense(weights, f"{name}.self_attn.out_proj", (width, width)),
            PatchNorm(weights, f"{name}.layer_norm2", width, eps),
            Dense(weights, f"{name}.mlp.fc1", (inner, width), vision.hidden_act),
            Dense(weights, f"{name}.mlp.fc2", (width, inner)),
        )
        for name in (f"{root}.encoder.layers.{index}" for index in range(vision.num_hidden_layers))
    ]
    return Siglip(
        Dense(weights, f"{root}.embeddings.patch_embedding", (width, 3, size, size)),
        weights.take({f"{root}.embeddings.position_embedding.weight": ((vision.image_size // size) ** 2, width)}),
        blocks,
        PatchNorm(weights, f"{root}.post_layernorm", width, eps),
    )
