"""A model's weights. On a GPU they are views into one allocation, which workers can then share."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ekiden.cache.layout import round_up
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.progress import Progress
from ekiden.kernels.gemm.quantized import SWIZZLE_COLUMNS, swizzle
from ekiden.models.quant_formats import Formats
from ekiden.models.shards import Shape, Shard
from ekiden.models.tensor_files import StoredTensor, list_tensors, open_tensors, refuse_unexplained
from ekiden.parallel.ranks import Ranks

_ALIGNMENT = 256
_SWIZZLE_BYTES = 4 * 2**20  # At a time, as no budget counts the several times as many that swizzling takes.
_FLOAT_TYPES = ("BF16", "F16", "F32")
_PACKED_TYPES = {torch.uint8: ("U8",), torch.float8_e4m3fn: ("F8_E4M3",)}
_SINGLE_RANK = Ranks()
_LOADING = "loading tensors"


class _Placement(NamedTuple):
    offset: int
    shape: Shape
    row_stride: int
    dtype: torch.dtype
    swizzled: bool


class Weights:
    """Hands layers their tensors. This base class gives only meta tensors, and records where each would lie."""

    def __init__(self, dtype: torch.dtype, ranks: Ranks = _SINGLE_RANK) -> None:
        self.dtype, self.ranks = dtype, ranks
        self.nbytes = 0
        self.formats: Formats = lambda module: None
        self.matrices: list[Mapping[str, Shard]] = []  # The modules that may be quantised, as they are joined.
        self._shards: dict[str, Shard] = {}
        self._placements: dict[str, _Placement] = {}

    @property
    def unpacking_bytes(self) -> int:
        """The working memory of the largest quantised GEMM's torch form, which joins three modules at most."""
        packed = (part for joined in self.matrices for module, part in joined.items() if self.formats(module))
        return 3 * 16 * max((math.prod(part.kept_shape) for part in packed), default=0)

    def take(
        self,
        parts: Mapping[str, Shape | Shard],
        aligned_rows: bool = False,
        dtype: torch.dtype | None = None,
        swizzled: bool = False,
    ) -> torch.Tensor:
        """Return the checkpoint's tensors of these names, concatenated along their first dimension.

        With `aligned_rows`, each row starts at a multiple of 8 values. With `swizzled`, a GPU has NVFP4 codes swizzled.
        """
        shards = {name: part if isinstance(part, Shard) else Shard(part) for name, part in parts.items()}
        dtype, shapes = dtype or self.dtype, [part.kept_shape for part in shards.values()]
        unit = SWIZZLE_COLUMNS // 2 if swizzled else 8 if aligned_rows else 1
        row_stride = round_up(math.prod(shapes[0][1:]), unit)
        start = end = self.nbytes
        for name, shape in zip(shards, shapes, strict=True):
            self._placements[name] = _Placement(end, shape, row_stride, dtype, swizzled)
            end += shape[0] * row_stride * dtype.itemsize
        self._shards |= shards
        self.nbytes = round_up(end, _ALIGNMENT)
        joined_shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
        return self._fetch(list(shards), _Placement(start, joined_shape, row_stride, dtype, swizzled))

    def locate(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """Find each tensor in the files' headers, and refuse files that do not match the config."""
        stored = list_tensors(checkpoint.weight_files())
        found = {name: stored[name] for name in self._placements if name in stored}
        for name, (path, _, shape, dtype) in found.items():
            if not (shard := self._shards[name]).matches(shape):
                raise StartupError(f"{name} in {path} has the shape {shape}, but config.json implies {shard.shape}")
            if dtype not in (types := _PACKED_TYPES.get(self._placements[name].dtype, _FLOAT_TYPES)):
                raise StartupError(
                    f"{name} in {path} is stored as {dtype}, but config.json implies {' or '.join(types)}"
                )
        refuse_unexplained(checkpoint, stored, self._placements)
        if missing := [name for name in self._placements if name not in stored]:
            raise StartupError(f"{checkpoint.name} lacks {len(missing)} of its tensors, the first being {missing[0]}")
        return found

    def load(self, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
        """Allocate the memory for `GpuWeights`, and fill it."""
        files = self.locate(checkpoint)
        if any(
            place.dtype is torch.float8_e4m3fn and name.endswith(".weight") for name, place in self._placements.items()
        ):
            _check_fp8(device)
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)

        def load_file(path: Path) -> None:
            with open_tensors(path) as file:
                for name, stored in files.items():
                    if stored.path == path:
                        self._fill(memory, self._placements[name], stored, self._shards[name].read(file, stored.name))
                        progress.update()

        with Progress(desc=_LOADING, total=len(files)) as progress, ThreadPoolExecutor(8) as threads:
            list(threads.map(load_file, {stored.path for stored in files.values()}))
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        return memory

    def _fill(self, memory: torch.Tensor, place: _Placement, stored: StoredTensor, values: torch.Tensor) -> None:
        target = self._view(memory, place)[: len(values)]
        if not place.swizzled:
            _copy_finite(target, values, stored)
            return
        rows = max(1, _SWIZZLE_BYTES // place.row_stride)
        for target_rows, codes in zip(target.split(rows), values.split(rows), strict=True):
            target_rows[:] = swizzle(codes.to(memory.device))

    def _fetch(self, names: list[str], place: _Placement) -> torch.Tensor:
        return torch.empty(place.shape, dtype=place.dtype, device="meta")

    def _view(self, memory: torch.Tensor, place: _Placement) -> torch.Tensor:
        rows = memory[place.offset :][: place.shape[0] * place.row_stride * place.dtype.itemsize].view(place.dtype)
        if place.swizzled:
            return rows.view(-1, place.row_stride).view(torch.int32)
        return rows.view(-1, place.row_stride)[:, : math.prod(place.shape[1:])].view(place.shape)


class GpuWeights(Weights):
    """Weights that are views into the one allocation that `Weights.load` filled."""

    def __init__(self, dtype: torch.dtype, memory: torch.Tensor, ranks: Ranks) -> None:
        super().__init__(dtype, ranks)
        self._memory = memory

    def _fetch(self, names: list[str], place: _Placement) -> torch.Tensor:
        return self._view(self._memory, place)


class CpuWeights(Weights):
    """Weights that are read when asked for. Each belongs to its layer alone, so prepacking frees the original."""

    def __init__(self, dtype: torch.dtype, files: Mapping[str, StoredTensor], ranks: Ranks) -> None:
        super().__init__(dtype, ranks)
        self._files = files
        self._progress = Progress(desc=_LOADING, total=len(files))

    def _fetch(self, names: list[str], place: _Placement) -> torch.Tensor:
        tensor = torch.zeros(place.shape, dtype=place.dtype)
        for name, rows in zip(names, tensor.split([self._placements[name].shape[0] for name in names]), strict=True):
            with open_tensors(self._files[name].path) as file:
                values = self._shards[name].read(file, self._files[name].name)
                _copy_finite(rows[: len(values)], values, self._files[name])
        self._progress.update(len(names))
        if self._progress.n >= len(self._files):
            self._progress.close()
        return tensor


def open_weights(planned: Weights, checkpoint: Checkpoint, device: torch.device) -> CpuWeights | GpuWeights:
    """Load real weights, for a second build of the model that was built on `planned`."""
    if device.type == "cuda":
        return GpuWeights(planned.dtype, planned.load(checkpoint, device), planned.ranks)
    return CpuWeights(planned.dtype, planned.locate(checkpoint), planned.ranks)


def _copy_finite(target: torch.Tensor, values: torch.Tensor, stored: StoredTensor) -> None:
    """Convert the values into their place, and refuse NaN and infinity, also where the conversion makes them."""
    target[:] = values
    if _is_finite(target):
        return
    if _is_finite(values):
        dtype = str(target.dtype).removeprefix("torch.")
        raise StartupError(f"{stored.name} in {stored.path} holds a value too large for {dtype}. Change --dtype")
    raise StartupError(f"{stored.name} in {stored.path} holds a value that is not finite")


def _is_finite(values: torch.Tensor) -> bool:
    """Whether all values are finite. It uses reductions, which need no memory of the tensor's size."""
    if not values.numel():
        return True
    if values.dtype is torch.float8_e4m3fn:  # Its NaNs are the greatest byte of each sign.
        return bool(values.view(torch.int8).amax() < 0x7F and values.view(torch.uint8).amax() < 0xFF)
    return bool(values.amin().isfinite() and values.amax().isfinite())


def _check_fp8(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError(f"FP8 weights need a GPU of compute capability 8.9 or more, which {device} is not")
