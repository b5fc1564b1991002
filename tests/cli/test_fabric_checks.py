"""What `ekiden doctor` says of NICs and GPUs. The NICs are files laid out as Linux's, and the GPUs are stand-ins."""

import json
import subprocess
import sys

import pytest
import torch

from ekiden.cli import fabric_checks
from ekiden.cli.fabric_checks import GpuSupport
from ekiden.core import network

PCI_IDS = {"mlx5_core": "v000015B3d00001021", "bnxt_en": "v000014E4d00001750", "efa": "v00001D0Fd0000EFA1"}


@pytest.fixture
def add_nic(monkeypatch, tmp_path):
    monkeypatch.setattr(network, "RDMA_PORTS", tmp_path / "class/infiniband")
    monkeypatch.setattr(network, "RDMA_DEVICES", tmp_path / "dev/infiniband")
    monkeypatch.setattr(fabric_checks, "SYSFS", tmp_path)
    monkeypatch.delenv(network.NIXL_BACKEND_VARIABLE, raising=False)

    def add(name, driver="mlx5_core", state="4: ACTIVE", may_open=True):
        verbs, modalias = (
            f"uverbs{list(PCI_IDS).index(driver)}",
            f"pci:{PCI_IDS[driver]}sv00000000sd00000000bc02sc00i00",
        )
        files = {
            f"class/infiniband/{name}/ports/1/state": state, f"class/infiniband/{name}/node_type": "1: CA",
            f"class/infiniband/{name}/device/modalias": modalias,
            f"class/infiniband/{name}/device/infiniband_verbs/{verbs}": "",
            "class/infiniband_verbs/abi_version": "6", f"class/infiniband_verbs/{verbs}/abi_version": "1",
            f"class/infiniband_verbs/{verbs}/ibdev": name, f"class/infiniband_verbs/{verbs}/dev": "231:192",
            f"dev/infiniband/{verbs if may_open else 'other'}": "",
        }  # fmt: skip
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")
        (tmp_path / f"class/infiniband/{name}/device/driver").symlink_to(f"../../../bus/pci/drivers/{driver}")

    return add


@pytest.mark.parametrize(
    ("state", "may_open", "wanted"),
    [
        ("4: ACTIVE", True, "mlx5_0:1"),
        ("4: ACTIVE", False, "mlx5_0:1 cannot be opened"),
        ("1: DOWN", True, "no port is active"),
    ],
)
def test_rdma_ports_are_read_as_linux_lists_them(add_nic, state, may_open, wanted):
    add_nic("mlx5_0", state=state, may_open=may_open)
    assert fabric_checks.check_rdma().found == wanted


def test_a_nic_that_the_wheels_own_libibverbs_cannot_drive_is_a_failure(add_nic, program, tmp_path):
    """That library is the real one. It looks for devices under /dev, so the check runs in a namespace of its own."""
    add_nic("mlx5_0")
    add_nic("bnxt_re0", "bnxt_en")
    script = """
import ctypes, json, sys
from ekiden.cli.fabric_checks import check_drivers
assert ctypes.CDLL(None).mount(sys.argv[1].encode(), b"/dev", None, 4096, None) == 0  # MS_BIND
print(json.dumps([*check_drivers(["mlx5_0"]), *check_drivers(["bnxt_re0", "mlx5_0"])]))
"""
    command = program("unshare"), "--map-root-user", "--mount", "--net", "env", f"SYSFS_PATH={tmp_path}", sys.executable
    good, bad = json.loads(subprocess.check_output([*command, "-c", script, tmp_path / "dev"]))
    assert (good[1], bad[1:3], "links to the system's" in bad[3]) == ("ok", ["failed", "none for bnxt_re0"], True)


@pytest.mark.parametrize(
    ("driver", "backend", "advice"),
    [("efa", "ucx", "--nixl-backend libfabric"), ("mlx5_core", "libfabric", "at ucx"), ("efa", "libfabric", "")],
)
def test_the_back_end_must_suit_the_nics(add_nic, monkeypatch, driver, backend, advice):
    add_nic("nic0", driver)
    monkeypatch.setenv(network.NIXL_BACKEND_VARIABLE, backend)
    monkeypatch.setattr(fabric_checks, "list_verbs_devices", lambda copies: {"nic0"})
    *warnings, drivers = fabric_checks.check_drivers(["nic0"])
    assert ([advice in warning.remedy for warning in warnings], drivers.state) == ([True] * bool(advice), "ok")


@pytest.mark.parametrize(
    ("gpu", "module", "kernel", "wanted"),
    [
        (GpuSupport(True, False), "nvidia_peermem", "5.4.0", ("ok", "by nvidia-peermem")),
        (GpuSupport(True, True), "other", "6.8.0-1021-aws", ("ok", "by DMA-BUF")),
        (GpuSupport(True, True), "other", "5.4.0", ("warning", "neither")),
        (GpuSupport(True, False), "other", "6.8.0", ("warning", "neither")),
        (GpuSupport(False, False), "nvidia_peermem", "6.8.0", ("warning", "not supported by cuda:0, cuda:1, cuda:2")),
    ],
)
def test_gpudirect(add_nic, monkeypatch, tmp_path, gpu, module, kernel, wanted):
    add_nic("mlx5_0")
    (tmp_path / "module" / module).mkdir(parents=True)
    monkeypatch.setattr(fabric_checks, "list_verbs_devices", lambda copies: {"mlx5_0"})
    monkeypatch.setattr(fabric_checks, "gpu_support", lambda index: gpu)
    monkeypatch.setattr(fabric_checks.platform, "release", lambda: kernel)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda first, second: (first, second) != (0, 2))
    *_, rdma, p2p = fabric_checks.check_fabric()
    assert (rdma.state, rdma.found[: len(wanted[1])]) == wanted
    assert (p2p.state, p2p.found) == ("warning", "none between GPUs 0 and 2")


@pytest.mark.gpu
def test_the_driver_says_what_a_gpu_supports():
    assert fabric_checks.gpu_support(0).rdma or "GeForce" in torch.cuda.get_device_name(0)
