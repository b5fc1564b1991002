"""The chart against a real kube-apiserver."""

import base64
import itertools

import pytest

from tests.helm.api_server import Kubectl, api_server
from tests.helm.chart import CHART, EXAMPLES, CommandError

NAMESPACES = (f"test-{number}" for number in itertools.count())
MODEL = {"model": "org/model"}
_ZONES = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"team": "a"}}}
_PLACED = {
    "nodeSelector": {"pool": "7"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_ZONES]}},
    "topologySpreadConstraints": [_ZONES | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}],
    "podAnnotations": {"note": 'two\nlines, "quoted"\n'},
}
_ROLE = _PLACED | {"replicas": 2, "autoscaling": {"enabled": True}, "strategy": {"type": "Recreate"}}
EVERY_OPTION = MODEL | {
    **dict.fromkeys(("router", "prefill", "decode", "encoder"), _ROLE),
    "redis": _PLACED,
    "image": {"repository": "team/ekiden", "tag": "7", "pullSecrets": ["7"]},
    "hfToken": "token",
    "apiKey": "key",
    "env": {"ZONE": {"configMapKeyRef": {"name": "site", "key": "zone"}}, "EKIDEN_EAGER": True},
    "runtimeClassName": "nvidia",
    "startupSeconds": 1_000_000,
    "podSecurityContext": {"runAsUser": 1_000_660_000},
    "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    "ingress": {
        "enabled": True,
        "className": "a",
        "host": "*.example.com",
        "tlsSecret": "7",
        "annotations": {"a": "0"},
    },
    "tls": {"gateway": {"enabled": True}, "workers": {"enabled": True, "secret": "7"}},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "public", "port": 443}]},
    "grpcRoute": {"enabled": True, "parentRefs": [{"name": "public"}]},
    "networkPolicy": {"from": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "7"}},
}


@pytest.fixture(scope="module")
def kubectl(helm, program, tmp_path_factory):
    client = Kubectl(program("kubectl"), helm)
    with api_server(program, tmp_path_factory.mktemp("api"), helm.kubeconfig):
        client.define_custom_kinds()
        yield client


@pytest.fixture
def namespace(kubectl):
    kubectl("create", "namespace", name := next(NAMESPACES))
    kubectl("create", "serviceaccount", "default", "-n", name)  # A controller's job, and pods are refused without it.
    return name


def pods(objects):
    """What the Deployments would make, and the test's."""
    return [
        {"apiVersion": "v1", "kind": "Pod"} | pod | {"metadata": pod["metadata"] | {"name": component}}
        for component in objects.of("Deployment") | objects.of("Pod")
        for pod in [objects.pod(component)]
    ]


def installed_secret(kubectl, namespace, key):
    return base64.b64decode(kubectl.installed(namespace).of("Secret")["secrets"]["data"][key]).decode()


def test_a_release_installs_upgrades_rolls_back_and_uninstalls(helm, kubectl, namespace):
    def state():
        objects = kubectl.installed(namespace)
        templates = {name: one["spec"]["template"] for name, one in objects.of("Deployment").items()}
        return objects.of("Secret")["secrets"]["data"]["redisPassword"], templates

    def upgrade(**values):
        helm("upgrade", "ekiden", CHART, "-n", namespace, values=MODEL | values)
        password_now, now = state()
        assert password_now == password
        return {name for name in now if now[name] != first.get(name)}

    notes = helm("install", "ekiden", CHART, "-n", namespace, "--set", "model=org/model")
    assert "port-forward service/ekiden-router 8000" in notes
    password, first = state()
    assert first.keys() == {"router", "prefill", "decode", "redis"}

    assert upgrade() == set(), "an upgrade that changes nothing restarts nothing"
    assert upgrade(apiKey="new") == {"router"}
    assert upgrade(clusterSecret=installed_secret(kubectl, namespace, "clusterSecret")) == set()
    assert upgrade(maxModelLen=4096) == {"prefill", "decode"}
    assert upgrade(encoder={"replicas": 1}) == {"encoder", "router"}, "which asks for the memory of images"

    helm("rollback", "ekiden", 1, "-n", namespace)
    assert state() == (password, first)
    helm("uninstall", "ekiden", "-n", namespace)
    assert kubectl.installed(namespace) == []

    helm("install", "ekiden", CHART, "-n", namespace, values=MODEL)
    assert state()[0] != password


def test_an_upgrade_adds_a_cluster_secret_to_a_release_that_has_none(helm, kubectl, namespace):
    helm("install", "ekiden", CHART, "-n", namespace, values=MODEL)
    password, first = (installed_secret(kubectl, namespace, key) for key in ("redisPassword", "clusterSecret"))
    without = '{"data": {"clusterSecret": null, "checksumSalt": null}}'
    kubectl("patch", "secret", "ekiden-secrets", "-n", namespace, "--type=merge", "-p", without)
    helm("upgrade", "ekiden", CHART, "-n", namespace, "--reuse-values")
    assert installed_secret(kubectl, namespace, "redisPassword") == password
    assert len({password, first, secret := installed_secret(kubectl, namespace, "clusterSecret")}) == 3
    assert len(secret) == 32


def test_an_upgrade_keeps_the_certificates(helm, kubectl, namespace):
    values, seen = MODEL | {"tls": {"workers": {"enabled": True}}}, []
    for _ in range(2):
        helm("upgrade", "--install", "ekiden", CHART, "-n", namespace, values=values)
        seen.append(kubectl.installed(namespace).of("Secret")["workers-tls"]["data"])
    assert seen[0] == seen[1]


def test_an_upgrade_leaves_the_autoscalers_choice(helm, kubectl, namespace):
    values = MODEL | {"decode": {"autoscaling": {"enabled": True}}}
    helm("install", "ekiden", CHART, "-n", namespace, values=values)
    kubectl("scale", "deployment/ekiden-decode", "--replicas=3", "-n", namespace)
    helm("upgrade", "ekiden", CHART, "-n", namespace, values=values | {"dtype": "float16"})
    assert kubectl.installed(namespace).of("Deployment")["decode"]["spec"]["replicas"] == 3


@pytest.mark.parametrize("example", [*EXAMPLES, "every option"])
def test_examples_are_strictly_valid_and_install(helm, kubectl, namespace, example):
    flags, values = (("-f", EXAMPLES[example]), {}) if example in EXAMPLES else ((), EVERY_OPTION)
    objects = helm.render("-n", namespace, *flags, **values)
    kubectl("create", "--dry-run=server", "--validate=strict", objects=objects)
    helm("install", "ekiden", CHART, "-n", namespace, *flags, values=values)
    assert len(kubectl.installed(namespace)) == len(objects) - len(objects.of("Pod"))


def test_validation_is_strict(helm, kubectl, namespace):
    objects = helm.render("-n", namespace, decode={"tolerations": [{"kye": "spot", "operator": "Exists"}]})
    with pytest.raises(CommandError, match=r"unknown field .*kye"):
        kubectl("create", "--dry-run=server", "--validate=strict", objects=objects)


def test_pods_without_rdma_meet_the_restricted_level(helm, kubectl, namespace):
    def admit(example):
        objects = helm.render("-n", namespace, "-f", EXAMPLES[example])
        return kubectl("create", "-n", namespace, "--dry-run=server", "-o", "name", objects=pods(objects)).split()

    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    assert set(admit("cpu")) == {f"pod/{name}" for name in ("router", "prefill", "decode", "encoder", "redis", "test")}
    assert len(admit("gpu-node")) == 5
    with pytest.raises(CommandError, match=r"violates PodSecurity.*IPC_LOCK"):
        admit("rdma")


def test_any_release_name_works_beside_any_other(helm, kubectl, namespace):
    names = "a" * 53, "a.b", "a-b", "7", "1e3", "no", "9." + "a" * 51, "9." + "a" * 50 + "b"
    objects = [one for name in names for one in helm.render("-n", namespace, release=name, **EVERY_OPTION)]
    made = kubectl("create", "--dry-run=server", "--validate=strict", "-o", "name", objects=objects).split()
    assert len(set(made)) == len(objects)
