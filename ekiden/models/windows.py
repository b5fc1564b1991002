"""Which layers of a model have a sliding window, as transformers reads that from each type's config."""

from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError

NO_WINDOW = 0
# `layer_types`, if the config has it, marks the layers with a window. In the other types all layers have it.
_BY_LAYER_TYPE = {"mistral", "ministral", "qwen2", "qwen3", "qwen2_5_vl_text", "gpt_oss", "gemma3_text", "gemma4_text"}
_WITH_WINDOWS = _BY_LAYER_TYPE | {"mixtral", "qwen3_moe"}


def sliding_window(config: PreTrainedConfig, layer: int) -> int:
    """How many keys a token attends to in this layer, its own included, or `NO_WINDOW`."""
    window, layer_types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if layer_types and config.model_type not in _WITH_WINDOWS - _BY_LAYER_TYPE:
        if layer_types[layer] != "sliding_attention":
            return NO_WINDOW
    elif window is None:
        return NO_WINDOW
    if not isinstance(window, int) or window < 1:
        raise StartupError(f"sliding_window in config.json must be at least 1, and is {window}")
    is_stretched = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "yarn"
    if window >= config.max_position_embeddings and not is_stretched:
        return NO_WINDOW
    if config.model_type not in _WITH_WINDOWS:
        raise StartupError(f"a sliding window of {window} tokens is not supported in {config.model_type}")
    return window
