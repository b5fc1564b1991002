"""A model's weights. On a GPU they are views into one allocation, which workers can then share."""

import math
import re
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ekiden.cache.layout import round_up
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError

Shape = tuple[int, ...]
_ALIGNMENT = 256
_FLOAT_TYPES = ("BF16", "F16", "F32")
# Vision models nest their parts under these, depending on the family and on the transformers that saved them.
_NESTING = re.compile(r"(?<=^model\.)(language_model|text_model)\.|^model\.(?=visual\.)")


class _Place(NamedTuple):
    offset: int
    shape: Shape
    row_stride: int


class Stored(NamedTuple):
    path: Path
    name: str


class Weights:
    """Layers ask it for their tensors. This base gives out only their shapes, and notes where each would lie."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nbytes = 0
        self._places: dict[str, _Place] = {}

    def take(self, parts: Mapping[str, Shape], aligned_rows: bool = False) -> torch.Tensor:
        """The checkpoint's tensors of these names, joined along their first dimension.

        With `aligned_rows`, each row starts at a multiple of 8 values.
        """
        shapes = list(parts.values())
        row_stride = round_up(math.prod(shapes[0][1:]), 8 if aligned_rows else 1)
        start = end = self.nbytes
        for name, shape in parts.items():
            self._places[name] = _Place(end, shape, row_stride)
            end += shape[0] * row_stride * self.dtype.itemsize
        self.nbytes = round_up(end, _ALIGNMENT)
        return self._fetch(list(parts), _Place(start, (sum(shape[0] for shape in shapes), *shapes[0][1:]), row_stride))

    def locate(self, checkpoint: Checkpoint) -> dict[str, Stored]:
        """The file of each tensor. Reads only headers, and refuses files that do not match the config."""
        files = {}
        for path in checkpoint.weight_files():
            with _open(path) as file:
                keys = {_NESTING.sub("", key): key for key in file.keys()}  # noqa: SIM118 (it is no dict)
                for name in self._places.keys() & keys:
                    stored, wanted = file.get_slice(keys[name]), self._places[name].shape
                    if (shape := tuple(stored.get_shape())) != wanted:
                        raise StartupError(f"{name} in {path} has the shape {shape}, but config.json implies {wanted}")
                    if stored.get_dtype() not in _FLOAT_TYPES:
                        raise StartupError(
                            f"{name} in {path} is stored as {stored.get_dtype()}, which is not supported"
                        )
                    files[name] = Stored(path, keys[name])
        if missing := [name for name in self._places if name not in files]:
            raise StartupError(f"{checkpoint.name} lacks {len(missing)} of its tensors, the first being {missing[0]}")
        return files

    def load(self, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
        """Allocate the memory for `GpuWeights`, and fill it."""
        files = self.locate(checkpoint)
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)

        def load_file(path: Path) -> None:
            with _open(path) as file:
                for name, stored in files.items():
                    if stored.path == path:
                        self._view(memory, self._places[name]).copy_(file.get_tensor(stored.name))

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(load_file, {stored.path for stored in files.values()}))
        torch.cuda.synchronize(device)
        return memory

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        return torch.empty(place.shape, dtype=self.dtype, device="meta")

    def _view(self, memory: torch.Tensor, place: _Place) -> torch.Tensor:
        rows = memory[place.offset :][: place.shape[0] * place.row_stride * self.dtype.itemsize].view(self.dtype)
        return rows.view(-1, place.row_stride)[:, : math.prod(place.shape[1:])].view(place.shape)


class GpuWeights(Weights):
    def __init__(self, dtype: torch.dtype, memory: torch.Tensor) -> None:
        super().__init__(dtype)
        self._memory = memory

    def checksum(self) -> str:
        """Tells apart checkpoints of one shape. Every byte counts, and it is summed where it lies."""
        words = self._memory.view(torch.int64)
        whole = len(words) // 4096 * 4096
        sums = torch.cat([words[:whole].view(-1, 4096).sum(dim=1), words[whole:]])
        return f"{zlib.crc32(sums.cpu().numpy().data):08x}"

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        return self._view(self._memory, place)


class CpuWeights(Weights):
    """Each tensor is read when it is asked for and is its layer's own, so packing it frees the original."""

    def __init__(self, dtype: torch.dtype, files: Mapping[str, Stored]) -> None:
        super().__init__(dtype)
        self._files = files
        self._crc = 0

    def checksum(self) -> str:
        return f"{self._crc:08x}"

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        tensor = torch.empty(place.shape, dtype=self.dtype)
        for name, rows in zip(names, tensor.split([self._places[name].shape[0] for name in names]), strict=True):
            with _open(self._files[name].path) as file:
                stored = file.get_tensor(self._files[name].name)
                self._crc = zlib.crc32(stored.view(torch.uint8).numpy().data, self._crc)
                rows.copy_(stored)
        return tensor


def open_weights(wanted: Weights, checkpoint: Checkpoint, device: torch.device) -> CpuWeights | GpuWeights:
    """Real weights, for a second build of what was built on `wanted`."""
    if device.type == "cuda":
        return GpuWeights(wanted.dtype, wanted.load(checkpoint, device))
    return CpuWeights(wanted.dtype, wanted.locate(checkpoint))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged or cut off: {error}") from None
