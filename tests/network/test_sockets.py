"""Where real processes listen, on a machine with a private network and a public one."""

import sys

import pytest

from ekiden.core.rpc import join_address
from tests.servers import ekiden, wait_for

PRIVATE, PRIVATE_6, PUBLIC, LOOPBACK = "10.1.0.1", "fd01::1", "10.2.0.1", "127.0.0.1"
SMALL = "--device", "cpu", "--memory", "700MiB", "--max-step-tokens", 100
REDIS = "--redis", "redis://127.0.0.1:6379"
SECRET = {"EKIDEN_CLUSTER_SECRET": "a secret"}
ASK = """
import httpx, json
client = httpx.Client(base_url="http://{address}", timeout=120, trust_env=False, headers={{"Host": "router.example"}})
client.post("/v1/completions", json={{"prompt": [1] * 100, "max_tokens": 2}}).raise_for_status()
handoffs = sum(worker.get("handoffs", 0) for worker in client.get("/v1/cluster").json()["workers"])
pages = [client.get("/v1/models", headers={{"Origin": f"http://{{name}}.example"}}) for name in ("router", "other")]
print(json.dumps([handoffs, *(page.status_code for page in pages)]))
"""


@pytest.mark.parametrize("host", [PRIVATE, PRIVATE_6])
def test_an_anonymous_cluster_hands_off_over_tcp_on_its_hosts_interface_alone(machine, program, tiny, host):
    machine.start([program("redis-server"), "--bind", LOOPBACK, "--save", ""])
    command = ekiden("serve", tiny, *SMALL, *REDIS, "--host", host, "--handoff", "always")
    machine.await_log(machine.start(command, EKIDEN_ANONYMOUS="1", UCX_TLS="tcp,self", **SECRET), "ready: HTTP")
    assert sorted(machine.listeners()) == sorted([LOOPBACK, *[host] * 6]), "Redis; two gateways; gRPC and UCX twice"
    assert machine.python(ASK.format(address=join_address(host, 8000))) == [1, 200, 403]
    assert sorted(machine.listeners()) == sorted([LOOPBACK, *[host] * 7]), "and the UCX that decode reads with"


def test_on_every_address_ucx_keeps_to_the_advertised_one(machine, tiny):
    command = ekiden("decode", tiny, *SMALL, *REDIS, "--host", "0.0.0.0")
    machine.await_log(machine.start([*command, "--advertise-host", PRIVATE], **SECRET), "is ready on cpu")
    assert set(machine.listeners()) - {"0.0.0.0", "::"} == {PRIVATE}
    unclear = machine.start([*command, "--advertise-host", "10.9.9.9"], **SECRET)
    machine.await_log(unclear, "which of the interfaces a-public, private")
    assert unclear.wait(20) == 1


def test_ranks_of_one_host_stay_on_loopback_whatever_the_environment_names(machine, tiny):
    command = ekiden("decode", tiny, *SMALL, *REDIS, "--tp", 2)
    machine.await_log(machine.start(command, UCX_NET_DEVICES="a-public"), "is ready on cpu")
    assert set(machine.listeners()) == {LOOPBACK}


def test_ranks_of_two_hosts_prove_the_secret_and_stay_where_they_met(machine, tiny):
    command = ekiden("decode", tiny, *SMALL, *REDIS, "--tp", 2, "--tp-hosts", 2, "--tp-leader", f"{PRIVATE}:29500")
    leader = machine.start([*command, "--host", PRIVATE], **SECRET)
    other_host = [*command, "--host", "0.0.0.0", "--tp-host-index", 1]
    machine.await_log(machine.start(other_host, EKIDEN_CLUSTER_SECRET="wrong"), "cannot join the first rank")
    machine.start(other_host, **SECRET)
    machine.await_log(leader, "is ready on cpu")
    assert set(machine.listeners()) == {PRIVATE, LOOPBACK}


def test_the_doctors_transfer_stays_on_loopback(machine):
    lend = f"sleep 240 | {sys.executable} -m ekiden.cli.trial_transfer cpu"
    machine.start(["timeout", 240, "sh", "-c", lend])  # timeout passes a signal on to both.
    wait_for(lambda: '["source"' in machine.log.read_text(), 120)
    assert set(machine.listeners()) == {LOOPBACK}


@pytest.mark.parametrize(
    ("address", "given", "wanted"),
    [
        (LOOPBACK, None, ["=lo", "AF_INET"]),
        ("::1", "a-public", ["=lo", "AF_INET"]),
        (PUBLIC, "^docker0", ["=a-public", "AF_INET"]),
        (PRIVATE_6, None, ["=private", "AF_INET6"]),
        (PRIVATE, "a-public", ["a-public", None]),
    ],
)
def test_nccl_is_told_the_interface_on_which_ranks_met(machine, monkeypatch, address, given, wanted):
    """NCCL needs GPUs, so a stand-in reports the variables that it would read."""
    if given:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", given)
    script = f"""
import json, os, types, torch
from ekiden.parallel.ranks import Ranks
class Nccl:
    Options = types.SimpleNamespace
    def __init__(self, *_):
        print(json.dumps([os.environ.get("NCCL_SOCKET_" + name) for name in ("IFNAME", "FAMILY")]))
torch.distributed.ProcessGroupNCCL = Nccl
Ranks.connect(0, 2, torch.distributed.HashStore(), {address!r}, nccl=True)
"""
    assert machine.python(script) == wanted
