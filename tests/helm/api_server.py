"""A real kube-apiserver on etcd. It has no nodes, so it judges and stores objects and runs none."""

import json
import os
import secrets
import ssl
from contextlib import ExitStack, contextmanager

import httpx

from tests.helm.chart import Objects, run
from tests.servers import free_port, started, wait_for

_CUSTOM_KINDS = {
    "gateway.networking.k8s.io/v1": ("HTTPRoute", "GRPCRoute"),
    "gateway.envoyproxy.io/v1alpha1": ("BackendTrafficPolicy",),
    "leaderworkerset.x-k8s.io/v1": ("LeaderWorkerSet",),
    "monitoring.coreos.com/v1": ("ServiceMonitor", "PrometheusRule"),
}
_KINDS = "deployments,statefulsets,services,serviceaccounts,secrets,configmaps,pods,hpa,pdb,networkpolicies,ingresses"


class Kubectl:
    def __init__(self, program, helm):
        self._command, self._env = (program, "--kubeconfig", helm.kubeconfig, "--warnings-as-errors"), helm.env

    def __call__(self, *arguments, objects=None):
        given = ("--filename", "-") if objects else ()
        stdin = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return run(*self._command, *arguments, *given, stdin=stdin, env=self._env)

    def installed(self, namespace):
        kinds = ",".join([_KINDS, *(kind for kinds in _CUSTOM_KINDS.values() for kind in kinds)])
        found = self("get", kinds, "-n", namespace, "-l", "app.kubernetes.io/name=ekiden", "-o", "json")
        return Objects(json.loads(found)["items"])

    def define_custom_kinds(self):
        """From the folder of real definitions in CHART_CRDS. The stand-ins that serve otherwise take any spec."""
        if folder := os.environ.get("CHART_CRDS"):
            self("create", "--warnings-as-errors=false", "--filename", folder)
        else:
            self("create", objects=[_stand_in(group, kind) for group, kinds in _CUSTOM_KINDS.items() for kind in kinds])
        self("wait", "crd", "--all", "--for=condition=Established")


def _stand_in(api_version, kind):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s".replace("ys", "ies")
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@contextmanager
def api_server(program, folder, kubeconfig):
    """Writes the kubeconfig of its administrator."""
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key, log = free_port(), secrets.token_hex(), folder / "accounts.key", folder / "servers.log"
    url, certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
    run(program("openssl"), "genrsa", "-out", key, 2048)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    etcd = [
        program("etcd"), f"--data-dir={folder}/etcd", f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}", f"--listen-peer-urls={peers}",
    ]  # fmt: skip
    server = [
        program("kube-apiserver"), f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}",
        "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/16",
        f"--service-account-issuer={url}", f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]  # fmt: skip
    config = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.write_text(json.dumps(config))

    def ready():
        assert process.poll() is None, log.read_text()
        try:
            trust = ssl.create_default_context(cafile=certificate)
            return httpx.get(f"{url}/readyz", headers={"Authorization": f"Bearer {token}"}, verify=trust).is_success
        except (OSError, httpx.TransportError):
            return False

    with ExitStack() as stack:
        stack.enter_context(started(etcd, log))
        process = stack.enter_context(started(server, log))
        stack.callback(process.kill)  # A graceful stop waits for its watches.
        wait_for(ready)
        yield
