"""One copy of the weights for all the workers on a GPU, by CUDA IPC. Its holder must outlive them."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ekiden.core.errors import StartupError


@dataclass(frozen=True)
class SharedWeights:
    """A CUDA IPC handle to weights that another process holds."""

    handle: bytes
    offset: int
    size: int

    @classmethod
    def offer(cls, weights: torch.Tensor) -> "SharedWeights":
        from cuda.bindings import driver  # It comes with PyTorch's CUDA builds only.

        with torch.cuda.device(weights.device):
            base, _ = _checked(driver.cuMemGetAddressRange(weights.data_ptr()))
            (handle,) = _checked(driver.cuIpcGetMemHandle(base))
        return cls(bytes(handle.reserved), weights.data_ptr() - int(base), weights.nbytes)

    def open(self, device: torch.device) -> torch.Tensor:
        """Map the weights for the life of this process. Unlike torch's own sharing, this survives a killed worker."""
        from cuda.bindings import driver

        handle = driver.CUipcMemHandle()
        handle.reserved = self.handle
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # Makes the device's context current.
            (base,) = _checked(
                driver.cuIpcOpenMemHandle(handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
            )
        interface = {"shape": (self.size,), "typestr": "|u1", "data": (int(base) + self.offset, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise StartupError(f"the workers on one GPU cannot share their weights by CUDA IPC: {result[0].name}")
    return result[1:]
