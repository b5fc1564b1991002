"""A machine with two networks, as a namespace that no packet can leave."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.servers import started, wait_for

# The private network is a bridge with both families. UCX reads the interfaces from /sys.
_SETUP = """
mount -t sysfs none /sys
ip link set lo up
ip link add a-public type veth peer name port
ip link add private type bridge
ip link set port master private up
ip address add 10.2.0.1/24 dev a-public
ip address add 10.1.0.1/24 dev private
ip address add fd01::1/64 dev private nodad
ip link set a-public up
ip link set private up
echo ready
exec cat
"""
_LISTENERS = """
import ipaddress, json, psutil
addresses = (ipaddress.ip_address(c.laddr.ip) for c in psutil.net_connections("tcp") if c.status == "LISTEN")
print(json.dumps([str(getattr(address, "ipv4_mapped", None) or address) for address in addresses]))
"""


class Machine:
    def __init__(self, stack, pid, log):
        self._stack, self.log = stack, log
        self._enter = "nsenter", f"--target={pid}", "--user", "--net", "--mount", "--preserve-credentials"
        self._enter += (f"--wd={Path.cwd()}",)

    def start(self, command, **environment):
        return self._stack.enter_context(started([*self._enter, *map(str, command)], self.log, **environment))

    def run(self, *command):
        return subprocess.check_output([*self._enter, *map(str, command)], text=True)

    def python(self, script):
        return json.loads(self.run(sys.executable, "-c", script))

    def await_log(self, process, text):
        wait_for(lambda: text in self.log.read_text() or process.poll() is not None, 240)
        assert text in self.log.read_text()

    def listeners(self):
        """The address of each listening socket. Only the test's own processes are here."""
        return self.python(_LISTENERS)


@pytest.fixture
def machine(program, tmp_path, monkeypatch):
    program("ip")
    for name in [name for name in os.environ if name.startswith(("UCX_", "NCCL_"))]:
        monkeypatch.delenv(name)  # A worker in this process has set some.
    command, pipe = [program("unshare"), "--map-root-user", "--net", "--mount", "sh", "-ec", _SETUP], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder, ExitStack() as stack:
        if not holder.stdout.readline():
            pytest.skip("this machine does not let a test make a network namespace")
        yield Machine(stack, holder.pid, tmp_path / "all.log")
