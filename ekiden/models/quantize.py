"""Rounds a checkpoint's layers to NVFP4 or FP8, and writes them as compressed-tensors does. It needs no data."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8, FP8_MAX
from ekiden.kernels.gemm.quantized import E2M1, NVFP4_GROUP
from ekiden.models.damage import check_values
from ekiden.models.quant_formats import COMPRESSED_NVFP4
from ekiden.models.registry import build_model
from ekiden.models.tensor_files import StoredTensor, common_name, list_tensors, open_tensors
from ekiden.models.weights import Weights

log = logging.getLogger(__name__)

_FLOATS = {"type": "float", "symmetric": True}
_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4_GROUP, "scale_dtype": str(FP8)},
    ),
    "fp8": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
}
_LEAST_AMAX = 2.0**-100  # Below it, a global scale could overflow float32.
_OTHER_FILES = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json", "LICENSE",
    "additional_chat_templates/tool_use.jinja", "video_preprocessor_config.json", "tiktoken.model",
)  # fmt: skip


def quantize_checkpoint(checkpoint: Checkpoint, out: Path, form: str, device: torch.device | str = "cpu") -> None:
    """Write a copy of the checkpoint to `out`, with its linear layers quantised to `form`.

    Embeddings, the head, routers and vision towers stay as they are. A failure leaves nothing in `out`.
    """
    if form not in _SCHEMES:
        raise StartupError(f"--format is {form!r}, and must be {' or '.join(_SCHEMES)}")
    with _naming_failures(out):
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise StartupError(f"{out} is already there. Name a new or an empty folder")
    weights = build_model(checkpoint, Weights(torch.float32)).weights
    if any(weights.formats(module) for joined in weights.matrices for module in joined):
        raise StartupError(f"{checkpoint.name} is already quantised")
    amax = _find_amax(weights, weights.locate(checkpoint), NVFP4_GROUP if form == "nvfp4" else 1)
    if not amax:
        raise StartupError(f"no matrix of {checkpoint.name} is a multiple of {NVFP4_GROUP} wide. Use --format fp8")
    try:
        with _naming_failures(out), _staging(out.resolve()) as folder:
            _write(checkpoint, folder, form, amax, torch.device(device))
    except torch.OutOfMemoryError:
        raise StartupError(f"{device} has too little free memory. Use --device cpu") from None
    log.info("wrote %s, with %d matrices in %s", out, len(amax), form)


@contextmanager
def _naming_failures(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{out} could not be written: {error}") from None


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """Give a folder whose files become those of `out` once all are written.

    An `out` that exists is filled and not replaced, as it may be a mounted volume or a shell's working directory.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    exists = out.exists()
    with tempfile.TemporaryDirectory(prefix="ekiden-unfinished-", dir=out if exists else out.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        yield folder
        if not exists:
            folder.rename(out)
            return
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):  # It makes them a model.
            path.rename(out / path.name)


def to_nvfp4(weight: torch.Tensor, amax: float) -> dict[str, torch.Tensor]:
    """Quantise a weight to NVFP4, rounding ties to even. `amax` sets the tensor's global scale."""
    tensor_scale = torch.tensor([FP8_MAX * E2M1[-1] / (amax if amax > _LEAST_AMAX else 1)], device=weight.device)
    groups = weight.float().unflatten(1, (-1, NVFP4_GROUP)) * tensor_scale
    scales = _divide(groups.abs().amax(dim=2), E2M1[-1]).clamp_(2**-9, FP8_MAX).to(FP8)
    values = groups.div_(scales.float()[:, :, None]).flatten(1)
    midpoints = torch.tensor([(low + high) / 2 for low, high in pairwise(E2M1)], device=weight.device)
    below, above = (torch.bucketize(values.abs(), midpoints, out_int32=True, right=side) for side in (False, True))
    even = torch.where(below % 2 == 0, below, above).to(torch.uint8)  # They differ only at a tie.
    codes = even + 8 * (values < 0).to(torch.uint8)
    names = COMPRESSED_NVFP4
    return {names.codes: codes[:, ::2] + 16 * codes[:, 1::2], names.scale: scales, names.tensor_scale: tensor_scale}


def to_fp8(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Quantise a weight to FP8 E4M3, with a scale for each output channel."""
    # Readers keep these scales in the model's dtype, so they are rounded before they are used.
    scales = _divide(weight.abs().amax(dim=1, keepdim=True), FP8_MAX).clamp_(min=torch.finfo(weight.dtype).tiny)
    return {"weight": (weight.float() / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8), "weight_scale": scales}


def _divide(values: torch.Tensor, by: float) -> torch.Tensor:
    """Divide with the same bits on every device. For a plain number, a GPU would multiply by its reciprocal."""
    return values / values.new_full((1,), by)


def _find_amax(weights: Weights, files: Mapping[str, StoredTensor], unit: int) -> dict[str, float]:
    """Find the largest magnitude of each weight to be quantised, by stored name.

    Projections that run as one fused matrix get one value, as other engines need a single scale.
    """
    amax: dict[str, float] = {}
    for joined in weights.matrices:
        if "lm_head" in joined or next(iter(joined.values())).shape[1] % unit:
            continue
        by_parent: dict[str, dict[str, float]] = {}
        for module in joined:
            stored = files[f"{module}.weight"]
            by_parent.setdefault(module.rpartition(".")[0], {})[stored.name] = check_values(stored.read(), stored)
        amax |= {name: max(siblings.values()) for siblings in by_parent.values() for name in siblings}
    return amax


def _write(checkpoint: Checkpoint, folder: Path, form: str, amax: Mapping[str, float], device: torch.device) -> None:
    weight_map: dict[str, str] = {}
    ignored, size, paths = {"lm_head"}, 0, checkpoint.weight_files()
    all_stored = list_tensors(paths).values()

    def convert(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
        with open_tensors(path) as file:
            for stored in (one for one in all_stored if one.path == path):  # Stacked experts come apart.
                name, module, tensor = stored.name, stored.name.removesuffix(".weight"), stored.read_from(file)
                if name in amax:
                    tensor = tensor.to(device)
                    parts = to_nvfp4(tensor, amax[name]) if form == "nvfp4" else to_fp8(tensor)
                    yield from ((f"{module}.{part}", values.cpu()) for part, values in parts.items())
                    continue
                check_values(tensor, stored)
                if tensor.dim() == 2 and module != name:
                    ignored.add(module)
                yield name, tensor

    for number, path in enumerate(paths, 1):
        log.info("quantising file %d of %d", number, len(paths))
        shard = f"model-{number:05}-of-{len(paths):05}.safetensors" if len(paths) > 1 else "model.safetensors"
        save_file(tensors := dict(convert(path)), folder / shard, {"format": "pt"})
        (folder / shard).chmod(folder.stat().st_mode & 0o666)  # By the umask. safetensors lets only the owner read.
        weight_map |= dict.fromkeys(tensors, shard)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(paths) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    layout, scheme = _SCHEMES[form]
    group = {"targets": ["Linear"], "format": layout, "weights": _FLOATS | scheme}
    if form == "fp8":
        group["input_activations"] = _FLOATS | {"num_bits": 8, "strategy": "token", "dynamic": True}
    # transformers has a tower, and Nemotron-H's "backbone.", under "model." whether or not the file does.
    renamed = (common_name(name) for name in ignored if not name.startswith("model."))
    ignored |= {f"model.{name.removeprefix('model.')}" for name in renamed if not name.startswith("lm_head")}
    quantization = {
        "quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout,
        "config_groups": {"group_0": group}, "ignore": sorted(ignored),
    }  # fmt: skip
    config = checkpoint.config | {"quantization_config": quantization}
    config.pop("transformers_weights", None)  # Its files have the usual index.
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for source in filter(None, map(checkpoint.find, _OTHER_FILES)):
        (target := folder / source.relative_to(checkpoint.folder)).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
