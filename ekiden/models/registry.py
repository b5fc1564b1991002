"""The registry of architectures, which builds a model from a checkpoint's config."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8
from ekiden.models.families import FAMILIES, Family
from ekiden.models.model import ImageFormat, Model
from ekiden.models.quant_formats import read_formats
from ekiden.models.sublayers import build_layers
from ekiden.models.vision.gemma3 import gemma3, gemma3_format
from ekiden.models.vision.gemma4 import gemma4, gemma4_format
from ekiden.models.vision.idefics3 import idefics3
from ekiden.models.vision.patches import Resizer, VideoResizer
from ekiden.models.vision.qwen2_5_vl import qwen2_5_vl, qwen2_5_vl_format
from ekiden.models.vision.qwen3_vl import qwen3_5_format, qwen3_vl, qwen3_vl_format
from ekiden.models.vision.qwen_video import Qwen2VideoResizer, Qwen3VideoResizer
from ekiden.models.vision.tower import Tower
from ekiden.models.vocabulary import Vocabulary, read_tying
from ekiden.models.weights import Weights
from ekiden.models.windows import sliding_window


class VisionArchitecture(NamedTuple):
    # Also takes the image processor's settings, and a limit on an image's tokens.
    tower: Callable[[PreTrainedConfig, Weights, Mapping[str, Any], int | None], Tower]
    image_format: Callable[[PreTrainedConfig], ImageFormat] = lambda _: ImageFormat()
    text: str | None = None  # The language model's type, unless its own config names one of `FAMILIES`.
    # Also takes the video processor's settings, and a limit on a video's tokens.
    video_resizer: Callable[[PreTrainedConfig, Resizer, Mapping[str, Any], int | None], VideoResizer] | None = None


_ATTENTION_TYPES = {"full_attention", "sliding_attention", "indexed_attention", "deepseek_sparse_attention"}
_GEMMA4_12B = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
# Families by other names, with what makes their language model's config one of that family. No tower is served.
_ALIASES: dict[str, dict[str, Any]] = {
    "kimi_k2": {"model_type": "deepseek_v3"},
    "kimi_k25": {"model_type": "deepseek_v3"},
    "kimi_k3": {"model_type": "kimi_linear"},
    "gemma4_unified": _GEMMA4_12B,
    "gemma4_unified_text": _GEMMA4_12B,
}
VISION_ARCHITECTURES = {
    "gemma3": VisionArchitecture(gemma3, gemma3_format),
    "gemma4": VisionArchitecture(gemma4, gemma4_format),
    "idefics3": VisionArchitecture(idefics3),
    "qwen2_5_vl": VisionArchitecture(qwen2_5_vl, qwen2_5_vl_format, "qwen2", Qwen2VideoResizer),
    "qwen3_vl": VisionArchitecture(qwen3_vl, qwen3_vl_format, "qwen3", Qwen3VideoResizer),
    "qwen3_vl_moe": VisionArchitecture(qwen3_vl, qwen3_vl_format, "qwen3_moe", Qwen3VideoResizer),
    "qwen3_5": VisionArchitecture(qwen3_vl, qwen3_5_format, None, Qwen3VideoResizer),
    "qwen3_5_moe": VisionArchitecture(qwen3_vl, qwen3_5_format, None, Qwen3VideoResizer),
}
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "max_position_embeddings", "num_experts", "num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step",
    "n_routed_experts", "n_shared_experts", "n_group", "topk_group", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim",
    "index_topk", "index_n_heads", "index_head_dim", "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups",
    "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "linear_num_key_heads",
    "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim", "linear_num_heads", "linear_head_dim",
    "query_pre_attn_scalar", "mm_tokens_per_image",
)  # fmt: skip
_OPTIONAL_SIZES = "hidden_size_per_layer_input", "attn_res_block_size", "routed_expert_hidden_size", "moe_latent_size"
_TOWER_SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "depth", "num_attention_heads", "num_heads", "patch_size",
    "image_size", "spatial_merge_size", "temporal_patch_size", "num_position_embeddings", "pooling_kernel_size",
    "head_dim",
)  # fmt: skip


def build_model(checkpoint: Checkpoint, weights: Weights, fp8_cache: bool = False) -> Model:
    """Build the language model alone. With plain `Weights` it has its shapes and sizes, and cannot run."""
    config, (family, text) = _read_config(checkpoint), find_family(checkpoint)
    weights.formats, weights.cache_dtype = read_formats(checkpoint), FP8 if fp8_cache else weights.dtype
    vision = VISION_ARCHITECTURES.get(config.model_type) if checkpoint.has_vision else None
    vocabulary = Vocabulary.load(text, weights, read_tying(checkpoint, config))
    layers = build_layers(family.layers, text, weights, map("model.layers.{}".format, range(text.num_hidden_layers)))
    return family.model(text, weights, vocabulary, layers, images=vision.image_format(config) if vision else None)


def find_family(checkpoint: Checkpoint) -> tuple[Family, PreTrainedConfig]:
    """The language model's family, and its config once that is checked."""
    config = _read_config(checkpoint)
    vision = VISION_ARCHITECTURES.get(config.model_type)
    text = config.text_config if vision else config
    _check_type(checkpoint, text_type := (vision and vision.text) or text.model_type, FAMILIES)
    (family := FAMILIES[text_type]).normalize(text)
    for layer in text.per_layer_config if text.is_heterogeneous else [text]:
        _check_sizes(checkpoint.name, layer, [*_SIZES, *(name for name in _OPTIONAL_SIZES if getattr(layer, name, 0))])
    _check_sizes(checkpoint.name, config, _SIZES if vision else ())
    for name, value in vars(text).items():
        if name.endswith(("_eps", "_epsilon")) and isinstance(value, float) and not 0 <= value < 1:
            raise StartupError(f"the config.json of {checkpoint.name} is not valid: {name} must be from 0 to below 1")
    _check_layers(text, family)
    return family, text


def build_tower(
    checkpoint: Checkpoint, weights: Weights, max_image_tokens: int | None, max_video_tokens: int | None = None
) -> Tower:
    """Build a vision model's tower, which an encoder runs."""
    config = _read_config(checkpoint)
    if config.model_type not in VISION_ARCHITECTURES or not checkpoint.has_vision:
        raise StartupError(f"{checkpoint.name} is a text model, and has nothing for an encoder to run")
    _check_sizes(checkpoint.name, config, _SIZES)
    _check_sizes(checkpoint.name, config.vision_config, _TOWER_SIZES)
    vision = VISION_ARCHITECTURES[config.model_type]
    tower = vision.tower(config, weights, checkpoint.image_settings, max_image_tokens)
    if not vision.video_resizer:
        return tower
    video_resizer = vision.video_resizer(config, tower.resizer, checkpoint.video_settings, max_video_tokens)
    return replace(tower, video_resizer=video_resizer)


def parse_config(model: str, fields: Mapping[str, Any]) -> PreTrainedConfig:
    """Have transformers check the fields of a config.json, and fill in its defaults."""
    try:
        # A copy, as it changes the dicts within.
        return AutoConfig.for_model(**json.loads(json.dumps(fields), object_hook=_read_infinity))
    except Exception as error:  # Its checks raise errors with no common base.
        raise StartupError(f"the config.json of {model} is not valid: {' '.join(str(error).split())}") from None


def _read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    fields = checkpoint.config
    _check_type(checkpoint, str(fields.get("model_type")), [*FAMILIES, *_ALIASES, *VISION_ARCHITECTURES])
    if alias := _ALIASES.get(fields["model_type"]):
        fields = (fields.get("text_config") or fields) | alias
    return parse_config(checkpoint.name, fields)


def _read_infinity(fields: dict[str, Any]) -> Any:
    """Decode a float that is not finite, which transformers writes as a JSON object."""
    return float(fields["__float__"]) if "__float__" in fields else fields


def _check_type(checkpoint: Checkpoint, model_type: str, supported: Collection[str]) -> None:
    if model_type not in supported:
        raise StartupError(
            f"{checkpoint.name} has the model_type {model_type!r}. Ekiden supports {', '.join(supported)}"
        )


def _check_layers(config: PreTrainedConfig, family: Family) -> None:
    if (getattr(config, "rope_parameters", None) or {}).get(
        "partial_rotary_factor", 1
    ) != 1 and not family.partial_rope:
        raise StartupError(f"a partial_rotary_factor is not supported in {config.model_type}")
    if not getattr(config, "is_causal", True):
        raise StartupError("config.json has is_causal false, and only causal attention is supported")
    kinds = set(getattr(config, "layer_types", None) or ())
    if "linear_attention" in kinds and getattr(config, "index_topk", None):
        raise StartupError("recurrent layers cannot be combined with sparse attention (DSA)")
    if unsupported := kinds - _ATTENTION_TYPES - family.layer_types:
        raise StartupError(f"layers of the type {unsupported.pop()} are not supported")
    for layer in range(config.num_hidden_layers):
        sliding_window(config, layer)  # It refuses a window in a type that has none.


def _check_sizes(model: str, config: PreTrainedConfig, names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(size := getattr(config, name, 1), int) or size < 1:
            raise StartupError(f"the config.json of {model} is not valid: {name} must be at least 1")
