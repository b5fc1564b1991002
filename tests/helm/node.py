"""A kubelet's part, played with local processes: each runs its container's own command and environment.

Only what a pod would have to itself is replaced: its address, its ports, its volumes and the names of Services.
"""

import base64
import json
import os
import re
import socket
import sys
from pathlib import Path

import httpx

from ekiden.core.rpc import join_address
from tests.helm.chart import ROOT, run
from tests.servers import free_port, started


def expand(text, variables):
    """As Kubernetes does: $(NAME) is replaced if it is known, and $$ is a dollar."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


def environment(objects, component, ip="127.0.0.1", name="pod-0"):
    secrets = {one["metadata"]["name"]: one.get("data") for one in objects if one["kind"] == "Secret"}
    variables = {}
    for entry in objects.container(component)["env"]:
        match entry:
            case {"value": str(text)}:
                value = expand(text, variables)
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                value = base64.b64decode(secrets[secret][key]).decode()
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                value = ip
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                value = name
            case _:
                raise ValueError(f"cannot resolve {entry}")
        assert entry["name"] not in variables
        variables[entry["name"]] = value
    return variables


class Pod:
    def __init__(self, objects, component, ip, own_network):
        self.container, self.ip = objects.container(component), ip
        self.labels = objects.pod(component)["metadata"]["labels"]
        self.variables = environment(objects, component, ip)
        numbers = [port["containerPort"] for port in self.container.get("ports", ())]
        self.numbers = {str(number): number if own_network else free_port() for number in numbers}
        self.ports = {
            port["name"]: self.numbers[str(port["containerPort"])] for port in self.container.get("ports", ())
        }

    def address(self, port):
        return join_address(self.ip, self.ports[port])

    def passes(self, kind):
        probe = self.container[f"{kind}Probe"]
        timeout = probe.get("timeoutSeconds", 1)
        try:
            if get := probe.get("httpGet"):
                url = f"{get.get('scheme', 'http')}://{self.address(get['port'])}{get['path']}"
                return httpx.get(url, timeout=timeout, verify=False).is_success
            with socket.create_connection((self.ip, self.ports[probe["tcpSocket"]["port"]]), timeout):
                return True
        except (OSError, httpx.TransportError):
            return False


class Node:
    """`ips` gives each pod its address. The volume of models is the given folder, and the rest are a pod's own."""

    own_networks = False

    def __init__(self, stack, objects, ips, models, folder):
        self._stack, self._models, self._folder = stack, models, folder
        self.objects, self.log = objects, folder / "pods.log"
        components = objects.templates() | objects.of("Pod")
        self.pods = {name: Pod(objects, name, ip, self.own_networks) for name, ip in zip(components, ips, strict=False)}

    def endpoints(self, service):
        """By the Service's port."""
        (pod,) = (pod for pod in self.pods.values() if service["spec"]["selector"].items() <= pod.labels.items())
        return [(port, pod.address(port["targetPort"])) for port in service["spec"]["ports"]]

    def start(self, component):
        pod = self.pods[component]
        pod.process = self._stack.enter_context(started(self._command(component), self.log))

    def run(self, component, **variables):
        return run(*self._command(component, **variables))

    def run_chart_test(self):
        """Gives the answer to the test's prompt, and the lines of a short `ekiden verify`."""
        answer, *verified = self.run("test", EKIDEN_LOAD="1", EKIDEN_PROMPT_TOKENS="130").splitlines()
        assert verified[-1].startswith("The same bits")
        return json.loads(answer), verified

    def _command(self, component, words=None, **more):
        pod, root = self.pods[component], self._folder / component
        root.mkdir(exist_ok=True)
        mounts = {}
        for mount in pod.container.get("volumeMounts", ()):
            mounts[mount["mountPath"]] = home = self._models if mount["name"] == "models" else root / mount["name"]
            home.mkdir(exist_ok=True)
        secrets = {one["metadata"]["name"]: one["data"] for one in self.objects.of("Secret").values()}
        for volume in filter(lambda one: "secret" in one, self.objects.pod(component)["spec"].get("volumes", ())):
            for name, content in secrets[volume["secret"]["secretName"]].items():
                (root / volume["name"] / name).write_bytes(base64.b64decode(content))

        def localise(text):
            for path, home in mounts.items():
                if f"{text}/".startswith(f"{path}/"):
                    return f"{home}{text.removeprefix(path)}"
            for service in () if self.own_networks else self.objects.of("Service").values():
                for port, address in self.endpoints(service):
                    text = text.replace(f"{service['metadata']['name']}:{port['port']}", address)
            return str(pod.numbers.get(text, text))

        image = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        variables = image | {name: localise(value) for name, value in pod.variables.items()} | more
        command = [expand(localise(word), variables) for word in words or pod.container["command"]]
        return ["env", "--ignore-environment", f"--chdir={root}", *map("=".join, variables.items()), *command]
