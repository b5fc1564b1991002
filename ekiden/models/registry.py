"""From a checkpoint's config to its model."""

from transformers import AutoConfig

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.models.llama import llama
from ekiden.models.model import Architecture, Model
from ekiden.models.qwen2 import qwen2
from ekiden.models.qwen3 import qwen3
from ekiden.models.weights import Weights

ARCHITECTURES: dict[str, Architecture] = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "max_position_embeddings",
)  # fmt: skip


def build_model(checkpoint: Checkpoint, weights: Weights) -> Model:
    """With plain `Weights` the model has its shapes and sizes, and cannot run."""
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"{checkpoint.name} has the model_type {model_type!r}. Ekiden supports {supported}")
    if quantization := checkpoint.config.get("quantization_config"):
        raise StartupError(
            f"{checkpoint.name} is quantised with {quantization.get('quant_method')}, which is not supported"
        )
    try:
        config = AutoConfig.for_model(**checkpoint.config)
    except Exception as error:  # Its checks raise errors with no common base.
        raise StartupError(
            f"the config.json of {checkpoint.name} is not valid: {' '.join(str(error).split())}"
        ) from None
    for size in _SIZES:
        if getattr(config, size) < 1:
            raise StartupError(f"the config.json of {checkpoint.name} is not valid: {size} must be at least 1")
    return Model(ARCHITECTURES[model_type], config, weights)
