"""What `ekiden doctor` checks of the paths between GPUs: RDMA NICs, their drivers, and GPUDirect."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import torch

from ekiden.cli.finding import Finding
from ekiden.core import network
from ekiden.kv_transfer.backend import WHEEL_LIBRARIES

SYSFS = Path("/sys")
# Each exists while a kernel module lets NICs map GPU memory.
_PEER_MEMORY = {
    "module/nvidia_peermem": "nvidia-peermem",
    "module/nv_peer_mem": "nv_peer_mem",
    "kernel/mm/memory_peers/nv_mem": "nv_peer_mem",
    "module/efa_nv_peermem": "efa_nv_peermem",
}
_DMA_BUF_KERNEL = 5, 12  # The first in which RDMA registers a DMA-BUF.


class GpuSupport(NamedTuple):
    rdma: bool
    dma_buf: bool


def check_fabric() -> Iterator[Finding]:
    yield (rdma := check_rdma())
    if rdma.state == "ok":
        devices = sorted({port.partition(":")[0] for port in network.usable_rdma_ports()})
        yield from check_drivers(devices)
        if torch.cuda.device_count():
            yield check_gpudirect_rdma()
    if torch.cuda.device_count() > 1:
        yield check_gpudirect_p2p()


def check_rdma() -> Finding:
    states = sorted(network.RDMA_PORTS.glob("*/ports/*/state"))
    active = [f"{path.parts[-4]}:{path.parts[-2]}" for path in states if "ACTIVE" in path.read_text()]
    if not states:
        return Finding("RDMA", "note", "no device, so KV hand-offs between machines will use TCP")
    if not active:
        return Finding("RDMA", "warning", "no port is active", "Check the cables, and the subnet manager or the link.")
    if not (any(network.RDMA_DEVICES.glob("uverbs*")) and (usable := network.usable_rdma_ports())):
        remedy = "Load ib_uverbs. In a container, pass /dev/infiniband, or set the chart's rdma.resources."
        return Finding("RDMA", "warning", f"{', '.join(active)} cannot be opened", remedy)
    return Finding("RDMA", "ok", ", ".join(usable))


def check_drivers(devices: list[str]) -> Iterator[Finding]:
    """Check that NIXL's back end can drive these RDMA devices. It passes over the others in silence."""
    is_ucx = network.nixl_backend() == "ucx"
    efa = [name for name in devices if (network.RDMA_PORTS / name / "device/driver").resolve().name == "efa"]
    if is_ucx and efa:
        yield Finding("NIXL back end", "warning", f"UCX, and EFA is {', '.join(efa)}", "Give --nixl-backend libfabric.")
    elif not (is_ucx or efa):
        remedy = "Leave --nixl-backend at ucx for InfiniBand and RoCE."
        yield Finding("NIXL back end", "warning", "libfabric, which takes TCP as there is no EFA", remedy)
    copies = sorted([*WHEEL_LIBRARIES.glob("libibverbs-*"), *WHEEL_LIBRARIES.glob("libmlx5-*")]) if is_ucx else []
    if not (missing := sorted(set(devices) - list_verbs_devices(copies))):
        yield Finding("verbs drivers", "ok", "one for each device")
        return
    remedy = "Install rdma-core's drivers (ibverbs-providers)."
    if copies and not copies[0].is_symlink():
        remedy += (
            f" NIXL's own libibverbs drives only mlx5, so replace {' and '.join(path.name for path in copies)} in "
            f"{WHEEL_LIBRARIES} with links to the system's, as the Dockerfile does."
        )
    yield Finding("verbs drivers", "failed", f"none for {', '.join(missing)}", remedy)


def list_verbs_devices(copies: list[Path]) -> set[str]:
    """Return the devices for which libibverbs has a driver: the first of these libraries, or else the system's."""
    with suppress(OSError):
        verbs, *_drivers = [ctypes.CDLL(path) for path in [*map(str, copies)] or ["libibverbs.so.1"]]
        verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
        verbs.ibv_get_device_name.restype, verbs.ibv_get_device_name.argtypes = ctypes.c_char_p, [ctypes.c_void_p]
        devices = verbs.ibv_get_device_list(ctypes.byref(count := ctypes.c_int()))
        return {verbs.ibv_get_device_name(devices[index]).decode() for index in range(count.value)}
    return set()


def check_gpudirect_rdma() -> Finding:
    """Check that NICs can read GPU memory. Otherwise UCX and NCCL copy through the host, and libfabric fails."""
    gpus = [gpu_support(index) for index in range(torch.cuda.device_count())]
    if lacking := [f"cuda:{index}" for index, gpu in enumerate(gpus) if not gpu.rdma]:
        found, remedy = f"not supported by {', '.join(lacking)}", "It needs a data-centre or workstation GPU."
    elif module := next((name for path, name in _PEER_MEMORY.items() if (SYSFS / path).exists()), None):
        return Finding("GPUDirect RDMA", "ok", f"by {module}")
    elif all(gpu.dma_buf for gpu in gpus) and _kernel_version() >= _DMA_BUF_KERNEL:
        return Finding("GPUDirect RDMA", "ok", "by DMA-BUF")
    else:
        found = "neither DMA-BUF nor nvidia-peermem, so NICs cannot read GPU memory"
        remedy = (
            "Use NVIDIA's open kernel modules on Linux 5.12 or newer, or run `modprobe nvidia-peermem` on the host."
        )
    return Finding("GPUDirect RDMA", "warning" if network.nixl_backend() == "ucx" else "failed", found, remedy)


def check_gpudirect_p2p() -> Finding:
    """Check that GPUs can read each other's memory, which CUDA IPC between them needs."""
    pairs = combinations(range(torch.cuda.device_count()), 2)
    if apart := [
        f"{first} and {second}" for first, second in pairs if not torch.cuda.can_device_access_peer(first, second)
    ]:
        remedy = "Their transfers go through the host. `nvidia-smi topo -p2p r` says why."
        return Finding("GPUDirect P2P", "warning", f"none between GPUs {', '.join(apart)}", remedy)
    return Finding("GPUDirect P2P", "ok", "between all GPUs")


def gpu_support(index: int) -> GpuSupport:
    from cuda.bindings import driver  # It comes with PyTorch's CUDA builds only.

    torch.cuda.init()
    names = driver.CUdevice_attribute
    attributes = names.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, names.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
    _, device = driver.cuDeviceGet(index)
    return GpuSupport(*(bool(driver.cuDeviceGetAttribute(attribute, device)[1]) for attribute in attributes))


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
