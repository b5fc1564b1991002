"""The registry of architectures, which builds a model from a checkpoint's config."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8
from ekiden.models.deepseek import deepseek_v3, deepseek_v32, glm_moe_dsa
from ekiden.models.llama import llama
from ekiden.models.mistral import mistral
from ekiden.models.mixtral import mixtral
from ekiden.models.model import Architecture, ImageFormat, Model, build_layers
from ekiden.models.nemotron_h import nemotron_h, normalize_nemotron_h_config
from ekiden.models.quant_formats import read_formats
from ekiden.models.qwen2 import qwen2
from ekiden.models.qwen3 import qwen3
from ekiden.models.qwen3_moe import qwen3_moe
from ekiden.models.vision.idefics3 import idefics3
from ekiden.models.vision.patches import Resizer, VideoResizer
from ekiden.models.vision.qwen2_5_vl import qwen2_5_vl, qwen2_5_vl_format
from ekiden.models.vision.qwen3_vl import qwen3_vl, qwen3_vl_format
from ekiden.models.vision.qwen_video import Qwen2VideoResizer, Qwen3VideoResizer
from ekiden.models.vision.tower import Tower
from ekiden.models.vocabulary import Vocabulary, read_tying
from ekiden.models.weights import Weights
from ekiden.models.windows import sliding_window


class VisionArchitecture(NamedTuple):
    # Also takes the image processor's settings, and a limit on an image's tokens.
    tower: Callable[[PreTrainedConfig, Weights, Mapping[str, Any], int | None], Tower]
    image_format: Callable[[PreTrainedConfig], ImageFormat] = lambda _: ImageFormat()
    text: str | None = None  # The language model's type, unless its own config names one of `ARCHITECTURES`.
    # Also takes the video processor's settings, and a limit on a video's tokens.
    video_resizer: Callable[[PreTrainedConfig, Resizer, Mapping[str, Any], int | None], VideoResizer] | None = None


ARCHITECTURES: dict[str, Architecture] = {
    "llama": llama,
    "mistral": mistral,
    "ministral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "mixtral": mixtral,
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "glm_moe_dsa": glm_moe_dsa,
    "nemotron_h": nemotron_h,
}
# These give a config the fields that the shared layers read.
_CONFIG_NORMALIZERS = {"nemotron_h": normalize_nemotron_h_config}
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "indexed_attention", "deepseek_sparse_attention"}
_OTHER_LAYER_TYPES = {"nemotron_h": {"linear_attention", "mlp", "moe"}}
VISION_ARCHITECTURES = {
    "idefics3": VisionArchitecture(idefics3),
    "qwen2_5_vl": VisionArchitecture(qwen2_5_vl, qwen2_5_vl_format, "qwen2", Qwen2VideoResizer),
    "qwen3_vl": VisionArchitecture(qwen3_vl, qwen3_vl_format, "qwen3", Qwen3VideoResizer),
}
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "max_position_embeddings", "num_experts", "num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step",
    "n_routed_experts", "n_shared_experts", "n_group", "topk_group", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim",
    "index_topk", "index_n_heads", "index_head_dim", "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups",
    "moe_shared_expert_intermediate_size",
)  # fmt: skip
_TOWER_SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "depth", "num_attention_heads", "num_heads", "patch_size",
    "image_size", "spatial_merge_size", "temporal_patch_size", "num_position_embeddings",
)  # fmt: skip


def build_model(checkpoint: Checkpoint, weights: Weights, fp8_cache: bool = False) -> Model:
    """Build the language model alone. With plain `Weights` it has its shapes and sizes, and cannot run."""
    config = _read_config(checkpoint)
    vision = VISION_ARCHITECTURES.get(config.model_type)
    text = config.text_config if vision else config
    text_type = (vision and vision.text) or text.model_type
    _check_type(checkpoint, text_type, ARCHITECTURES)
    _check_sizes(checkpoint.name, text, _SIZES)
    _check_layers(text, _ATTENTION_TYPES | _OTHER_LAYER_TYPES.get(text_type, set()))
    if text_type in _CONFIG_NORMALIZERS:
        _CONFIG_NORMALIZERS[text_type](text)
    weights.formats, weights.cache_dtype = read_formats(checkpoint), FP8 if fp8_cache else weights.dtype
    images = vision.image_format(config) if vision else None
    vocabulary = Vocabulary.load(text, weights, read_tying(checkpoint, config))
    layers = build_layers(ARCHITECTURES[text_type], text, weights, range(text.num_hidden_layers))
    return Model(text, weights, vocabulary, layers, images=images)


def build_tower(
    checkpoint: Checkpoint, weights: Weights, max_image_tokens: int | None, max_video_tokens: int | None = None
) -> Tower:
    """Build a vision model's tower, which an encoder runs."""
    config = _read_config(checkpoint)
    if config.model_type not in VISION_ARCHITECTURES:
        raise StartupError(f"{checkpoint.name} is a text model, and has nothing for an encoder to run")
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
    _check_type(checkpoint, str(checkpoint.config.get("model_type")), [*ARCHITECTURES, *VISION_ARCHITECTURES])
    return parse_config(checkpoint.name, checkpoint.config)


def _read_infinity(fields: dict[str, Any]) -> Any:
    """Decode a float that is not finite, which transformers writes as a JSON object."""
    return float(fields["__float__"]) if "__float__" in fields else fields


def _check_type(checkpoint: Checkpoint, model_type: str, supported: Collection[str]) -> None:
    if model_type not in supported:
        raise StartupError(
            f"{checkpoint.name} has the model_type {model_type!r}. Ekiden supports {', '.join(supported)}"
        )


def _check_layers(config: PreTrainedConfig, supported: set[str]) -> None:
    if not getattr(config, "is_causal", True):
        raise StartupError("config.json has is_causal false, and only causal attention is supported")
    kinds = set(getattr(config, "layer_types", None) or ())
    if "linear_attention" in kinds and getattr(config, "index_topk", None):
        raise StartupError("recurrent layers cannot be combined with sparse attention (DSA)")
    if unsupported := kinds - supported:
        raise StartupError(f"layers of the type {unsupported.pop()} are not supported")
    for layer in range(config.num_hidden_layers):
        sliding_window(config, layer)  # It refuses a window in a type that has none.


def _check_sizes(model: str, config: PreTrainedConfig, names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(size := getattr(config, name, 1), int) or size < 1:
            raise StartupError(f"the config.json of {model} is not valid: {name} must be at least 1")
