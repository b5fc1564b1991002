"""Quantised checkpoints that the compressed-tensors library writes and reads, and the same in other layouts."""

import json
import shutil
from functools import partial

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
    fake_quantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from ekiden.core.checkpoint import Checkpoint
from ekiden.models.matrices import take_matrix
from ekiden.models.registry import build_model
from ekiden.models.weights import Weights, open_weights
from ekiden.parallel.ranks import Ranks
from tests.checkpoints import load_reference

WITH_ACTIVATIONS = "FP8", "FP8_DYNAMIC", "FP8_BLOCK"
SCHEMES = "NVFP4", "MXFP4A16", "W4A16", "W4A16_ASYM", *WITH_ACTIVATIONS
INPUT_SCALE = 2**-7  # Low enough that some inputs saturate.
LEFT_ALONE = "model.layers.0.self_attn.o_proj"


class RoundingCache(DynamicCache):
    def update(self, keys, values, *more, **options):
        return super().update(*(one.to(torch.float8_e4m3fn).float() for one in (keys, values)), *more, **options)


def write_with_library(source, folder, preset, ignore=(LEFT_ALONE,), **weights):
    """Each of q, k and v gets a tensor scale of its own. By default the head is quantised, and one layer is not."""
    model, scheme = load_reference(source), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module, scheme.weights)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(INPUT_SCALE)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    return folder


@torch.no_grad()
def _calibrate(module, scheme):
    weight, scales = module.weight, module.weight_scale
    rows, columns = scales.shape if scales.dim() == 2 else (1, 1)
    window = scheme.block_structure or (len(weight) // rows, weight.shape[1] // columns)
    least, most = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], window, ceil_mode=True)[0] for sign in (-1, 1)
    )
    tensor_scale = None
    if hasattr(module, "weight_global_scale"):
        tensor_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    found, zero_points = calculate_qparams(least, most, scheme, tensor_scale)
    scales.copy_(found.view(scales.shape).bfloat16() if scheme.type == "int" else found.view(scales.shape))
    if not scheme.symmetric:
        module.weight_zero_point.copy_(zero_points)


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


def unpacked_matrices(folder, ranks=Ranks()):  # noqa: B008
    return [(joined, matrix.float()) for joined, matrix in taken_matrices(folder, ranks)]


def taken_matrices(folder, ranks=Ranks()):  # noqa: B008
    """Each quantised matrix as Ekiden takes it, with the parts that it joins."""
    model = Checkpoint(str(folder))
    wanted = build_model(model, Weights(torch.float32, ranks)).weights
    weights = open_weights(wanted, model, torch.device("cpu"))
    weights.formats = wanted.formats
    packed = [joined for joined in wanted.matrices if wanted.formats(next(iter(joined)))]
    return [(joined, take_matrix(weights, joined)) for joined in packed]


def write_unpacked(folder, target):
    """For transformers. The library rounds NVFP4 to bfloat16, so here it unpacks again, in float32."""

    tensors = unpack_with_library(folder)
    stored = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    (scheme,) = QuantizationConfig.model_validate(read_config(folder)["quantization_config"]).config_groups.values()
    for name, codes in stored.items():
        if f"{(module := name.removesuffix('.weight_packed'))}.weight_global_scale" in stored:
            values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
            scales, whole = stored[f"{module}.weight_scale"].float(), stored[f"{module}.weight_global_scale"]
            tensors[f"{module}.weight"] = dequantize(values, scales, args=scheme.weights, global_scale=whole)
        elif codes.dtype == torch.float8_e4m3fn and name.endswith(".weight"):
            tensors[name] = dequantize(codes, stored[f"{name}_scale"].float(), args=scheme.weights)
    return rewrite(folder, target, tensors, None)


def without_activations(folder, target):
    """The same weights, in a checkpoint that asks for no quantised activations."""
    config = read_config(folder)["quantization_config"]
    for group in config["config_groups"].values():
        group.pop("input_activations", None)
    tensors = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    return rewrite(folder, target, tensors, config)


def round_inputs(reference, folder):
    """Have the library round the input of each quantised layer of a transformers model, as the checkpoint asks."""
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    (arguments,) = (scheme.input_activations for scheme in config.config_groups.values())

    def rounded(x):
        if not arguments.dynamic:
            return fake_quantize(x, torch.tensor([INPUT_SCALE]), None, arguments)
        padded = torch.nn.functional.pad(x.view(1, -1, x.shape[-1]), (0, -x.shape[-1] % 128))  # To whole groups.
        result = fake_quantize(padded, *compute_dynamic_scales_and_zp(padded, arguments, None), arguments)
        return result[..., : x.shape[-1]].reshape(x.shape)

    def run_experts(experts, x, ids, weights):
        gates, values = torch.einsum("tkoi,ti->tko", experts.gate_up_proj[ids], rounded(x)).chunk(2, dim=2)
        inner = rounded(torch.nn.functional.silu(gates) * values)
        return torch.einsum("tkoi,tki,tk->to", experts.down_proj[ids], inner, weights)

    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear) and name not in config.ignore and not name.endswith("kv_b_proj"):
            module.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
        elif name.endswith(".experts"):
            module.forward = partial(run_experts, module)
    return reference


def write_awq(folder, target):
    """An asymmetric INT4 checkpoint in AWQ's layout. The library's converter must give the first one back."""
    stored, tensors = load_file(folder / "model.safetensors"), {}

    def pack(values):
        words = (
            (values.T.int() + 8).unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]] << torch.arange(0, 32, 4)
        ).sum(2)
        return words.int()

    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if module == "lm_head":  # AWQ never quantises it.
            tensors["lm_head.weight"] = unpack_with_library(folder)["lm_head.weight"]
        elif kind == "weight_packed":
            scales, shape = stored[f"{module}.weight_scale"], stored[f"{module}.weight_shape"]
            tensors[f"{module}.qweight"], tensors[f"{module}.scales"] = (
                pack(unpack_from_int32(tensor, 4, shape)),
                scales.T.half(),
            )
            tensors[f"{module}.qzeros"] = pack(
                unpack_from_int32(stored[f"{module}.weight_zero_point"], 4, scales.shape, 0)
            )
        elif not kind.startswith("weight_"):
            tensors[name] = tensor
    assert all(
        torch.equal(one.to(stored[name].dtype), stored[name])
        for name, one in AutoAWQConverter().process(dict(tensors)).items()
        if "lm_head" not in name
    )
    return rewrite(folder, target, tensors, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"})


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
