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
_ALONE = Ranks()
_LOADING = "loading tensors"


class _Place(NamedTuple):
    offset: int
    shape: Shape
    row_stride: int
    dtype: torch.dtype
    swizzled: bool


class Weights:
    """Layers ask it for their tensors. This base gives out only their shapes, and notes where each would lie."""

    def __init__(self, dtype: torch.dtype, ranks: Ranks = _ALONE) -> None:
        self.dtype, self.ranks = dtype, ranks
        self.nbytes = 0
        self.formats: Formats = lambda module: None
        self.matrices: list[Mapping[str, Shard]] = []  # The modules that may be quantised, as they are joined.
        self._parts: dict[str, Shard] = {}
        self._places: dict[str, _Place] = {}

    @property
    def unpacking_bytes(self) -> int:
        """What the torch form of the largest quantised product holds, which joins three modules at most."""
        packed = (part for joined in self.matrices for module, part in joined.items() if self.formats(module))
        return 3 * 16 * max((math.prod(part.kept_shape) for part in packed), default=0)

    def take(
        self,
        parts: Mapping[str, Shape | Shard],
        aligned_rows: bool = False,
        dtype: torch.dtype | None = None,
        swizzled: bool = False,
    ) -> torch.Tensor:
        """The checkpoint's tensors of these names, joined along their first dimension.

        With `aligned_rows`, each row starts at a multiple of 8 values. With `swizzled`, a GPU has NVFP4 codes swizzled.
        """
        own = {name: part if isinstance(part, Shard) else Shard(part) for name, part in parts.items()}
        dtype, shapes = dtype or self.dtype, [part.kept_shape for part in own.values()]
        unit = SWIZZLE_COLUMNS // 2 if swizzled else 8 if aligned_rows else 1
        row_stride = round_up(math.prod(shapes[0][1:]), unit)
        start = end = self.nbytes
        for name, shape in zip(own, shapes, strict=True):
            self._places[name] = _Place(end, shape, row_stride, dtype, swizzled)
            end += shape[0] * row_stride * dtype.itemsize
        self._parts |= own
        self.nbytes = round_up(end, _ALIGNMENT)
        whole = sum(shape[0] for shape in shapes), *shapes[0][1:]
        return self._fetch(list(own), _Place(start, whole, row_stride, dtype, swizzled))

    def locate(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """Find each tensor in the files' headers, and refuse files that do not match the config."""
        stored = list_tensors(checkpoint.weight_files())
        found = {name: stored[name] for name in self._places if name in stored}
        for name, (path, _, shape, dtype) in found.items():
            if not (wanted := self._parts[name]).matches(shape):
                raise StartupError(f"{name} in {path} has the shape {shape}, but config.json implies {wanted.shape}")
            if dtype not in (types := _PACKED_TYPES.get(self._places[name].dtype, _FLOAT_TYPES)):
                raise StartupError(
                    f"{name} in {path} is stored as {dtype}, but config.json implies {' or '.join(types)}"
                )
        refuse_unexplained(checkpoint, stored, self._places)
        if missing := [name for name in self._places if name not in stored]:
            raise StartupError(f"{checkpoint.name} lacks {len(missing)} of its tensors, the first being {missing[0]}")
        return found

    def load(self, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
        """Allocate the memory for `GpuWeights`, and fill it."""
        files = self.locate(checkpoint)
        if any(place.dtype is torch.float8_e4m3fn and name.endswith(".weight") for name, place in self._places.items()):
            _check_fp8(device)
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)

        def load_file(path: Path) -> None:
            with open_tensors(path) as file:
                for name, stored in files.items():
                    if stored.path == path:
                        self._fill(memory, self._places[name], stored, self._parts[name].read(file, stored.name))
                        progress.update()

        with Progress(desc=_LOADING, total=len(files)) as progress, ThreadPoolExecutor(8) as threads:
            list(threads.map(load_file, {stored.path for stored in files.values()}))
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        return memory

    def _fill(self, memory: torch.Tensor, place: _Place, stored: StoredTensor, values: torch.Tensor) -> None:
        target = self._view(memory, place)[: len(values)]
        if not place.swizzled:
            _copy_finite(target, values, stored)
            return
        rows = max(1, _SWIZZLE_BYTES // place.row_stride)
        for own, codes in zip(target.split(rows), values.split(rows), strict=True):
            own[:] = swizzle(codes.to(memory.device))

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        return torch.empty(place.shape, dtype=place.dtype, device="meta")

    def _view(self, memory: torch.Tensor, place: _Place) -> torch.Tensor:
        rows = memory[place.offset :][: place.shape[0] * place.row_stride * place.dtype.itemsize].view(place.dtype)
        if place.swizzled:
            return rows.view(-1, place.row_stride).view(torch.int32)
        return rows.view(-1, place.row_stride)[:, : math.prod(place.shape[1:])].view(place.shape)


class GpuWeights(Weights):
    def __init__(self, dtype: torch.dtype, memory: torch.Tensor, ranks: Ranks) -> None:
        super().__init__(dtype, ranks)
        self._memory = memory

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        return self._view(self._memory, place)


class CpuWeights(Weights):
    """Each tensor is read when it is asked for and is its layer's own, so packing it frees the original."""

    def __init__(self, dtype: torch.dtype, files: Mapping[str, StoredTensor], ranks: Ranks) -> None:
        super().__init__(dtype, ranks)
        self._files = files
        self._progress = Progress(desc=_LOADING, total=len(files))

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        tensor = torch.zeros(place.shape, dtype=place.dtype)
        for name, rows in zip(names, tensor.split([self._places[name].shape[0] for name in names]), strict=True):
            with open_tensors(self._files[name].path) as file:
                values = self._parts[name].read(file, self._files[name].name)
                _copy_finite(rows[: len(values)], values, self._files[name])
        self._progress.update(len(names))
        if self._progress.n >= len(self._files):
            self._progress.close()
        return tensor


def open_weights(wanted: Weights, checkpoint: Checkpoint, device: torch.device) -> CpuWeights | GpuWeights:
    """Real weights, for a second build of what was built on `wanted`."""
    if device.type == "cuda":
        return GpuWeights(wanted.dtype, wanted.load(checkpoint, device), wanted.ranks)
    return CpuWeights(wanted.dtype, wanted.locate(checkpoint), wanted.ranks)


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
    """By reductions, which need no memory of the tensor's size."""
    if not values.numel():
        return True
    if values.dtype is torch.float8_e4m3fn:  # Its NaNs are the greatest byte of each sign.
        return bool(values.view(torch.int8).amax() < 0x7F and values.view(torch.uint8).amax() < 0xFF)
    return bool(values.amin().isfinite() and values.amax().isfinite())


def _check_fp8(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError(f"FP8 weights need a GPU of compute capability 8.9 or more, which {device} is not")
