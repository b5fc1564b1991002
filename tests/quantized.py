"""Quantised checkpoints that the compressed-tensors library writes and reads, and the same in other layouts."""

import json
import shutil

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.checkpoints import load_reference

SCHEMES = "NVFP4", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"
LEFT_ALONE = "model.layers.0.self_attn.o_proj"


def write_with_library(source, folder, preset):
    """Each of q, k and v gets a tensor scale of its own. The head is quantised, and one layer is not."""
    model, scheme = load_reference(source), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=[LEFT_ALONE]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    return folder


@torch.no_grad()
def _calibrate(module, scheme):
    weight, scales = module.weight, module.weight_scale
    rows, columns = scales.shape if scales.dim() == 2 else (1, 1)
    window = scheme.block_structure or (len(weight) // rows, weight.shape[1] // columns)
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], window, ceil_mode=True)[0]
    tensor_scale = None
    if hasattr(module, "weight_global_scale"):
        tensor_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales.copy_(calculate_qparams(-largest, largest, scheme, tensor_scale)[0].view(scales.shape))


def unpack_with_library(folder):
    """Every tensor of a checkpoint in the library's layout, with its matrices as the library unpacks them."""
    tensors = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    (scheme,), compressor = config.config_groups.values(), BaseCompressor.get_value_from_registry(config.format)
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        own = [name for name in tensors if name.rpartition(".")[0] == module and not name.endswith("bias")]
        state = {name.rpartition(".")[2]: tensors.pop(name) for name in own}
        tensors[f"{module}.weight"] = compressor.decompress(state, scheme)["weight"]
    return tensors


def write_unpacked(folder, target):
    """For transformers. The library rounds NVFP4 to bfloat16, so here it unpacks again, in float32."""

    tensors = unpack_with_library(folder)
    stored = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    (scheme,) = QuantizationConfig.model_validate(read_config(folder)["quantization_config"]).config_groups.values()
    for name, codes in stored.items():
        if (module := name.removesuffix(".weight_packed")) != name:
            values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
            scales, whole = stored[f"{module}.weight_scale"].float(), stored[f"{module}.weight_global_scale"]
            tensors[f"{module}.weight"] = dequantize(values, scales, args=scheme.weights, global_scale=whole)
        elif codes.dtype == torch.float8_e4m3fn and name.endswith(".weight"):
            tensors[name] = dequantize(codes, stored[f"{name}_scale"].float(), args=scheme.weights)
    return rewrite(folder, target, tensors, None)


def rewrite(folder, target, tensors, quantization):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, target / "model.safetensors")
    config = {key: value for key, value in read_config(folder).items() if key != "quantization_config"}
    (target / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    return target


def read_config(folder):
    return json.loads((folder / "config.json").read_text())
