"""Network namespaces as hosts on one bridge. The bridge has a namespace too, so no packet can leave them."""

import secrets
import subprocess
from contextlib import ExitStack, contextmanager

HUB_ADDRESS = "10.77.0.1"


def ip(*arguments):
    return subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, prefix, index):
        self.name, self.address = f"{prefix}-{index}", f"10.77.0.{10 + index}"
        self.command = ["ip", "netns", "exec", self.name]

    def block(self, other, blocked):
        """Drops what it sends to that address."""
        ip("-n", self.name, "route", "add" if blocked else "del", "blackhole", other)

    def received_bytes(self):
        return int(ip("netns", "exec", self.name, "cat", "/sys/class/net/eth0/statistics/rx_bytes"))


@contextmanager
def network(hosts):
    """Gives the name of the bridge's namespace, which is also the prefix of the hosts'."""
    hub = f"ekiden-{secrets.token_hex(3)}"
    with ExitStack() as stack:

        def add(name):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "del", name)
            ip("-n", name, "link", "set", "lo", "up")

        add(hub)
        ip("-n", hub, "link", "add", "bridge0", "up", "type", "bridge")
        ip("-n", hub, "address", "add", f"{HUB_ADDRESS}/24", "dev", "bridge0")
        for index in range(hosts):
            add((host := Host(hub, index)).name)
            ip("-n", hub, "link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", host.name)
            ip("-n", hub, "link", "set", f"port{index}", "master", "bridge0", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            ip("-n", host.name, "link", "set", "eth0", "up")
        yield hub


def plug(host, plugged):
    """From within the bridge's namespace. Unplugged, the host's packets vanish without an error."""
    port = f"port{host.name.rpartition('-')[2]}"
    ip("link", "set", port, *(("master", "bridge0") if plugged else ("nomaster",)))
