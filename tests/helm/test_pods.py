"""The rendered containers as local processes, with a real Prometheus that scrapes them."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest
import redis

from tests.helm.chart import EXAMPLES, CommandError, selects
from tests.helm.node import Node
from tests.servers import free_port, started, wait_for
from tests.vision import Reference, picture, said

KEY = "k$(HOME)$$'\"{{x}}"
PASSWORD = "--p@ss w+rd/:#?%41 '\"\\$(POD_IP)é"
ROLES = "router", "prefill", "decode", "encoder"


@contextmanager
def node_for(objects, ips, model, folder):
    shutil.copytree(model, folder / "models" / "small")
    with ExitStack() as stack:
        node = Node(stack, objects, ips, folder / "models", folder)
        yield node
        assert "Traceback" not in node.log.read_text()


def await_probe(node, component, kind):
    pod = node.pods[component]
    wait_for(lambda: pod.passes(kind) or pod.process.poll() is not None, 120)
    assert pod.process.poll() is None, node.log.read_text()


@pytest.fixture(scope="module")
def node(helm, program, checkpoint, tmp_path_factory):
    """The CPU example with a small model, once its own test has passed."""
    program("redis-server")
    scaling = {"autoscaling": {"enabled": True}}
    objects = helm.render(
        "-f", EXAMPLES["cpu"], release="1.odd", model="/models/small", redis={"password": PASSWORD},
        apiKey=["another", KEY], maxModelLen=2048, maxImageTokens=400, env={"EKIDEN_MAX_REQUESTS": 4},
        monitoring={"serviceMonitor": True, "alerts": True, "dashboard": True},
        router=scaling | {"handoff": "always"}, encoder=scaling | {"memory": "1900MiB"},
        **dict.fromkeys(["prefill", "decode"], scaling | {"memory": "700MiB"}),
    )  # fmt: skip
    ips = (f"127.0.0.{number}" for number in range(2, 255))
    with node_for(objects, ips, checkpoint("qwen3-vl"), tmp_path_factory.mktemp("node")) as running:
        for component in objects.of("Deployment"):
            running.start(component)
        for role in ROLES:
            await_probe(running, role, "startup")
        running.tested, running.verified = running.run_chart_test()
        yield running


@pytest.fixture(scope="module")
def router(node):
    url = f"http://{node.pods['router'].address('http')}"
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as client:
        yield client


def ask_about_an_image(router):
    messages = [said("What is in this picture?", picture(300, 240))]
    body = {"messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": True, "return_token_ids": True}
    return messages, router.post("/v1/chat/completions", json=body | {"ignore_eos": True}).raise_for_status().json()


@pytest.fixture(scope="module")
def query(node, router, program, tmp_path_factory):
    """Asks a Prometheus that scrapes what the ServiceMonitor selects."""
    monitor = node.objects.of("ServiceMonitor")["metrics"]["spec"]
    groups = [
        {"targets": [address], "labels": {rule["targetLabel"]: rule["replacement"] for rule in scraped["relabelings"]}}
        for service in node.objects.of("Service").values()
        if selects(monitor["selector"], service)
        for port, address in node.endpoints(service)
        for scraped in monitor["endpoints"]
        if scraped["port"] == port["name"]
    ]
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = {"scrape_configs": [{"job_name": "other", "scrape_interval": "500ms", "static_configs": groups}]}
    (folder / "config").write_text(json.dumps(config))
    flags = f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"

    def ask(expression):
        reply = httpx.post(f"http://{address}/api/v1/query", data={"query": expression})
        return reply.raise_for_status().json()["data"]["result"]

    def scraped_all():
        try:
            return len(ask("sum_over_time(up[1m]) >= 2")) == len(ROLES)
        except httpx.HTTPError:
            return False

    ask_about_an_image(router)
    with started([program("prometheus"), *flags], folder / "log"):
        wait_for(scraped_all)
        yield ask


def test_every_probe_passes(node):
    for component in node.objects.of("Deployment"):
        assert node.pods[component].passes("readiness")
        assert node.pods[component].passes("liveness")


def test_an_image_goes_through_every_role(node, router, checkpoint):
    def figures():
        workers = {worker["role"]: worker for worker in router.get("/v1/cluster").json()["workers"]}
        assert workers["decode"]["max_model_len"] == workers["prefill"]["max_model_len"] == 2048
        return workers["encoder"]["images_encoded"], workers["decode"]["handoffs"]

    encoded, handed_off = figures()
    Reference(checkpoint("qwen3-vl")).assert_agrees(*ask_about_an_image(router))
    assert figures() == (encoded + 1, handed_off + 1)


def test_workers_register_their_pods_address_behind_the_password(node):
    pod = node.pods["redis"]
    with redis.Redis(pod.ip, pod.ports["redis"]) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    with redis.Redis(pod.ip, pod.ports["redis"], password=PASSWORD, decode_responses=True) as client:
        for role in ROLES[1:]:
            assert client.zrange(f"ekiden:workers:{role}", 0, -1) == [node.pods[role].address("grpc")]


def test_the_charts_test_gets_an_answer_or_says_why_not(node):
    assert node.tested["usage"]["prompt_tokens"] > 64
    assert node.tested["usage"]["completion_tokens"] > 0
    assert {line.split()[1] for line in node.verified if line.startswith("same")} == {
        "local",
        "hand-off",
        "pull",
        "image",
    }
    with pytest.raises(CommandError, match="only a holder of this router's --cluster-secret"):
        node.run("test", EKIDEN_CLUSTER_SECRET="wrong")
    with pytest.raises(CommandError, match="/v1/cluster answered 401"):
        node.run("test", EKIDEN_API_KEY="wrong")


def test_every_query_of_the_dashboard_finds_series(node, query):
    (text,) = node.objects.of("ConfigMap")["dashboard"]["data"].values()
    dashboard = json.loads(text)
    variable = dashboard["templating"]["list"][-1]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    (job,) = (series["metric"][label] for series in query(metric))
    assert job == variable["current"]["value"]
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert targets
    for target in targets:
        found = query(target["expr"].replace("$job", job).replace("$__rate_interval", "1m"))
        assert found, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys()


def test_every_series_of_the_alerts_exists_and_none_fires(node, query):
    (group,) = node.objects.of("PrometheusRule")["alerts"]["spec"]["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\w+{[^}]*}", rule["expr"])
        assert len(selectors) == len(re.findall(r"\b(?:ekiden_\w+|up\b)", rule["expr"])) > 0
        assert [selector for selector in selectors if not query(selector)] == []
        assert query(rule["expr"]) == [], rule["alert"]


def test_each_role_gives_the_one_series_that_it_scales_on(node, query):
    scalers = node.objects.of("HorizontalPodAutoscaler")
    assert scalers.keys() == set(ROLES)
    for role, scaler in scalers.items():
        (metric,) = scaler["spec"]["metrics"]
        address = node.pods[role].address("http" if role == "router" else "metrics")
        assert len(query(f'{metric["pods"]["metric"]["name"]}{{instance="{address}"}}')) == 1


def test_text_is_served_over_ipv6_and_tls_without_prefill(helm, program, tiny, tmp_path):
    program("redis-server")
    objects = helm.render(
        model="/models/small",
        device="cpu",
        prefill={"replicas": 0},
        decode={"memory": "700Mi"},
        tls={"gateway": {"enabled": True}, "workers": {"enabled": True}},
    )
    with node_for(objects, ["::1"] * 4, tiny, tmp_path) as node:
        node.start("redis")
        node.start("router")
        await_probe(node, "router", "startup")
        router = node.pods["router"]
        assert router.passes("liveness"), "a router is not restarted for want of workers"
        assert not router.passes("readiness")
        with pytest.raises(CommandError, match="no decode worker is up"):
            node.run("test", WAIT_SECONDS="0")

        node.start("decode")
        await_probe(node, "decode", "readiness")
        await_probe(node, "router", "readiness")
        assert node.run_chart_test()[0]["usage"]["completion_tokens"] > 0
        router.process.terminate()
        assert router.process.wait(10) == 0, "SIGTERM reaches the router, and not a shell"


@pytest.mark.large
def test_one_pod_holds_both_roles_reports_on_each_and_drains(helm, program, tiny, tmp_path):
    program("redis-server")
    objects = helm.render(
        "-f", EXAMPLES["colocated"], model="/models/small", device="cpu", tp=1, decode={"replicas": 1},
        colocated={"memory": "700MiB"}, router={"handoff": "always"}, tls={"workers": {"enabled": True}},
    )  # fmt: skip
    with node_for(objects, (f"127.0.0.{number}" for number in range(2, 255)), tiny, tmp_path) as node:
        for component in objects.templates():
            node.start(component)
        await_probe(node, "colocated", "startup")
        await_probe(node, "router", "readiness")
        assert node.run_chart_test()[0]["usage"]["completion_tokens"] > 0
        pod = node.pods["colocated"]
        metrics = httpx.get(f"http://{pod.address('metrics')}/metrics").text
        assert re.findall(r'pool_usage_ratio{role="(\w+)"', metrics) == ["prefill", "decode"]
        assert re.search(r"^ekiden_worker_handoffs_total{.*} 4.0$", metrics, re.MULTILINE)  # Three are verify's.
        assert (pod.passes("readiness"), pod.passes("liveness")) == (True, True)

        (worker := psutil.Process(pod.process.pid).children()[0]).suspend()
        assert not pod.passes("liveness")
        worker.kill()
        wait_for(lambda: "starting it again" in node.log.read_text())
        assert pod.passes("liveness"), "the other worker serves on"
        pod.process.terminate()
        assert pod.process.wait(60) == 0
        assert "draining for up to 20 s" in node.log.read_text()
