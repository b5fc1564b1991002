"""A model's weights. On a GPU they are views into one allocation, which workers can then share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ekiden.cache.layout import round_up
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.progress import Progress
from ekiden.kernels.gemm.quantized import SWIZZLE_COLUMNS, Matrix, swizzle
from ekiden.models.damage import LARGEST_WEIGHT, check_values, largest
from ekiden.models.quant_formats import Formats
from ekiden.models.shards import FLOAT_TYPES, Part, Shape, Shard
from ekiden.models.tensor_files import StoredTensor, list_tensors, open_tensors, refuse_unexplained
from ekiden.parallel.ranks import Ranks

_ALIGNMENT = 256
_SWIZZLE_BYTES = 4 * 2**20  # At a time, as no budget counts the several times as many that swizzling takes.
_SINGLE_RANK = Ranks()
_LOADING, _LOADING_THREADS = "loading tensors", 8


class _Placement(NamedTuple):
    offset: int
    shape: Shape
    row_stride: int
    dtype: torch.dtype
    swizzled: str  # The kind of its 4-bit codes, if a GPU has them swizzled.


class Weights:
    """Hands layers their tensors. This base class gives only meta tensors, and records where each would lie."""

    # Whether a layer's first expert stands for the others, as naming the tensors of all takes seconds.
    one_expert_for_all = False

    def __init__(self, dtype: torch.dtype, ranks: Ranks = _SINGLE_RANK) -> None:
        self.dtype, self.ranks = dtype, ranks
        self.cache_dtype = dtype  # Of attention's keys and values.
        self.nbytes = 0
        self.shares_checkpoint = False  # Whether its other tensors are another model's.
        self.unread: list[str] = []  # The starts of the names of tensors that may be stored, and do nothing.
        self.formats: Formats = lambda module: None
        self.matrices: list[Mapping[str, Shard]] = []  # The modules that may be quantised, as they are joined.
        self.expert_stacks: list[tuple[Matrix, int, int]] = []  # If only sized: each, its bytes, and all experts.
        self._placed: list[tuple[Sequence[Part], _Placement]] = []

    @property
    def unpacking_bytes(self) -> int:
        """The working memory of the largest quantised GEMM's torch form, which joins three modules at most."""
        packed = (part for joined in self.matrices for module, part in joined.items() if self.formats(module))
        return 3 * 16 * max((math.prod(part.kept_shape) for part in packed), default=0)

    def take(
        self, tensors: Mapping[str, Shape | Shard], aligned_rows: bool = False, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Return the checkpoint's tensors of these names, concatenated along their first dimension."""
        parts = [(shard if isinstance(shard, Shard) else Shard(shard)).of(name) for name, shard in tensors.items()]
        return self.take_parts(parts, dtype, aligned_rows)

    def take_parts(
        self, parts: Sequence[Part], dtype: torch.dtype | None = None, aligned_rows: bool = False, swizzled: str = ""
    ) -> torch.Tensor:
        """Return a tensor of these parts. With `aligned_rows`, each row starts at a multiple of 8 values."""
        dtype, row_shape = dtype or self.dtype, parts[0].shape[1:]
        row_stride = round_up(math.prod(row_shape), SWIZZLE_COLUMNS // 2 if swizzled else 8 if aligned_rows else 1)
        rows = sum(part.shape[0] for part in parts)
        place = _Placement(self.nbytes, (rows, *row_shape), row_stride, dtype, swizzled)
        self._placed.append((parts, place))
        self.nbytes += round_up(rows * row_stride * dtype.itemsize, _ALIGNMENT)
        return self._fetch(parts, place)

    def locate(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """Find each tensor in the files' headers, and refuse files that do not match the config."""
        stored = list_tensors(checkpoint.weight_files())
        wanted = {name: one for parts, _ in self._placed for part in parts for name, one in part.sources.items()}
        found = {name: stored[name] for name in wanted if name in stored}
        for name, (path, _, shape, dtype, _) in found.items():
            if not (expected := wanted[name]).has_shape(shape):
                raise StartupError(f"{name} in {path} has the shape {shape}, but config.json implies {expected.shape}")
            if dtype == "F8_E4M3" and expected.types == FLOAT_TYPES:
                raise StartupError(
                    f"{name} in {path} is stored as {dtype}, but it has no scale that config.json describes, or is "
                    "part of an embedding or a vision tower, which must not be quantised"
                )
            if dtype not in expected.types:
                raise StartupError(
                    f"{name} in {path} is stored as {dtype}, but config.json implies {' or '.join(expected.types)}"
                )
        if not self.shares_checkpoint:
            refuse_unexplained(checkpoint, [name for name in stored if not name.startswith(tuple(self.unread))], wanted)
        if missing := [name for name in wanted if name not in stored]:
            raise StartupError(f"{checkpoint.name} lacks {len(missing)} of its tensors, the first being {missing[0]}")
        return found

    def load(self, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
        """Allocate the memory for `GpuWeights`, and fill it."""
        files, by_file = self.locate(checkpoint), defaultdict(list)
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)
        for parts, place in self._placed:
            for part, rows in _by_part(self._view(memory, place), parts):
                by_file[_first_source(part, files).path].append((part, rows, place.swizzled))

        def load_file(path: Path) -> None:
            with open_tensors(path) as file:
                for part, rows, swizzled in by_file[path]:
                    _fill(rows, _make(part, files, file), swizzled)
                    progress.update()

        total = sum(map(len, by_file.values()))
        with Progress(desc=_LOADING, total=total) as progress, ThreadPoolExecutor(_LOADING_THREADS) as threads:
            list(threads.map(load_file, by_file))
        for parts, place in self._placed:
            _check_loaded(self._view(memory, place), parts, files)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        return memory

    def _fetch(self, parts: Sequence[Part], place: _Placement) -> torch.Tensor:
        return torch.empty(place.shape, dtype=place.dtype, device="meta")

    def _view(self, memory: torch.Tensor, place: _Placement) -> torch.Tensor:
        rows = memory[place.offset :][: place.shape[0] * place.row_stride * place.dtype.itemsize].view(place.dtype)
        if place.swizzled:
            return rows.view(-1, place.row_stride).view(torch.int32)
        return rows.view(-1, place.row_stride)[:, : math.prod(place.shape[1:])].view(place.shape)


class SizedWeights(Weights):
    """Weights that are only measured, for a memory plan. They cannot be located or loaded."""

    one_expert_for_all = True


class GpuWeights(Weights):
    """Weights that are views into the one allocation that `Weights.load` filled."""

    def __init__(self, dtype: torch.dtype, memory: torch.Tensor, ranks: Ranks) -> None:
        super().__init__(dtype, ranks)
        self._memory = memory

    def _fetch(self, parts: Sequence[Part], place: _Placement) -> torch.Tensor:
        return self._view(self._memory, place)


class CpuWeights(Weights):
    """Weights that are read when asked for. Each belongs to its layer alone, so prepacking frees the original."""

    def __init__(self, dtype: torch.dtype, files: Mapping[str, StoredTensor], ranks: Ranks) -> None:
        super().__init__(dtype, ranks)
        self._files = files
        self._progress = Progress(desc=_LOADING, total=len(files))

    def _fetch(self, parts: Sequence[Part], place: _Placement) -> torch.Tensor:
        tensor = torch.zeros(place.shape, dtype=place.dtype)
        for part, rows in _by_part(tensor, parts):
            with open_tensors(_first_source(part, self._files).path) as file:
                _fill(rows, _make(part, self._files, file))
            self._progress.update(len(part.sources))
        _check_loaded(tensor, parts, self._files)
        if self._progress.n >= len(self._files):
            self._progress.close()
        return tensor


def open_weights(planned: Weights, checkpoint: Checkpoint, device: torch.device) -> CpuWeights | GpuWeights:
    """Load real weights, for a second build of the model that was built on `planned`."""
    if device.type == "cuda":
        return GpuWeights(planned.dtype, planned.load(checkpoint, device), planned.ranks)
    return CpuWeights(planned.dtype, planned.locate(checkpoint), planned.ranks)


def _first_source(part: Part, files: Mapping[str, StoredTensor]) -> StoredTensor:
    return files[next(iter(part.sources))]


def _make(part: Part, files: Mapping[str, StoredTensor], first_file: Any) -> torch.Tensor:
    """Make a part's values. The file of its first source is open, and nearly always has the others too."""
    sources = [files[name] for name in part.sources]
    tensors = [one.read_from(first_file) if one.path == sources[0].path else one.read() for one in sources]
    if len(sources) > 1:  # The result would not show which is damaged, or might hide it.
        for tensor, stored in zip(tensors, sources, strict=True):
            check_values(tensor, stored)
    return part.make(*tensors)


def _by_part(tensor: torch.Tensor, parts: Sequence[Part]) -> Iterable[tuple[Part, torch.Tensor]]:
    return zip(parts, tensor.split([part.shape[0] for part in parts]), strict=True)


def _fill(rows: torch.Tensor, values: torch.Tensor, swizzled: str = "") -> None:
    if not swizzled:
        rows[: len(values)] = values
        return
    at_once = max(1, _SWIZZLE_BYTES // (rows.shape[1] * rows.itemsize))
    for target, codes in zip(rows[: len(values)].split(at_once), values.split(at_once), strict=True):
        target[:] = swizzle(codes.to(rows.device), swizzled)


def _check_loaded(tensor: torch.Tensor, parts: Sequence[Part], files: Mapping[str, StoredTensor]) -> None:
    """Refuse NaN, infinity and what would overflow, also in the conversion.

    A look waits for the GPU, and an MoE has tens of thousands of parts. So only a suspect tensor's get one each.
    """
    if largest(tensor) < LARGEST_WEIGHT:
        return
    for part, rows in _by_part(tensor, parts):
        if not (found := largest(rows)) < LARGEST_WEIGHT:
            with open_tensors((stored := _first_source(part, files)).path) as file:
                check_values(_make(part, files, file), stored)
            if not found < math.inf:
                dtype = str(tensor.dtype).removeprefix("torch.")
                raise StartupError(f"{stored} holds a value too large for {dtype}. Change --dtype")
