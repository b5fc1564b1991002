"""Which of a checkpoint's matrices are quantised, and how, as its config says."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.kernels.gemm.quantized import FP8_BLOCK, NVFP4_GROUP


class Format(NamedTuple):
    """A quantisation format, with the names of its tensors.

    Scales of activations and of the KV cache are ignored: both keep the model's dtype.
    """

    kind: Literal["nvfp4", "fp8 by tensor", "fp8 by channel", "fp8 by block"]
    codes: str = "weight"
    scale: str = "weight_scale"
    tensor_scale: str = ""
    divides: bool = False


COMPRESSED_NVFP4 = Format("nvfp4", "weight_packed", tensor_scale="weight_global_scale", divides=True)
_MODELOPT = {
    "NVFP4": Format("nvfp4", tensor_scale="weight_scale_2"),
    "FP8": Format("fp8 by tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8 by channel"),
}
_COMPRESSED_LAYOUTS = None, "nvfp4-pack-quantized", "float-quantized", "naive-quantized", "mixed-precision"
# From a module's name to its format, or None if it is not quantised.
Formats = Callable[[str], Format | None]


class _UnsupportedError(Exception):
    pass


def read_formats(checkpoint: Checkpoint) -> Formats:
    """Read the checkpoint's quantisation config, and refuse a format that is not supported."""
    config = checkpoint.config.get("quantization_config")
    # Most models lack this file, and must start from their cache while the hub is away.
    if not config and checkpoint.seems_to_have("hf_quant_config.json"):
        config = {"quant_method": "modelopt", **checkpoint.read_json("hf_quant_config.json")}
    if not config:
        return lambda module: None
    try:
        readers = {"compressed-tensors": _compressed_tensors, "fp8": _fp8, "modelopt": _modelopt}
        if (method := config.get("quant_method")) not in readers:
            raise _UnsupportedError(method)
        return readers[method](config)
    except _UnsupportedError as scheme:
        raise StartupError(
            f"{checkpoint.name} is quantised with {scheme}, which is not supported. NVFP4 and FP8 (E4M3) weights are"
        ) from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise StartupError(f"the quantization_config of {checkpoint.name} is not valid: {error!r}") from None


def _compressed_tensors(config: Mapping[str, Any]) -> Formats:
    for extra in "sparsity_config", "transform_config":
        if config.get(extra) and config[extra].get("format") != "dense":
            raise _UnsupportedError(f"compressed-tensors and a {extra}")
    rules: list[tuple[str, Format | None]] = []
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            quant = _compressed_format(group["weights"])
            if (layout := group.get("format") or config.get("format")) not in _COMPRESSED_LAYOUTS:
                raise _UnsupportedError(f"compressed-tensors' format {layout}")
            rules += [(target, quant) for target in group["targets"]]
    # As in that library, a name goes before a pattern, and both before the class.
    rules.sort(key=lambda rule: (rule[0] == "Linear", rule[0].startswith("re:")))
    rules = [*((target, None) for target in config.get("ignore") or ()), *rules]
    patterns = [
        (
            re.compile(".*" if target == "Linear" else target[3:] if target[:3] == "re:" else f"{re.escape(target)}$"),
            quant,
        )
        for target, quant in rules
    ]
    return lambda module: next((quant for pattern, quant in patterns if any(map(pattern.match, _names(module)))), None)


def _compressed_format(weights: Mapping[str, Any]) -> Format:
    kind, strategy = f"{weights['type']}{weights['num_bits']}", weights["strategy"]
    size = weights.get("block_structure") if strategy == "block" else weights.get("group_size")
    if weights.get("symmetric", True):
        if (kind, strategy, size) == ("float4", "tensor_group", NVFP4_GROUP):
            return COMPRESSED_NVFP4
        if kind == "float8" and (strategy in ("tensor", "channel") or (strategy, size) == ("block", [FP8_BLOCK] * 2)):
            return Format(f"fp8 by {strategy}")  # type: ignore[arg-type]
    raise _UnsupportedError(f"compressed-tensors' {kind} weights by {strategy}" + (f" of {size}" if size else ""))


def _fp8(config: Mapping[str, Any]) -> Formats:
    block, kind = config.get("weight_block_size"), config.get("fmt", "e4m3")
    if kind != "e4m3" or block not in (None, [FP8_BLOCK] * 2):
        raise _UnsupportedError(f"FP8 {kind} in blocks of {block}")
    quant = Format("fp8 by block", scale="weight_scale_inv") if block else Format("fp8 by tensor")
    return _all_but(
        quant, ["lm_head", *(config.get("ignored_layers") or ()), *(config.get("modules_to_not_convert") or ())]
    )


def _modelopt(config: Mapping[str, Any]) -> Formats:
    config = config.get("quantization", config)
    algorithm, group = config.get("quant_algo"), config.get("group_size") or NVFP4_GROUP
    if algorithm not in _MODELOPT or (algorithm == "NVFP4" and group != NVFP4_GROUP):
        raise _UnsupportedError(f"ModelOpt's {algorithm}" + (f" in groups of {group}" if algorithm == "NVFP4" else ""))
    return _all_but(_MODELOPT[algorithm], [*(config.get("ignore") or ()), *(config.get("exclude_modules") or ())])


def _all_but(quant: Format, ignored: Iterable[str]) -> Formats:
    """Give this format to all but the `ignored`: modules, their parents or their last names, with * for anything."""
    patterns = [f"*.{entry}.*" for entry in ignored]
    return lambda module: (
        None if any(fnmatchcase(f".{name}.", pattern) for name in _names(module) for pattern in patterns) else quant
    )


def _names(module: str) -> list[str]:
    """List the names that a config may have for a module.

    Vision models nest their language model, and Nemotron-H calls it a backbone.
    """
    nested = (module.replace("model.", f"model.{inner}.", 1) for inner in ("language_model", "text_model"))
    return [module, module.replace("model.", "backbone.", 1), *nested]
