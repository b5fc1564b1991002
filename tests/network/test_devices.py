"""Which devices UCX is given. The RDMA devices are files laid out as Linux's."""

import os
from ipaddress import ip_address

import pytest

from ekiden.core import network

PRIVATE = network.Interface("eth1", ip_address("10.1.0.1"))


@pytest.mark.parametrize(
    ("interface", "given", "wanted"),
    [
        (PRIVATE, None, "eth1,mlx5_0:1,mlx5_1:1"),
        (PRIVATE, "all", "eth1,mlx5_0:1,mlx5_1:1"),
        (PRIVATE, "^mlx5_0", "eth1,mlx5_1:1"),
        (PRIVATE, "mlx5_1:1,eth2", "mlx5_1:1,eth2"),
        (network.LOOPBACK_INTERFACE, None, "lo"),
        (network.LOOPBACK_INTERFACE, "lo,mlx5_1:1", "lo,mlx5_1:1"),
    ],
)
def test_only_tcp_is_confined(monkeypatch, tmp_path, interface, given, wanted):
    for index, (state, in_container) in enumerate(
        [("4: ACTIVE", 1), ("4: ACTIVE", 1), ("1: DOWN", 1), ("4: ACTIVE", 0)]
    ):
        (tmp_path / f"sys/mlx5_{index}/device/infiniband_verbs/uverbs{index}").mkdir(parents=True)
        (port := tmp_path / f"sys/mlx5_{index}/ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        if in_container:
            (tmp_path / f"uverbs{index}").touch()
    monkeypatch.setattr(network, "RDMA_PORTS", tmp_path / "sys")
    monkeypatch.setattr(network, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(os, "environ", {"UCX_NET_DEVICES": given} if given else {})
    network.confine_ucx(interface)
    assert os.environ["UCX_NET_DEVICES"] == wanted
