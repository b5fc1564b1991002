"""A model's weights. On a GPU they are views into one allocation, which workers can then share."""

import math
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


class _Place(NamedTuple):
    offset: int
    shape: Shape


class Weights:
    """Layers ask it for their tensors. This base gives out only their shapes, and notes where each would lie."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nbytes = 0
        self._places: dict[str, _Place] = {}

    def take(self, parts: Mapping[str, Shape]) -> torch.Tensor:
        """The checkpoint's tensors of these names, joined along their first dimension."""
        start = end = self.nbytes
        for name, shape in parts.items():
            self._places[name] = _Place(end, shape)
            end += math.prod(shape) * self.dtype.itemsize
        self.nbytes = round_up(end, _ALIGNMENT)
        shapes = list(parts.values())
        return self._fetch(list(parts), _Place(start, (sum(shape[0] for shape in shapes), *shapes[0][1:])))

    def locate(self, checkpoint: Checkpoint) -> dict[str, Path]:
        """The file of each tensor. Reads only headers, and refuses files that do not match the config."""
        files = {}
        for path in checkpoint.weight_files():
            with _open(path) as file:
                for name in self._places.keys() & file.keys():
                    stored, wanted = file.get_slice(name), self._places[name].shape
                    if (shape := tuple(stored.get_shape())) != wanted:
                        raise StartupError(f"{name} in {path} has the shape {shape}, but config.json implies {wanted}")
                    if stored.get_dtype() not in _FLOAT_TYPES:
                        raise StartupError(
                            f"{name} in {path} is stored as {stored.get_dtype()}, which is not supported"
                        )
                    files[name] = path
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
                for name in (name for name, home in files.items() if home == path):
                    self._view(memory, self._places[name]).copy_(file.get_tensor(name))

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(load_file, set(files.values())))
        torch.cuda.synchronize(device)
        return memory

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        return torch.empty(place.shape, dtype=self.dtype, device="meta")

    def _view(self, memory: torch.Tensor, place: _Place) -> torch.Tensor:
        size = math.prod(place.shape) * self.dtype.itemsize
        return memory[place.offset : place.offset + size].view(self.dtype).view(place.shape)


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

    def __init__(self, dtype: torch.dtype, files: Mapping[str, Path]) -> None:
        super().__init__(dtype)
        self._files = files
        self._crc = 0

    def checksum(self) -> str:
        return f"{self._crc:08x}"

    def _fetch(self, names: list[str], place: _Place) -> torch.Tensor:
        tensor = torch.empty(place.shape, dtype=self.dtype)
        for name, rows in zip(names, tensor.split([self._places[name].shape[0] for name in names]), strict=True):
            with _open(self._files[name]) as file:
                stored = file.get_tensor(name)
                self._crc = zlib.crc32(stored.view(torch.uint8).numpy().data, self._crc)
                rows.copy_(stored)
        return tensor


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged or cut off: {error}") from None
