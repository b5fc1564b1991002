"""Which of a checkpoint's matrices are quantised, and how, as its config says."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8_BLOCK, Scaling
from ekiden.kernels.gemm.quantized import MXFP4_GROUP, NVFP4_GROUP, Encoding
from ekiden.models.tensor_files import common_name, list_names


class Format(NamedTuple):
    """A quantisation format, with the names of its tensors. Only FP8 weights multiply quantised activations."""

    encoding: Encoding
    codes: str = "weight"
    scale: str = "weight_scale"
    tensor_scale: str = ""
    zero_point: str = ""
    activations: Scaling | None = None
    is_static: bool = False  # Whether their scale was calibrated,
    input_scale: str = ""  # and its tensor, unless calibration never reached this module.


COMPRESSED_NVFP4 = Format(Encoding("nvfp4", NVFP4_GROUP, True), "weight_packed", tensor_scale="weight_global_scale")
_MXFP4 = Format(Encoding("mxfp4", MXFP4_GROUP), "weight_packed")
_FP8 = {
    "tensor": Format(Encoding("fp8"), tensor_scale="weight_scale"),
    "channel": Format(Encoding("fp8")),
    "block": Format(Encoding("fp8", FP8_BLOCK)),
}
_STATIC: dict[str, Any] = {"activations": Scaling(), "is_static": True, "input_scale": "input_scale"}
_MODELOPT = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Format(Encoding("nvfp4", NVFP4_GROUP), tensor_scale="weight_scale_2")),
    "FP8": _FP8["tensor"]._replace(**_STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8["channel"]._replace(activations=Scaling()),
    "FP8_PB_WO": _FP8["block"],
}
_COMPRESSED_LAYOUTS = (
    None, "nvfp4-pack-quantized", "mxfp4-pack-quantized", "pack-quantized", "float-quantized", "naive-quantized",
    "mixed-precision",
)  # fmt: skip
# Vision models nest their language model, and Nemotron-H calls it a backbone.
_NESTINGS = "model.language_model", "model.text_model", "backbone", "language_model.model"
# From a module's name to its format, or None if it is not quantised.
Formats = Callable[[str], Format | None]


class _UnsupportedError(Exception):
    pass


def read_formats(checkpoint: Checkpoint) -> Formats:
    """Read the checkpoint's quantisation config, and refuse a format that is not supported."""
    configs = checkpoint.config, checkpoint.config.get("text_config") or {}
    keys = "quantization_config", "compression_config"  # compressed-tensors wrote the latter until late 2024.
    config = next(filter(None, (one.get(key) for key in keys for one in configs)), None)
    # Most models lack this file, and must start from their cache while the hub is away.
    if not config and checkpoint.seems_to_have("hf_quant_config.json"):
        config = checkpoint.read_json("hf_quant_config.json")
    if not config:
        return lambda module: None
    try:
        readers = {
            "compressed-tensors": _compressed_tensors,
            "fp8": _fp8,
            "modelopt": _modelopt,
            "awq": _awq,
            "mxfp4": _mxfp4,
        }
        method = config.get("quant_method", "modelopt" if "quant_algo" in config.get("quantization", config) else None)
        # ModelOpt's may name the algorithm too, as in modelopt_fp4.
        if not (reader := readers.get(re.sub("^modelopt_.*", "modelopt", str(method).lower()))):
            raise _UnsupportedError(method)
        return _as_stored(reader(config), checkpoint)
    except _UnsupportedError as scheme:
        raise StartupError(
            f"{checkpoint.name} is quantised with {scheme}, which is not supported. "
            "FP8 (E4M3), NVFP4, MXFP4 and INT4 weights are"
        ) from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise StartupError(f"the quantization_config of {checkpoint.name} is not valid: {error!r}") from None


def _as_stored(formats: Formats, checkpoint: Checkpoint) -> Formats:
    """Let the tensors settle what configs leave open: which layers were skipped, and whether inputs were calibrated."""

    @cache
    def stored() -> Collection[str]:
        """Names without any scale are those of the quantiser's source, in an index that it copied."""
        names = list_names(checkpoint)
        return names if any("scale" in name for name in names) else ()

    def format_of(module: str) -> Format | None:
        if not (quant := formats(module)):
            return None
        if f"{module}.weight" in stored() and f"{module}.{quant.scale}" not in stored():
            return None
        if quant.input_scale and stored() and f"{module}.{quant.input_scale}" not in stored():
            return quant._replace(input_scale="")
        return quant

    return format_of


def _compressed_tensors(config: Mapping[str, Any]) -> Formats:
    for extra in "sparsity_config", "transform_config":
        if config.get(extra) and config[extra].get("format") != "dense":
            raise _UnsupportedError(f"compressed-tensors and a {extra}")
    rules: list[tuple[str, Format | None]] = []
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            quant = _compressed_weights(group["weights"])
            if (layout := group.get("format") or config.get("format")) not in _COMPRESSED_LAYOUTS:
                raise _UnsupportedError(f"compressed-tensors' format {layout}")
            if quant.encoding.kind == "fp8" and group.get("input_activations"):
                quant = quant._replace(**_compressed_activations(group["input_activations"]))
            rules += [(target, quant) for target in group["targets"]]
    ignored = [(target, None) for target in config.get("ignore") or ()]
    # As in that library, what is ignored goes first. Then a name goes before a pattern, and both before the class.
    matchers = _match_targets(ignored), _match_targets(rules)
    return lambda module: next((quant for match in matchers for quant in match(module)), None)


def _match_targets(rules: Sequence[tuple[str, Format | None]]) -> Callable[[str], list[Format | None]]:
    named = {common_name(target): quant for target, quant in rules}
    by_spelling = sorted(dict(rules).items())  # The library's order, whatever that of the groups.
    patterns = [(re.compile(target[3:]), quant) for target, quant in by_spelling if target.startswith("re:")]

    def match(module: str) -> list[Format | None]:
        names = _names(module, _NESTINGS)
        by_name, by_class = ([named[key]] if key in named else [] for key in (module, "Linear"))
        return [*by_name, *(quant for pattern, quant in patterns if any(map(pattern.match, names))), *by_class]

    return match


def _compressed_weights(weights: Mapping[str, Any]) -> Format:
    kind, strategy, size = _describe(weights)
    is_symmetric = weights.get("symmetric", True)
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _UnsupportedError("compressed-tensors' reordered groups (actorder)")
    if kind == "int4" and (strategy == "channel" or (strategy == "group" and size > 0 and size % 32 == 0)):
        encoding = Encoding("int4", size if strategy == "group" else 0)
        return Format(encoding, "weight_packed", zero_point="" if is_symmetric else "weight_zero_point")
    if is_symmetric and (kind, strategy, size) == ("float4", "tensor_group", NVFP4_GROUP):
        return COMPRESSED_NVFP4
    if is_symmetric and (kind, strategy, size) == ("float4", "group", MXFP4_GROUP):
        return _MXFP4
    if is_symmetric and kind == "float8" and strategy in _FP8 and (strategy != "block" or size == [FP8_BLOCK] * 2):
        return _FP8[strategy]
    raise _UnsupportedError(f"compressed-tensors' {kind} weights by {strategy}" + (f" of {size}" if size else ""))


def _compressed_activations(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A dynamic scale for a whole tensor would depend on the batch, so it becomes one for each token."""
    kind, strategy, size = _describe(inputs)
    if kind == "float8" and not inputs.get("dynamic") and strategy == "tensor":
        return _STATIC
    if kind == "float8" and inputs.get("dynamic") and (strategy in ("token", "tensor") or size == FP8_BLOCK):
        return {"activations": Scaling(by_group=strategy == "group")}
    return {}


def _describe(values: Mapping[str, Any]) -> tuple[str, str, Any]:
    strategy = values["strategy"]
    return (
        f"{values['type']}{values['num_bits']}",
        strategy,
        values.get("block_structure" if strategy == "block" else "group_size"),
    )


def _fp8(config: Mapping[str, Any]) -> Formats:
    block, kind = config.get("weight_block_size"), config.get("fmt", "e4m3")
    if kind not in ("e4m3", "float8_e4m3fn") or block not in (None, [FP8_BLOCK] * 2):
        raise _UnsupportedError(f"FP8 {kind} in blocks of {block}")
    quant = _FP8["block"]._replace(scale="weight_scale_inv") if block else _FP8["tensor"]
    if config.get("activation_scheme") == "static":
        quant = quant._replace(**_STATIC)
    else:
        quant = quant._replace(activations=Scaling(bool(block), config.get("scale_fmt") == "ue8m0"))
    return _all_but(quant, config, "ignored_layers", "modules_to_not_convert", always=["lm_head"])


def _awq(config: Mapping[str, Any]) -> Formats:
    config = {key: value for key, value in config.items() if value is not None}
    bits, group, version = (
        config.get("bits", 4),
        max(0, int(config.get("group_size", 128))),
        config.get("version", "gemm"),
    )
    if bits != 4 or version.lower() != "gemm" or group % 32:
        raise _UnsupportedError(f"AWQ's {version} with {bits} bits in groups of {group}")
    quant = Format(Encoding("int4", group), "qweight", "scales", zero_point="qzeros" * config.get("zero_point", True))
    return _all_but(quant, config, "modules_to_not_convert", always=["lm_head"])


def _mxfp4(config: Mapping[str, Any]) -> Formats:
    """gpt-oss's, which has only its experts quantised."""
    formats = _all_but(_MXFP4, config, "modules_to_not_convert", always=["lm_head"])
    return lambda module: formats(module) if ".experts." in module else None


def _modelopt(config: Mapping[str, Any]) -> Formats:
    config = config.get("quantization", config)
    if not config["quant_algo"]:  # Only the KV cache was calibrated.
        return lambda module: None
    if config["quant_algo"] != "MIXED_PRECISION":
        return _all_but(_modelopt_format(config), config, "ignore", "exclude_modules")
    listed = {common_name(name): _modelopt_format(layer) for name, layer in config["quantized_layers"].items()}

    def format_of(module: str) -> Format | None:
        """Experts may be listed by their parent."""
        return listed.get(module) or (format_of(module.rpartition(".")[0]) if module else None)

    return format_of


def _modelopt_format(config: Mapping[str, Any]) -> Format:
    algorithm = str(config.get("quant_algo")).upper()
    group = config.get("group_size") or NVFP4_GROUP if "NVFP4" in algorithm else NVFP4_GROUP
    if algorithm not in _MODELOPT or group != NVFP4_GROUP:
        raise _UnsupportedError(f"ModelOpt's {algorithm}" + f" in groups of {group}" * (group != NVFP4_GROUP))
    return _MODELOPT[algorithm]


def _all_but(quant: Format, config: Mapping[str, Any], *keys: str, always: Iterable[str] = ()) -> Formats:
    """Give this format to all but what these keys list: modules, their parents or last names, with * for anything."""
    entries = [*always, *(entry for key in keys for entry in config.get(key) or ())]
    listed = "|".join(re.escape(entry.strip(".")).replace(r"\*", ".*") for entry in entries)
    pattern = re.compile(rf"(?:^|\.)(?:{listed})(?:\.|$)")
    nestings = [nesting for nesting in _NESTINGS if nesting.removeprefix("model.").partition(".")[0] in listed]
    return lambda module: None if any(map(pattern.search, _names(module, nestings))) else quant


def _names(module: str, nestings: Iterable[str]) -> list[str]:
    """List the names that a config may have for a module."""
    nested = [module.replace("model.", f"{nesting}.", 1) for nesting in nestings]
    return [module, *nested, *["language_model.lm_head"] * (module == "lm_head" and bool(nested))]
