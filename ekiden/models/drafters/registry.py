"""Builds the model that `--draft` names."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ekiden.core.checkpoint import TIKTOKEN_FILE, Checkpoint, is_on_hub
from ekiden.core.errors import StartupError
from ekiden.core.settings import DRAFTERS
from ekiden.core.tiktoken_file import has_only_tiktoken
from ekiden.models.drafters.eagle3 import Eagle3, is_eagle3
from ekiden.models.drafters.gemma4_assistant import Gemma4Assistant
from ekiden.models.drafters.mtp import Mtp
from ekiden.models.model import Model
from ekiden.models.quant_formats import Format, Formats, read_formats
from ekiden.models.registry import build_model, find_family
from ekiden.models.tensor_files import list_names
from ekiden.models.weights import Weights


class _DraftCheckpoint(Checkpoint):
    def weight_files(self, required: bool = True) -> list[Path]:
        """Its safetensors, or else PyTorch's file, which is all that many EAGLE-3 heads have."""
        if (files := super().weight_files(required=False)) or not is_eagle3(self.config):
            return files or super().weight_files(required)
        path = self.find("pytorch_model.bin") if self.downloads_weights else self.folder / "pytorch_model.bin"
        return [path] if path and path.exists() else super().weight_files(required)


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Whether the config declares an MTP layer. Its tensors may have been left out."""
    layout, fields = find_family(checkpoint)[0].mtp, checkpoint.config.get("text_config") or checkpoint.config
    return bool(layout and fields.get(layout.declared_by))


def open_drafter(draft: str, target: Checkpoint) -> Checkpoint | None:
    """The checkpoint that has this drafter's weights, if it has any."""
    if draft in DRAFTERS:
        if draft == "mtp" and not has_mtp(target):
            raise StartupError(f"--draft is mtp, but {target.name} has no MTP layer that Ekiden can run")
        return target if draft == "mtp" else None
    if is_on_hub(draft) and "/" not in draft:
        raise StartupError(f"--draft is {draft!r}, and must be {', '.join(DRAFTERS)}, a folder or a model on the hub")
    checkpoint = _DraftCheckpoint(draft, target.downloads_weights)
    if not (is_eagle3(checkpoint.config) or _is_assistant(checkpoint)):
        _check_vocabulary(checkpoint, target)
    return checkpoint


def build_drafter(checkpoint: Checkpoint, weights: Weights, target: Model) -> Model:
    """Build the model in a checkpoint from `open_drafter`. Its KV cache lies in the target's blocks."""
    weights.ranks = replace(weights.ranks, tp_slices=0)  # No answer depends on its bits.
    try:
        model = _build(checkpoint, weights, target)
    except StartupError as error:
        if checkpoint.name in str(error):
            raise
        raise StartupError(f"{checkpoint.name} cannot draft: {error}") from None  # Or the target would seem at fault.
    if model.layout.by_request != target.layout.by_request:
        raise StartupError(
            f"under --enable-expert-parallel, {checkpoint.name} can draft only if both or neither have MLA"
        )
    if not model.lodge_in(target, f"drafter {checkpoint.config_digest}"):
        cause = (
            "recurrent layers" if any(spec.recurrent for spec in model.layout.specs) else "MLA, and the model a window"
        )
        raise StartupError(f"{checkpoint.name} cannot draft, as it has {cause}. For an MTP layer, give --draft mtp")
    return model


def _build(checkpoint: Checkpoint, weights: Weights, target: Model) -> Model:
    if _is_assistant(checkpoint):
        weights.formats, weights.cache_dtype = read_formats(checkpoint), target.weights.cache_dtype
        return Gemma4Assistant(checkpoint, weights, target)
    if isinstance(checkpoint, _DraftCheckpoint) and not is_eagle3(checkpoint.config):
        return build_model(checkpoint, weights, fp8_cache=target.weights.cache_dtype.itemsize == 1)
    stored = list_names(checkpoint)
    weights.formats, weights.cache_dtype = _as_stored(read_formats(checkpoint), stored), target.weights.cache_dtype
    build = Eagle3 if isinstance(checkpoint, _DraftCheckpoint) else _build_mtp
    return build(checkpoint, stored, weights, target)


def _is_assistant(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "gemma4_assistant"


def _build_mtp(checkpoint: Checkpoint, stored: Collection[str], weights: Weights, target: Model) -> Mtp:
    (family, config), weights.shares_checkpoint = find_family(checkpoint), True
    assert family.mtp
    if stored and f"{family.mtp.hidden_norm.format(config.num_hidden_layers)}.weight" not in stored:
        raise StartupError(f"{checkpoint.name} was saved without the tensors of its MTP layer")
    return Mtp(family.layers, family.mtp, config, weights, target)


def _as_stored(formats: Formats, stored: Collection[str]) -> Formats:
    """Go by the tensors, as quantisers often skip a drafter's layers and do not say so."""

    def format_of(module: str) -> Format | None:
        quant = formats(module)
        return quant if quant and (not stored or f"{module}.{quant.scale}" in stored) else None

    return format_of


def _check_vocabulary(drafter: Checkpoint, target: Checkpoint) -> None:
    if not (ours := _vocabulary(drafter)):
        raise StartupError(f"{drafter.name} is no EAGLE-3 head, and has no tokenizer. EAGLE-1 and 2 are not supported")
    if (theirs := _vocabulary(target)) and ours != theirs:
        raise StartupError(f"{drafter.name} cannot draft for {target.name}, as their vocabularies differ")


def _vocabulary(checkpoint: Checkpoint) -> object:
    if has_only_tiktoken(checkpoint):
        return checkpoint.require(TIKTOKEN_FILE).read_bytes().split()
    return checkpoint.read_json("tokenizer.json").get("model", {}).get("vocab")
