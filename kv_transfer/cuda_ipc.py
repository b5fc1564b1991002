"""Sets up UCX for reads between the GPUs of one host.

UCX would keep a dead peer's pool mapped for ever, and its replacement would find that memory taken. So its cache of
mappings is turned off. It would then unmap a pool after each read, which waits for all the device's work, so a
connection holds the mapping with a memory view.
"""

import os
from pathlib import Path

import torch


def configure(device: torch.device) -> str:
    """Call it before UCX starts. Returns a name that is equal for the GPUs that CUDA IPC may join."""
    if device.type != "cuda":
        return ""
    os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
    # Without this, a read between GPUs crawls through the host at under 1 GB/s, and UCX does not say so.
    os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
    use_device(device)
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def use_device(device: torch.device) -> None:
    """Make a GPU's CUDA context current in this thread, as UCX allocates in it. Any runtime call does that."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.current_stream().query()
