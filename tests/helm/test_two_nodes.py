"""The two-node example with a small model. Each pod is a process in a network namespace, with its true ports."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.chaos.hosts import Host, network
from tests.checkpoints import assert_greedy_agrees, load_reference, random_prompt
from tests.helm.chart import EXAMPLES, CommandError, run
from tests.helm.node import Node
from tests.servers import bits, wait_for

COMMIT = "a" * 40


class Hosts(Node):
    """Names resolve through an /etc/hosts that holds what the cluster's DNS would."""

    own_networks = True

    def __init__(self, stack, objects, folder):
        count = len(objects.templates()) + 1
        self.hub = stack.enter_context(network(count))
        hosts = [Host(self.hub, index) for index in range(count)]
        super().__init__(stack, objects, [host.address for host in hosts], folder / "models", folder)
        self._hosts, self._names = dict(zip(self.pods, hosts, strict=True)), folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in self._records()))

    def _records(self):
        services = {one["metadata"]["name"]: one["spec"] for one in self.objects.of("Service").values()}
        for name, service in services.items():
            yield from (
                (name, pod.ip) for pod in self.pods.values() if service["selector"].items() <= pod.labels.items()
            )
        for component, one in self.objects.of("StatefulSet").items():
            service, pod = services[name := one["spec"]["serviceName"]], self.pods[component]
            if service["publishNotReadyAddresses"] and service["selector"].items() <= pod.labels.items():
                yield f"{one['metadata']['name']}-0.{name}.{one['metadata']['namespace']}", pod.ip

    def _command(self, component, words=None, **more):
        with_names = "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self._names  # ip has unshared the mounts.
        return [*self._hosts[component].command, *with_names, *super()._command(component, words, **more)]

    def is_ready(self, component):
        probe = self.pods[component].container["readinessProbe"]
        if "exec" not in probe:
            return self.outside.submit(self.pods[component].passes, "readiness").result()
        try:
            run(*self._command(component, probe["exec"]["command"]))
        except CommandError:
            return False
        return True

    def enter_hub(self):
        """Moves the calling thread onto the pods' network."""
        with Path("/run/netns", self.hub).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@pytest.mark.large
@pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="network namespaces need root")
def test_workers_of_two_pods_hand_off_and_a_followers_eviction_drains_its_worker(helm, program, checkpoint, tmp_path):
    program("redis-server")
    program("ip")
    small = {"replicas": 1, "memory": "700MiB"}
    objects = helm.render(
        "-f", EXAMPLES["two-nodes"], device="cpu", tp=2, nodesPerWorker=2, maxModelLen=1024, revision=COMMIT,
        prefill=small, decode=small, router={"handoff": "always"}, env={"HF_HUB_OFFLINE": 1},
    )  # fmt: skip
    # The hub's cache has that commit and no branch, so a rank that asked for another would not start.
    model = checkpoint("deepseek-v3")
    shutil.copytree(model, tmp_path / "models/hub/models--deepseek-ai--DeepSeek-V3.1/snapshots" / COMMIT)
    prompt = random_prompt(200, seed=0)
    body = {
        "prompt": prompt,
        "temperature": 0,
        "max_tokens": 8,
        "logprobs": 0,
        "return_token_ids": True,
        "ignore_eos": True,
    }

    with ExitStack() as stack:
        node = Hosts(stack, objects, tmp_path)
        node.outside = stack.enter_context(ThreadPoolExecutor(1, initializer=node.enter_hub))

        def await_ready(component):
            started = [pod.process for pod in node.pods.values() if hasattr(pod, "process")]
            wait_for(lambda: any(process.poll() is not None for process in started) or node.is_ready(component), 240)
            assert all(process.poll() is None for process in started), node.log.read_text()

        def call(method, path, **options):
            url = f"http://{node.pods['router'].address('http')}{path}"
            return (
                node.outside.submit(httpx.request, method, url, timeout=120, **options)
                .result()
                .raise_for_status()
                .json()
            )

        for component in objects.templates():
            if component != "decode":
                node.start(component)
        assert not node.is_ready("decode-follower"), "it waits for its leader"
        node.start("decode")
        for component in "prefill", "decode", "router", "prefill-follower", "decode-follower":
            await_ready(component)

        node.run_chart_test()
        (choice,) = call("POST", "/v1/completions", json=body)["choices"]
        workers = {worker["role"]: worker for worker in call("GET", "/v1/cluster")["workers"]}
        assert (workers["prefill"]["tp"], workers["decode"]["tp"]) == (2, 2)
        assert (workers["decode"]["handoffs"], workers["decode"]["handoffs_failed"]) == (5, 0)  # Three are verify's.

        node.pods["decode-follower"].process.terminate()
        assert [node.pods[name].process.wait(60) for name in ("decode", "decode-follower")] == [0, 0]
        assert "draining for up to 20 s" in node.log.read_text()
        assert "Traceback" not in node.log.read_text()
    assert_greedy_agrees(load_reference(model), prompt, *bits(choice))
