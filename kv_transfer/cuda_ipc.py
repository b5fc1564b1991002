"""Keeps the pools of peers on this host's GPUs mapped, for just as long as they are paired.

UCX would keep a dead peer's pool mapped for ever, and its replacement would find that memory taken. So its cache of
mappings is turned off. It would then unmap a pool after each read, which waits for all the device's work, unless a
memory view holds the mapping.
"""

import os
from pathlib import Path

import nixl
import torch


class CudaIpcMappings:
    """Holds a memory view of each peer's pool. Create it before UCX starts, as it sets a UCX variable."""

    def __init__(self, device: torch.device) -> None:
        self.host = ""  # Equal for the GPUs that CUDA IPC may join.
        self._device, self._views = device, dict[str, int]()
        if device.type == "cuda":
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
            self.host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            self._use_device()

    def hold(self, agent: nixl.nixlAgent, peer: str, address: int, device_index: int) -> None:
        self.release(agent, peer)
        self._use_device()
        self._views[peer] = agent.prepMemView(nixl.nixlRemoteDList(nixl.VRAM_SEG, [(address, 1, device_index, peer)]))

    def release(self, agent: nixl.nixlAgent, peer: str) -> None:
        if view := self._views.pop(peer, None):
            self._use_device()
            agent.releaseMemView(view)

    def _use_device(self) -> None:
        """Make the GPU's CUDA context current in this thread, as UCX allocates views in it.

        Any runtime call does that.
        """
        torch.cuda.set_device(self._device)
        torch.cuda.current_stream().query()
