"""The chart against a real kube-apiserver."""

import base64
import itertools
import json
import ssl
import sys

import pytest

from tests.helm.api_server import Kubectl, api_server
from tests.helm.chart import CHART, ENVOY_GATEWAY, EXAMPLES, CommandError, run
from tests.helm.node import environment
from tests.servers import started, wait_for

NAMESPACES = (f"test-{number}" for number in itertools.count())
MODEL = {"model": "org/model"}
_ZONES = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"team": "a"}}}
_PLACED = {
    "nodeSelector": {"pool": "7"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_ZONES]}},
    "topologySpreadConstraints": [_ZONES | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}],
    "podAnnotations": {"note": 'two\nlines, "quoted"\n'},
    "podLabels": {"team": "7"},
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
    "serviceAccount": {"create": True, "annotations": {"role": "7"}},
    "commonLabels": {"cost": "1e3"},
    "priorityClassName": "system-cluster-critical",
    "hostNetwork": {"enabled": True},
    "initContainers": [{"name": "fetch", "command": ["true"]}],
    "extraVolumes": [{"name": "site", "configMap": {"name": "site", "defaultMode": 0o440}}],
    "extraVolumeMounts": [{"name": "site", "mountPath": "/site"}],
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
    "grpcRoute": {"enabled": True, "parentRefs": [{"name": "public"}], "backendTrafficPolicy": True},
    "networkPolicy": {"from": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "7"}},
}
SPLIT = {"tp": 16, "prefill": {}, "decode": {}}  # Over nodes, by StatefulSets.
VARIANTS = {
    "every option": EVERY_OPTION,
    "LeaderWorkerSets": EVERY_OPTION | {"tp": 16, "leaderWorkerSet": {"enabled": True}, "runtimeClassName": ""},
}
VARIANTS["LeaderWorkerSets"] |= dict.fromkeys(
    ("prefill", "decode"), _ROLE | {"strategy": {"rollingUpdate": {"maxSurge": 1}}}
)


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
    """What controllers would make, and the test's."""
    return [
        {"apiVersion": "v1", "kind": "Pod"} | pod | {"metadata": pod["metadata"] | {"name": component}}
        for component in objects.templates() | objects.of("Job") | objects.of("Pod")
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


@pytest.mark.parametrize("example", [*EXAMPLES, *VARIANTS])
def test_examples_are_strictly_valid_and_install(helm, kubectl, namespace, example):
    flags, values = (("-f", EXAMPLES[example]), {}) if example in EXAMPLES else ((), VARIANTS[example])
    objects = helm.render("-n", namespace, "--api-versions", ENVOY_GATEWAY, *flags, **values)
    helm("install", "ekiden", CHART, "-n", namespace, *flags, values=values)
    kubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", objects=objects)
    assert len(kubectl.installed(namespace)) == len(objects) - len(objects.of("Pod"))
    if example == "LeaderWorkerSets":  # The API server sees their pods only when the controller makes them.
        kubectl("create", "-n", namespace, "--dry-run=server", "--validate=strict", objects=pods(objects))


def test_validation_is_strict(helm, kubectl, namespace):
    objects = helm.render("-n", namespace, decode={"tolerations": [{"kye": "spot", "operator": "Exists"}]})
    with pytest.raises(CommandError, match=r"unknown field .*kye"):
        kubectl("create", "--dry-run=server", "--validate=strict", objects=objects)


def test_pods_without_rdma_meet_the_restricted_level(helm, kubectl, namespace):
    def admit(example):
        objects = helm.render("-n", namespace, "-f", EXAMPLES[example], generateSecrets="auto")
        return kubectl("create", "-n", namespace, "--dry-run=server", "-o", "name", objects=pods(objects)).split()

    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "ekiden-generator", "-n", namespace)
    names = "router", "prefill", "decode", "encoder", "redis", "generator", "test"
    assert set(admit("cpu")) == {f"pod/{name}" for name in names}
    assert len(admit("gpu-node")) == 6
    with pytest.raises(CommandError, match=r"violates PodSecurity.*IPC_LOCK"):
        admit("rdma")


def test_any_release_name_works_beside_any_other(helm, kubectl, namespace):
    names = "a" * 53, "a.b", "a-b", "7", "1e3", "no", "9." + "a" * 51, "9." + "a" * 50 + "b"
    values = EVERY_OPTION | {"serviceAccount": {}}  # A dry run makes none, and the test's pod would need it.
    variants = itertools.cycle([values | SPLIT | {"generateSecrets": "job"}, values])
    objects = [one for name in names for one in helm.render("-n", namespace, release=name, **next(variants))]
    # A controller adds a hash of ten characters to such a name, and puts that in a label.
    assert max(len(one["metadata"]["name"]) for one in objects if one["kind"] in ("StatefulSet", "Job")) <= 52
    made = kubectl("create", "--dry-run=server", "--validate=strict", "-o", "name", objects=objects).split()
    assert len(set(made)) == len(objects)


def test_the_job_fills_secrets_once_and_may_touch_no_other(helm, kubectl, namespace, tmp_path):
    """As Argo CD deploys: it applies what `helm template` gives, again and again."""
    objects = helm.render("-n", namespace, generateSecrets="auto", apiKey="key", tls={"gateway": {"enabled": True}})
    objects.remove(objects.of("Pod")["test"])
    (cluster,) = (entry["cluster"] for entry in json.loads(helm.kubeconfig.read_text())["clusters"])
    host, port = cluster["server"].removeprefix("https://").split(":")
    variables = environment(objects, "generator") | helm.env
    variables |= {"ACCOUNT": str(tmp_path), "KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
    job = sys.executable, *objects.container("generator")["command"][1:]

    kubectl("apply", objects=objects)
    account = objects.pod("generator")["spec"]["serviceAccountName"]
    (tmp_path / "token").write_text(kubectl("create", "token", account, "-n", namespace).strip())
    (tmp_path / "namespace").write_text(namespace)
    (tmp_path / "ca.crt").symlink_to(cluster["certificate-authority"])
    assert run(*job, env=variables).count("is filled") == 2
    kubectl("apply", objects=objects)
    assert run(*job, env=variables).count("is kept") == 2
    with pytest.raises(CommandError, match="403"):
        run(*job, env=variables | {"PASSWORDS": "ekiden-secrets"})

    installed = kubectl.installed(namespace)
    router, password = environment(installed, "router"), environment(installed, "redis")["REDIS_PASSWORD"]
    assert (router["EKIDEN_REDIS"], router["EKIDEN_API_KEY"]) == (f"redis://:{password}@ekiden-redis:6379", "key")
    assert len({password, router["EKIDEN_CLUSTER_SECRET"]}) == 2
    assert len(password) == len(router["EKIDEN_CLUSTER_SECRET"]) == 32
    for name, content in installed.of("Secret")["gateway-tls"]["data"].items():
        (tmp_path / f"made-{name}").write_bytes(base64.b64decode(content))
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tmp_path / "made-tls.crt", tmp_path / "made-tls.key")
    verify = "openssl", "verify", "-x509_strict", "-verify_hostname", f"ekiden-router.{namespace}.svc"
    assert "OK" in run(*verify, "-CAfile", "made-ca.crt", "made-tls.crt", cwd=tmp_path)


@pytest.mark.large
def test_stateful_sets_roll_one_whole_worker_at_a_time(helm, kubectl, namespace, program, tmp_path):
    """With the real controller. The test plays the kubelets, for whom both pods of a worker become ready together."""

    def workers(dtype):
        """The names of the pods that have this dtype."""
        found = json.loads(kubectl("get", "pods", "-n", namespace, "-o", "json"))["items"]
        wanted = {"name": "EKIDEN_DTYPE", "value": dtype}
        return {pod["metadata"]["name"] for pod in found if wanted in pod["spec"]["containers"][0]["env"]}

    def make_ready(names):
        status = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
        kubectl("patch", "pod", *names, "-n", namespace, "--subresource=status", "-p", status)

    first, second = ({f"ekiden-decode-host{host}-{worker}" for host in (0, 1)} for worker in (0, 1))
    install = "upgrade", "--install", "ekiden", CHART, "-n", namespace, "-f", EXAMPLES["two-nodes"]
    controller = [
        program("kube-controller-manager"), f"--kubeconfig={helm.kubeconfig}", "--controllers=statefulset",
        "--leader-elect=false", "--secure-port=0",
    ]  # fmt: skip
    with started(controller, tmp_path / "controller.log"):
        helm(*install, values={"decode": {"replicas": 2}})
        wait_for(lambda: workers("auto") == first | second)
        make_ready(first | second)
        helm(*install, values={"decode": {"replicas": 2}, "dtype": "float16"})
        wait_for(lambda: workers("float16") == second)
        assert workers("auto") == first
        make_ready(second)
        wait_for(lambda: workers("float16") == first | second)
