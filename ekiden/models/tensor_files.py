"""Lists, checks and hashes the tensors in a checkpoint's safetensors files."""

import hashlib
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.progress import Progress

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Vision models nest their parts, depending on the family and on the transformers that saved them.
# Nemotron-H has names of its own, and so has EAGLE-3.
_RENAMED = {
    r"^language_model\.": "",
    r"^model\.(language_model|text_model)\.|^backbone\.": "model.",
    r"^model\.(visual|vision_tower|multi_modal_projector|embed_vision)\.": r"\1.",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^model\.embeddings?\.": "model.embed_tokens.",
    r"^model\.norm_f\.": "model.norm.",
    r"\.block_sparse_moe\.(?=(gate|up|down)_proj)": ".mlp.",  # As transformers saves Kimi Linear's dense layer.
    r"\.moe\.experts\b": ".experts",  # As some quantisers save Gemma 4.
    r"^midlayer\.": "layers.0.",
}
_TOWER = (
    "visual.",
    "model.vision_model.",
    "model.connector.",
    "vision_tower.",
    "multi_modal_projector.",
    "embed_vision.",
)
# Tensors that no layer reads, though the answer is right without them.
_UNNEEDED = re.compile(
    r"""
    \.rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)$ | \.position_ids$  # They follow from the config.
    | \.(input_(global_)?|output_|activation_|[qkv]_|kv_|prob_)scale$  # Of values that stay unquantised here.
    | \.(input|output|[qkv])_zero_point$ | _quantizer\._amax$ | \.[kv]_bias$
    | \.weight_(zero_point|shape)$  # The former is read if it is not symmetric.
    | ^(model\.)?mtp\.  # Multi-token prediction (MTP).
    | ^(model\.)?(vision_tower|mm_projector)\.  # Kimi K2.5's tower, and the pooling head of Gemma 3's.
    | ^(model\.)?(audio_tower|embed_audio|vision_embedder|embed_vision)\.  # Gemma 4's.
    | ^t2d$  # EAGLE-3's, for training.
    """,
    re.VERBOSE,
)
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_scale_inv|_scale|_blocks|_scales)")
_UNSTACKED = {"_blocks": "_packed", "_scales": "_scale"}  # MXFP4's.
_INDEX = "model.safetensors.index.json"
_MAX_HASHING_THREADS = 16
_DTYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64"}


class StoredTensor(NamedTuple):
    path: Path
    name: str  # In its file, or as it would be there if it were not stacked.
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it.
    stack: tuple[str, int, slice, bool] | None = None  # Its stack, its expert and rows there, and if it is transposed.

    def __str__(self) -> str:
        return f"{self.name} in {self.stack[0]} in {self.path}" if self.stack else f"{self.name} in {self.path}"

    def read(self) -> torch.Tensor:
        with open_tensors(self.path) as file:
            return self.read_from(file)

    def read_from(self, file: Any) -> torch.Tensor:
        if not self.stack:
            return file.get_tensor(self.name)
        name, expert, rows, is_transposed = self.stack
        matrix = file.get_slice(name)[expert].flatten(1)
        return (matrix.T if is_transposed else matrix)[rows].contiguous()


class _TorchFile:
    """A file of PyTorch's, with the methods of a safetensors file. Only tensors are unpickled, and no code."""

    def __init__(self, path: Path) -> None:
        try:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
            self.keys, self.get_tensor = tensors.keys, tensors.__getitem__
        except Exception:  # Its errors have no common base, and advise running the file's code.
            raise StartupError(f"{path} is damaged or cut off, or holds more than tensors") from None

    def get_slice(self, name: str) -> SimpleNamespace:
        tensor = self.get_tensor(name)
        return SimpleNamespace(get_shape=tensor.size, get_dtype=lambda: _DTYPE_NAMES.get(tensor.dtype, tensor.dtype))


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with nullcontext(_TorchFile(path)) if path.suffix == ".bin" else safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged or cut off: {error}") from None


def list_tensors(paths: Collection[Path]) -> dict[str, StoredTensor]:
    """Read the files' headers. Tensors are listed under the names that layers know them by."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        with open_tensors(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                header = file.get_slice(name)
                if (twin := tensors.get(common := common_name(name))) and twin.name != name:
                    raise StartupError(f"{path} holds {name} beside {twin.name}, and only one of them can be meant")
                tensors[common] = StoredTensor(path, name, tuple(header.get_shape()), header.get_dtype())
    return {name: one for common, stored in tensors.items() for name, one in _unstack(common, stored, tensors)}


def _unstack(
    name: str, stored: StoredTensor, tensors: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """List a stack of experts as the tensors of separate ones, and any other tensor as it is."""
    if not (parts := _STACKED.fullmatch(name)) or len(stored.shape) < 3:
        yield name, stored
        return
    owner, kinds, suffix = parts[1], parts[2].split("_"), _UNSTACKED.get(parts[3], parts[3])
    up, down = (tensors.get(f"{owner}.{kind}_proj") for kind in ("gate_up", "down"))
    is_transposed = bool(up and down and up.shape[1] != 2 * down.shape[-1])  # As in Qwen3-VL and gpt-oss.
    is_interleaved = f"{owner}.gate_up_proj_bias" in tensors  # As in gpt-oss.
    matrix = stored.shape[1], math.prod(stored.shape[2:])
    rows, columns = matrix[::-1] if is_transposed else matrix
    rows //= len(kinds)
    for expert, (index, kind) in product(range(stored.shape[0]), enumerate(kinds)):
        own_rows = slice(index, None, len(kinds)) if is_interleaved else slice(index * rows, (index + 1) * rows)
        own, stack = f".{expert}.{kind}_proj.weight{suffix}", (stored.name, expert, own_rows, is_transposed)
        yield (
            owner + own,
            stored._replace(name=stored.name.rpartition(".")[0] + own, shape=(rows, columns), stack=stack),
        )


def list_names(checkpoint: Checkpoint) -> Collection[str]:
    """The tensors' names, from the index if there is one, so that no shard is fetched. A mere config has none."""
    # Either goes before the usual index, which a quantiser may have copied from its source.
    has_other = checkpoint.config.get("transformers_weights") or (checkpoint.folder / "model.safetensors").exists()
    indexed = not has_other and checkpoint.seems_to_have(_INDEX) and checkpoint.read_json(_INDEX).get("weight_map")
    return _common_names(tuple(indexed)) if indexed else list_tensors(checkpoint.weight_files(required=False))


@lru_cache(maxsize=1)
def _common_names(names: tuple[str, ...]) -> frozenset[str]:
    """This takes a second for a large MoE, of which a plan builds many."""
    return frozenset(map(common_name, names))


def refuse_unexplained(checkpoint: Checkpoint, stored: Collection[str], used: Collection[str]) -> None:
    """Refuse tensors that should shape the answer, and that no layer reads: a classifier's head, or an adapter.

    `used` are those of the language model or of the vision tower, and the other's are not judged.
    """
    is_tower = any(name.startswith(_TOWER) for name in used)
    # DeepSeek and GLM number their layers of multi-token prediction after the others.
    mtp_layers = tuple(name.partition("eh_proj.")[0] for name in stored if ".eh_proj." in name)
    unexplained = sorted(
        name
        for name in stored
        if name not in used
        and not (checkpoint.has_vision and name.startswith(_TOWER) != is_tower)
        and not (name == HEAD or name.startswith(mtp_layers) or _UNNEEDED.search(name))
        and not (".indexer." in name and "indexer_types" in checkpoint.config)  # A layer may share another's.
    )
    if unexplained:
        saved_as = f", saved as {classes}," if (classes := checkpoint.config.get("architectures")) else ""
        kind = checkpoint.config.get("model_type", "drafting")
        raise StartupError(
            f"{checkpoint.name}{saved_as} holds {len(unexplained)} tensors that a {kind} "
            f"language model with its config.json has no place for, the first being {unexplained[0]}"
        )


def digest_weights(checkpoint: Checkpoint) -> str:
    """Identify the weights by every tensor's name, type, shape and bytes, however they are sharded or loaded."""
    digests: list[bytes] = []
    with ThreadPoolExecutor(min(_MAX_HASHING_THREADS, len(os.sched_getaffinity(0)))) as threads:
        for path in Progress(checkpoint.weight_files(), "identifying the weights"):
            with open_tensors(path) as file:
                # One thread makes them all, as many would spend their time handing each other the GIL.
                tensors = [_titled_bytes(name, file.get_tensor(name)) for name in file.keys()]  # noqa: SIM118
                digests += threads.map(_digest, tensors)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _titled_bytes(name: str, tensor: torch.Tensor) -> tuple[str, memoryview]:
    return f"{common_name(name)} {tensor.dtype} {tuple(tensor.shape)}", tensor.flatten().view(torch.uint8).numpy().data


def _digest(tensor: tuple[str, memoryview]) -> bytes:
    title, data = tensor
    digest = hashlib.sha256(title.encode())
    digest.update(data)
    return digest.digest()


def common_name(name: str) -> str:
    """The name that layers know a stored tensor or module by."""
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
