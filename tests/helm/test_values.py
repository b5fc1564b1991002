"""What values render to, and which are refused."""

import base64
import json
import re

import pytest
import typer.main

from ekiden.cli.app import app
from tests.helm.chart import CHART, ENVOY_GATEWAY, EXAMPLES, ROOT, CommandError, selects
from tests.helm.node import environment

WORKERS = "prefill", "decode", "encoder"
SECRET = {"name": "mine", "key": "text"}


@pytest.mark.parametrize("example", EXAMPLES)
def test_examples_pass_lint(helm, example):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, "-f", EXAMPLES[example])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "model"),
        ({"model": None}, "model"),
        ({"modle": "a"}, "modle"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"autoscaling": {"enable": True}}}, "enable"),
        ({"router": {"resources": {"limit": {"cpu": 1}}}}, "limit"),
        ({"prefill": {"dtype": "float16"}}, "dtype"),
        ({"decode": {"replicas": 0}}, "decode.replicas"),
        ({"decode": {"memory": 20}}, "decode.memory"),
        ({"decode": {"memory": "lots"}}, "decode.memory"),
        ({"decode": {"autoscaling": {"target": 70}}}, "decode.autoscaling.target"),
        ({"decode": {"gpus": 2}}, "such a worker uses 1: set tp"),
        ({"router": {"imageHosts": ["https://a.example.com"]}}, "imageHosts"),
        ({"decode": {"autoscaling": {"target": "70"}}}, "decode.autoscaling.target"),
        ({"decode": {"replicas": 9, "autoscaling": {"enabled": True}}}, "decode.replicas is the minimum"),
        ({"encoder": {"autoscaling": {"enabled": True}}}, "encoder.replicas is the minimum"),
        ({"encoder": {"hostCache": "1GiB"}}, "only prefill and decode have a host cache"),
        ({"prefill": {"env": {"EKIDEN_DTYPE": "float16"}}}, "prefill.env has EKIDEN_DTYPE.*use dtype"),
        ({"env": {"EKIDEN_PORT": 80}}, "env has EKIDEN_PORT.*probes"),
        ({"env": {"SEED": 2**63 - 1}}, "env.SEED"),
        ({"apiKey": " \n"}, "apiKey"),
        ({"apiKey": "two words"}, "apiKey"),
        ({"apiKey": ["a", ""]}, "apiKey"),
        ({"clusterSecret": " "}, "clusterSecret"),
        ({"checksumSalt": "short"}, "checksumSalt"),
        ({"env": {"EKIDEN_ANONYMOUS": True}}, "use anonymous"),
        ({"service": {"externalIPs": ["192.0.2.1"]}}, "externalIPs"),
        ({"hfToken": "a", "existingSecrets": {"hfToken": SECRET}}, "hfToken or existingSecrets.hfToken, not both"),
        ({"redis": {"url": "host:6379"}}, "redis.url"),
        ({"redis": {"url": "redis://host", "password": "a"}}, "redis.password is for the bundled Redis"),
        ({"grpcRoute": {"enabled": True}}, "grpcRoute.parentRefs"),
        ({"tp": 16, "nodesPerWorker": 1}, "a prefill pod would ask for 16 GPUs, and gpusPerNode is 8"),
        ({"decode": {"resources": {"limits": {"nvidia.com/gpu": "9"}}}}, "a decode pod would ask for 9 GPUs"),
        ({"tp": 8, "colocated": {"enabled": True}}, "a colocated pod would ask for 16 GPUs.*colocated.gpus"),
        ({"tp": 8, "prefill": {"tp": 4}, "colocated": {"enabled": True}}, "12 GPUs.*replicas\\. If"),
        ({"prefill": {"tp": 2}, "colocated": {"enabled": True, "gpus": 8}}, "they need 3"),
        ({"tp": 20}, "prefill's tp is 20, which cannot be split evenly over 3 nodes"),
        ({"tp": 16, "decode": {"gpus": 16}}, "uses 8 on each of its 2 nodes"),
        ({"tp": 16, "decode": {"autoscaling": {"enabled": True}}}, "need leaderWorkerSet.enabled"),
        ({"tp": 2, "colocated": {"enabled": True, "gpus": 3}}, "must be a multiple of tp"),
        ({"colocated": {"enabled": True}, "decode": {"memory": 0.5}}, "colocated.memory in place of decode.memory"),
        ({"prefill": {"enabled": False}}, "prefill.enabled"),
        ({"decode": {"podLabels": {"app.kubernetes.io/name": "a"}}}, "decode.podLabels has app.kubernetes.io/name"),
        ({"env": {"EKIDEN_TP_HOSTS": 2}}, "use nodesPerWorker"),
        ({"monitoring": {"alerts": True}}, "needs monitoring.serviceMonitor"),
    ],
)
def test_bad_values_are_refused_by_name(helm, values, cause):
    with pytest.raises(CommandError, match=cause):
        helm.render(**values)


def test_text_and_numbers_reach_the_process_as_typed(helm):
    texts = ["a: b # c", "'\"\\", "two\nlines\n", "\n---\n", "$(HOME) $$ $", "{{ .Values }}", "no", "007", "", "é😀\t"]
    given = {f"TEXT_{index}": text for index, text in enumerate(texts)}
    others = {"BIG": 1_000_000, "HUGE": 10**15, "PART": 0.25, "N": 0, "OFF": False}
    objects = helm.render(
        model="$(HOME): a", maxModelLen=1_048_576, env=given | others, decode={"memory": 0.9, "podAnnotations": given}
    )
    assert environment(objects, "decode").items() >= {
        **given,
        **{"BIG": "1000000", "HUGE": "1000000000000000", "PART": "0.25", "N": "0", "OFF": "false"},
        **{"EKIDEN_MODEL": "$(HOME): a", "EKIDEN_MAX_MODEL_LEN": "1048576", "EKIDEN_MEMORY": "0.9"},
    }.items()  # fmt: skip
    assert objects.pod("decode")["metadata"]["annotations"].items() >= given.items()


def test_a_roles_env_wins_and_stays_its_own(helm):
    objects = helm.render(env={"A": "all", "HOME": "/models"}, prefill={"env": {"A": ""}})
    seen = {role: environment(objects, role) for role in ("router", "prefill", "decode")}
    assert {role: (env["A"], env["HOME"]) for role, env in seen.items()} == {
        "router": ("all", "/models"), "prefill": ("", "/models"), "decode": ("all", "/models"),
    }  # fmt: skip


def test_every_variable_is_one_that_its_command_reads(helm):
    template = "{{ messages }}\n$(HOME)"
    objects = helm.render(
        revision="1.10", servedModelNames=["My model", "b"], chatTemplate=template,
        apiKey="a", maxModelLen=9, maxImageTokens=9, draft="org/head", draftTokens=3,
        router={"imageHosts": ["a.example.com", "b.example.com"]},
        encoder={"replicas": 1, "memory": "2Gi"},
        **{role: {"replicas": 1, "memory": "2Gi", "hostCache": "1Gi"} for role in ("prefill", "decode")},
    )  # fmt: skip
    commands = typer.main.get_command(app).commands
    for role in "router", *WORKERS:
        given = {name for name in environment(objects, role) if name.startswith("EKIDEN_")}
        assert given <= {parameter.envvar for parameter in commands[role].params}
        assert [environment(objects, role)[f"EKIDEN_{name}"] for name in ("REVISION", "CHAT_TEMPLATE")] == [
            "1.10",
            template,
        ]
    assert environment(objects, "router")["EKIDEN_SERVED_MODEL_NAME"] == "My model\nb"
    assert environment(objects, "router")["EKIDEN_IMAGE_HOSTS"] == "a.example.com,b.example.com"
    assert environment(objects, "router")["EKIDEN_HANDOFF"] == "auto"
    assert environment(objects, "decode")["EKIDEN_HOST_CACHE"] == "1Gi"
    for role in "prefill", "decode":
        assert environment(objects, role).items() >= {"EKIDEN_DRAFT": "org/head", "EKIDEN_DRAFT_TOKENS": "3"}.items()
    assert {environment(objects, role)["EKIDEN_MAX_IMAGE_TOKENS"] for role in WORKERS} == {"9"}


def test_a_router_requests_the_memory_that_the_docs_state(helm):
    def request(**values):
        return helm.render(**values).container("router")["resources"]["requests"].get("memory")

    assert (request(), request(encoder={"replicas": 1})) == ("1Gi", "3Gi")
    assert request(router={"resources": {"requests": {"memory": "2Gi"}}}) == "2Gi"
    assert request(router={"resources": {"limits": {"memory": "512Mi"}}}) is None


def test_secrets_appear_only_in_the_secret(helm):
    objects = helm.render(hfToken="hush-1", apiKey="hush-2", redis={"url": "rediss://:hush-3@host/2"})
    assert "hush" not in json.dumps(objects)
    assert not any("redis" in objects.of(kind) for kind in ("Deployment", "Service", "NetworkPolicy"))
    for role, key in ("router", "hush-2"), ("decode", None):
        seen = [environment(objects, role).get(name) for name in ("HF_TOKEN", "EKIDEN_API_KEY", "EKIDEN_REDIS")]
        assert seen == ["hush-1", key, "rediss://:hush-3@host/2"]


def test_existing_secrets_replace_the_charts(helm):
    keys = {"hfToken": "HF_TOKEN", "apiKey": "EKIDEN_API_KEY", "redisUrl": "EKIDEN_REDIS"}
    keys["clusterSecret"] = "EKIDEN_CLUSTER_SECRET"
    objects = helm.render(existingSecrets={key: {"name": "mine", "key": key} for key in keys})
    assert not objects.of("Secret")
    assert "redis" not in objects.of("Deployment")
    data = {key: base64.b64encode(key.encode()) for key in keys}
    objects.append({"kind": "Secret", "metadata": {"name": "mine"}, "data": data})
    assert [environment(objects, "router")[variable] for variable in keys.values()] == list(keys)


def test_only_workers_get_devices(helm):
    def limits(objects, role):
        return objects.container(role)["resources"].get("limits")

    slice_ = {"nvidia.com/mig-1g.10gb": 1}
    objects = helm.render("-f", EXAMPLES["rdma"], encoder={"gpus": 0, "resources": {"limits": slice_}})
    assert limits(objects, "prefill") == limits(objects, "decode") == {"nvidia.com/gpu": 1, "rdma/hca": 1}
    assert limits(objects, "encoder") == slice_ | {"rdma/hca": 1}
    assert limits(objects, "router") is None
    added = {
        role: objects.container(role)["securityContext"]["capabilities"].get("add") for role in ("router", "decode")
    }
    assert added == {"router": None, "decode": ["IPC_LOCK"]}
    assert limits(helm.render(device="cpu"), "decode") is None


def test_pods_have_no_service_links_and_can_write_where_they_are_told_to(helm):
    objects = helm.render(encoder={"replicas": 1})
    for role in "router", *WORKERS:
        assert objects.pod(role)["spec"]["enableServiceLinks"] is False
        mounts = tuple(mount["mountPath"] for mount in objects.container(role)["volumeMounts"])
        assert all(environment(objects, role)[name].startswith(mounts) for name in ("HOME", "HF_HUB_CACHE"))
        assert "/tmp" in mounts


@pytest.mark.parametrize(
    ("layout", "workers"),
    [
        ({}, WORKERS),
        ({"tp": 16}, (*WORKERS, "prefill-follower", "decode-follower")),
        ({"colocated": {"enabled": True}}, ("colocated",)),
    ],
)
def test_the_network_lets_in_only_who_must_call(helm, layout, workers):
    client = {"metadata": {"labels": {"team": "a"}}}
    objects = helm.render(
        encoder={"replicas": 1}, networkPolicy={"from": [{"podSelector": {"matchLabels": {"team": "a"}}}]}, **layout
    )
    callers = objects.templates() | {"test": objects.pod("test"), "client": client}
    callers["another release"] = {"metadata": {"labels": dict(objects.pod(workers[0])["metadata"]["labels"])}}
    callers["another release"]["metadata"]["labels"]["app.kubernetes.io/instance"] = "other"

    def allowed(target, port):
        number = {one["name"]: one["containerPort"] for one in objects.container(target)["ports"]}.get(port, port)
        policies = (one["spec"] for one in objects.of("NetworkPolicy").values())
        (policy,) = (one for one in policies if selects(one["podSelector"], objects.pod(target)))
        rules = [rule for rule in policy["ingress"] if "ports" not in rule or {"port": number} in rule["ports"]]
        peers = [peer["podSelector"] for rule in rules for peer in rule["from"]]
        return {name for name, pod in callers.items() if any(selects(peer, pod) for peer in peers)}

    for role in workers:
        assert allowed(role, 41234) == set(workers)
        assert allowed(role, "grpc") == {"router", *workers}
        assert allowed(role, "metrics") == {"client", *workers}
    assert ("router" in allowed(workers[0], 9002)) == ("colocated" in workers), "the port of its third worker"
    assert allowed("redis", "redis") == {"router", *workers}
    assert allowed("router", "http") == allowed("router", "grpc") == {"client", "test"}


def test_the_manual_lists_every_value():
    schema = json.loads((CHART / "values.schema.json").read_text())
    tables = (ROOT / "docs/kubernetes.md").read_text().partition("## Values")[2]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", tables, re.MULTILINE))
    names = set(schema["properties"]) - {"global", *WORKERS, "colocated"}
    for group in *schema["properties"].values(), *map(schema["definitions"].get, ("worker", "autoscaling", "route")):
        names |= group.get("properties", {}).keys()
    assert names - set(re.findall(r"\w+", first_cells)) == set()


def test_one_tp_splits_prefill_and_decode_and_not_the_encoder(helm):
    objects = helm.render(tp=4, encoder={"replicas": 1})
    seen = {
        role: (environment(objects, role).get("EKIDEN_TP"), objects.container(role)["resources"]["limits"])
        for role in WORKERS
    }
    split, whole = ("4", {"nvidia.com/gpu": 4}), (None, {"nvidia.com/gpu": 1})
    assert seen == {"prefill": split, "decode": split, "encoder": whole}


def test_a_fraction_can_be_set_on_the_command_line(helm):
    objects = helm.render("--set", "decode.autoscaling.enabled=true,decode.autoscaling.target=0.8")
    (metric,) = objects.of("HorizontalPodAutoscaler")["decode"]["spec"]["metrics"]
    assert metric["pods"]["target"]["averageValue"] == "0.8"


def test_a_drain_ends_within_the_grace_period(helm):
    objects = helm.render(terminationGracePeriodSeconds=100, encoder={"replicas": 1})
    assert [environment(objects, role)["EKIDEN_DRAIN_SECONDS"] for role in ("router", *WORKERS)] == ["90", *["20"] * 3]
    router = objects.container("router")
    assert router["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "5"]
    assert router["readinessProbe"]["httpGet"]["path"] == "/ready"


def test_envoy_gateway_is_told_not_to_cut_streams_where_it_is_installed(helm):
    def policies(*flags, **more):
        route = {"enabled": True, "parentRefs": [{"name": "public"}], **more}
        objects = helm.render(*flags, apiKey="a", grpcRoute=route)
        assert objects.of("GRPCRoute")["router"]["spec"].keys() == {"parentRefs", "hostnames", "rules"}
        return [policy["spec"] for policy in objects.of("BackendTrafficPolicy").values()]

    installed = "--api-versions", ENVOY_GATEWAY
    assert policies() == policies(*installed, backendTrafficPolicy=False) == []
    (policy,) = policies(*installed)
    assert (policy["targetRefs"][0]["name"], policy["timeout"]) == ("ekiden-router", {"http": {"requestTimeout": "0s"}})


def test_pods_take_the_sites_account_labels_priority_volumes_and_init_containers(helm):
    text = "a: b # c\n\n"
    fetch, own = {"name": "fetch", "args": [text]}, {"name": "own", "image": "a", "securityContext": {"runAsUser": 0}}
    volume, mount = {"name": "site", "hostPath": {"path": text}}, {"name": "site", "mountPath": "/site"}
    objects = helm.render(
        serviceAccount={"create": True, "annotations": {"note": text}}, commonLabels={"team": "007", "tier": "no"},
        priorityClassName="7", initContainers=[fetch], extraVolumes=[volume],
        decode={"podLabels": {"tier": "b"}, "priorityClassName": "b", "initContainers": [own],
                "extraVolumeMounts": [mount]},
    )  # fmt: skip
    assert {one["metadata"]["labels"]["team"] for one in [*objects, *objects.templates().values()]} == {"007"}
    account = objects.of("ServiceAccount")["pods"]["metadata"]
    assert account["annotations"] == {"note": text}
    for name, pod in objects.templates().items():
        assert (pod["spec"]["serviceAccountName"], pod["spec"]["automountServiceAccountToken"]) == (
            account["name"],
            False,
        )
        chosen = pod["metadata"]["labels"]["tier"], pod["spec"]["priorityClassName"]
        assert chosen == (("b", "b") if name == "decode" else ("no", "7"))
        assert (volume in pod["spec"].get("volumes", ())) == (name != "redis")
        assert (mount in objects.container(name).get("volumeMounts", ())) == (name == "decode")
    defaults = {key: objects.container("decode")[key] for key in ("image", "imagePullPolicy", "securityContext")}
    assert objects.pod("decode")["spec"]["initContainers"] == [defaults | fetch, own]
    assert objects.pod("router")["spec"]["initContainers"] == [defaults | fetch]


def test_values_that_an_earlier_release_lacks_may_be_missing(helm):
    """As after `helm upgrade --reuse-values`."""
    added = (
        "nixlBackend gpusPerNode nodesPerWorker leaderWorkerSet generateSecrets hostNetwork serviceAccount "
        "commonLabels priorityClassName initContainers extraVolumes extraVolumeMounts colocated"
    )
    objects = helm.render(**dict.fromkeys(added.split()), tp=16)
    assert objects.of("Deployment").keys() == {"router", "prefill", "decode", "redis"}
    assert objects.container("decode")["resources"]["limits"] == {"nvidia.com/gpu": 16}
