"""Builds the model that `--draft` names."""

from collections.abc import Collection
from pathlib import Path

from ekiden.core.checkpoint import Checkpoint, is_on_hub
from ekiden.core.errors import StartupError
from ekiden.core.settings import DRAFTERS
from ekiden.models.drafters.eagle3 import Eagle3, is_eagle3
from ekiden.models.drafters.mtp import Mtp
from ekiden.models.model import Model
from ekiden.models.quant_formats import Formats, read_formats
from ekiden.models.registry import ARCHITECTURES, build_model, parse_config
from ekiden.models.tensor_files import list_names
from ekiden.models.weights import Weights

_WITH_MTP = "deepseek_v3", "deepseek_v32", "glm_moe_dsa"


class _DraftCheckpoint(Checkpoint):
    def weight_files(self, required: bool = True) -> list[Path]:
        """Its safetensors, or else PyTorch's file, which is all that many EAGLE-3 heads have."""
        if (files := super().weight_files(required=False)) or not is_eagle3(self.config):
            return files or super().weight_files(required)
        path = self.find("pytorch_model.bin") if self.downloads_weights else self.folder / "pytorch_model.bin"
        return [path] if path and path.exists() else super().weight_files(required)


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Whether the config declares an MTP layer. Its tensors may have been left out."""
    return checkpoint.config.get("model_type") in _WITH_MTP and bool(checkpoint.config.get("num_nextn_predict_layers"))


def open_drafter(draft: str, target: Checkpoint) -> Checkpoint | None:
    """The checkpoint that has this drafter's weights, if it has any."""
    if draft in DRAFTERS:
        if draft == "mtp" and not has_mtp(target):
            raise StartupError(f"--draft is mtp, but {target.name} has no MTP layer that Ekiden can run")
        return target if draft == "mtp" else None
    if is_on_hub(draft) and "/" not in draft:
        raise StartupError(f"--draft is {draft!r}, and must be {', '.join(DRAFTERS)}, a folder or a model on the hub")
    checkpoint = _DraftCheckpoint(draft, target.downloads_weights)
    if not is_eagle3(checkpoint.config):
        _check_vocabulary(checkpoint, target)
    return checkpoint


def build_drafter(checkpoint: Checkpoint, weights: Weights, target: Model) -> Model:
    """Build the model in a checkpoint from `open_drafter`. Its KV cache lies in the target's blocks."""
    model: Model
    if isinstance(checkpoint, _DraftCheckpoint) and not is_eagle3(checkpoint.config):
        model = build_model(checkpoint, weights, fp8_cache=target.weights.cache_dtype.itemsize == 1)
    else:
        stored = list_names(checkpoint)
        weights.formats, weights.cache_dtype = _as_stored(read_formats(checkpoint), stored), target.weights.cache_dtype
        if isinstance(checkpoint, _DraftCheckpoint):
            model = Eagle3(checkpoint, stored, weights, target)
        elif stored and not any(".eh_proj." in name for name in stored):
            raise StartupError(f"{checkpoint.name} was saved without the tensors of its MTP layer")
        else:
            config, weights.shares_checkpoint = parse_config(checkpoint.name, checkpoint.config), True
            model = Mtp(ARCHITECTURES[config.model_type], config, weights, target)
    if not model.lodge_in(target, f"drafter {checkpoint.config_digest}"):
        raise StartupError(f"{checkpoint.name} cannot draft: it has recurrent layers, or MLA for a windowed target")
    return model


def _as_stored(formats: Formats, stored: Collection[str]) -> Formats:
    """Go by the tensors, as quantisers often skip a drafter's layers and do not say so."""
    return lambda module: (
        quant if (quant := formats(module)) and (not stored or f"{module}.{quant.scale}" in stored) else None
    )


def _check_vocabulary(drafter: Checkpoint, target: Checkpoint) -> None:
    ours, theirs = (one.read_json("tokenizer.json").get("model", {}).get("vocab") for one in (drafter, target))
    if ours and theirs and ours != theirs:
        raise StartupError(f"{drafter.name} cannot draft for {target.name}, as their vocabularies differ")
