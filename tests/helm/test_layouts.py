"""How workers are laid out in pods: across nodes, several in one, and on their nodes' own network."""

import pytest
import typer.main

from ekiden.cli.app import app
from tests.helm.chart import EXAMPLES, selects
from tests.helm.node import environment


def gpus(objects, component):
    return objects.container(component)["resources"].get("limits", {}).get("nvidia.com/gpu")


def assert_reads_its_variables(objects, component, command):
    given = {entry["name"] for entry in objects.container(component)["env"] if entry["name"].startswith("EKIDEN_")}
    assert given <= {parameter.envvar for parameter in typer.main.get_command(app).commands[command].params}


@pytest.mark.parametrize(
    ("values", "nodes", "each"),
    [({"tp": 16}, 2, 8), ({"tp": 16, "gpusPerNode": 4}, 4, 4), ({"tp": 2, "nodesPerWorker": 2}, 2, 1)],
)
def test_a_worker_spans_nodes_with_a_stateful_set_for_each(helm, values, nodes, each):
    objects = helm.render(**values, prefill={"replicas": 0}, decode={"replicas": 3}, encoder={"replicas": 1})
    assert objects.of("Deployment").keys() == {"router", "encoder", "redis"}
    sets = [one["spec"] for one in objects if one["kind"] == "StatefulSet"]
    assert [one["replicas"] for one in sets] == [3] * nodes
    for index, one in enumerate(sets):
        (container,) = one["template"]["spec"]["containers"]
        variables = {entry["name"]: entry.get("value") for entry in container["env"]}
        seen = [variables[f"EKIDEN_{name}"] for name in ("TP", "TP_HOSTS", "TP_HOST_INDEX")]
        assert (seen, container["resources"]["limits"]) == (
            [*map(str, (values["tp"], nodes, index))],
            {"nvidia.com/gpu": each},
        )
        assert [other for other in sets if selects(other["selector"], one["template"])] == [one]
        assert selects(objects.of("PodDisruptionBudget")["decode"]["spec"]["selector"], one["template"])
        scraped = selects({"matchLabels": objects.of("Service")["decode"]["spec"]["selector"]}, one["template"])
        assert scraped == (index == 0)
    assert_reads_its_variables(objects, "decode-follower", "decode")


@pytest.mark.parametrize("values", [{"tp": 16, "gpusPerNode": 16}, {"tp": 16, "device": "cpu"}])
def test_a_worker_that_fits_a_node_has_one_pod(helm, values):
    objects = helm.render(**values, leaderWorkerSet={"enabled": True})
    assert objects.templates().keys() == objects.of("Deployment").keys() == {"router", "prefill", "decode", "redis"}


def test_a_leader_worker_set_is_scaled_as_whole_workers(helm):
    objects = helm.render(
        "-f", EXAMPLES["two-nodes"], leaderWorkerSet={"enabled": True}, decode={"autoscaling": {"enabled": True}}
    )
    (group,) = objects.of("LeaderWorkerSet").values()
    name, target = group["metadata"]["name"], objects.of("HorizontalPodAutoscaler")["decode"]["spec"]["scaleTargetRef"]
    assert target == {"apiVersion": group["apiVersion"], "kind": "LeaderWorkerSet", "name": name}
    assert (group["spec"]["leaderWorkerTemplate"]["size"], "replicas" in group["spec"]) == (2, False)
    assert gpus(objects, "decode") == gpus(objects, "decode-follower") == 8
    assert "$LWS_LEADER_ADDRESS:9500" in objects.container("decode-follower")["command"][-1]
    assert name not in {one["metadata"]["name"] for one in objects.of("Service").values()}, "its controller makes that"
    assert not objects.of("StatefulSet")


@pytest.mark.parametrize(
    ("tp", "own", "wanted"), [(1, {}, 4), (2, {}, 6), (1, {"gpus": 1}, 1)], ids=["whole", "split", "shared"]
)
def test_one_container_gets_the_gpus_of_all_a_pods_workers(helm, tp, own, wanted):
    colocated = {"enabled": True, "replicas": 2, "hostCache": "1Gi", **own}
    objects = helm.render(tp=tp, colocated=colocated, decode={"replicas": 2}, encoder={"replicas": 1})
    assert objects.templates().keys() == {"router", "colocated", "redis"}
    assert (objects.of("Deployment")["colocated"]["spec"]["replicas"], gpus(objects, "colocated")) == (2, wanted)
    variables = environment(objects, "colocated")
    assert [variables[f"EKIDEN_{name}"] for name in ("PREFILL", "DECODE", "ENCODER")] == ["1", "2", "1"]
    assert variables["EKIDEN_PREFILL_TP"] == variables["EKIDEN_DECODE_TP"] == str(tp)
    assert_reads_its_variables(objects, "colocated", "workers")


def test_on_a_nodes_network_roles_have_their_own_ports_and_reach_redis(helm):
    objects = helm.render(tp=16, encoder={"replicas": 1}, hostNetwork={"enabled": True}, nixlBackend="libfabric")
    on_host = {name for name, pod in objects.templates().items() if pod["spec"].get("hostNetwork")}
    assert on_host == objects.templates().keys() - {"router", "redis"}
    assert {objects.pod(name)["spec"]["dnsPolicy"] for name in on_host} == {"ClusterFirstWithHostNet"}
    taken = []
    for role in "prefill", "decode", "encoder":
        ports, variables = (
            {one["name"]: one["containerPort"] for one in objects.container(role)["ports"]},
            environment(objects, role),
        )
        assert [variables["EKIDEN_PORT"], variables["EKIDEN_METRICS_PORT"]] == [
            str(ports["grpc"]),
            str(ports["metrics"]),
        ]
        assert variables["EKIDEN_NIXL_BACKEND"] == "libfabric"
        taken += ports.values()
    assert len(set(taken)) == 8
    assert objects.of("NetworkPolicy")["redis"]["spec"]["ingress"] == [{"ports": [{"port": 6379}]}]


@pytest.mark.parametrize("colocated", [False, True])
def test_each_role_has_its_own_tp_and_both_the_same_slices(helm, colocated):
    values = {"prefill": {"tp": 2, "replicas": 2}, "decode": {"tp": 4}, "expertParallel": True}
    objects = helm.render(**values, colocated={"enabled": colocated})
    expected = {"prefill": (2, {"EKIDEN_TP": "2"}), "decode": (4, {"EKIDEN_TP": "4"})}
    if colocated:
        expected = {"colocated": (8, {"EKIDEN_PREFILL_TP": "2", "EKIDEN_DECODE_TP": "4"})}
    for component, (count, own) in expected.items():
        given = {entry["name"]: entry.get("value") for entry in objects.container(component)["env"]}
        assert (own | {"EKIDEN_TP_SLICES": "4", "EKIDEN_ENABLE_EXPERT_PARALLEL": "true"}).items() <= given.items()
        assert int(gpus(objects, component)) == count
        assert_reads_its_variables(objects, component, "workers" if colocated else component)
