import subprocess

import pytest

from tests.checkpoints import random_prompt
from tests.servers import wait_for

PARTS = "prepare", "grammar", "encode", "queue", "prefill", "transfer"


@pytest.fixture
def growth(cluster):
    """Gives a function that reads the metrics again, as differences from now."""
    cluster.assert_idle()
    before = cluster.metrics()

    def read():
        after = cluster.metrics()
        return lambda name, **labels: after(f"ekiden_{name}", **labels) - before(f"ekiden_{name}", **labels)

    return read


def test_a_hand_off_and_a_cache_hit_are_counted_exactly(cluster, growth):
    for _ in range(2):
        cluster.complete(random_prompt(300, seed=0), max_tokens=10, cache_salt="metrics")
    grown, (decode,) = growth(), cluster.workers("decode")
    assert [grown(f"{kind}_tokens_total") for kind in ("prompt", "cached", "generated")] == [600, 256, 20]
    assert [grown(f"{name}_seconds_count") for name in ("ttft", "token_gap")] == [2, 18]
    assert [grown(f"worker_prefix_{kind}_tokens_total", role="decode") for kind in ("lookup", "hit")] == [598, 256]
    assert grown("worker_handoffs_total") == grown("worker_local_prefills_total", reason="short") == 1
    assert grown("worker_received_bytes_total") == 5 * decode["pool_bytes"] / (decode["blocks"]["total"] + 1)
    assert grown("worker_read_seconds_total") > 0

    parts = {part: grown("ttft_part_seconds_sum", part=part) for part in PARTS}
    assert {part for part, seconds in parts.items() if not seconds} == {"grammar", "encode"}
    assert sum(parts.values()) == pytest.approx(grown("ttft_seconds_sum"))
    assert parts["transfer"] == pytest.approx(grown("worker_handoff_seconds_total"))


def test_vllms_metrics_count_lengths_and_finish_reasons_under_the_models_name(cluster, tiny):
    before = cluster.metrics()
    cluster.complete(random_prompt(30), max_tokens=7, n=2)
    cluster.complete("a", stop_token_ids=[5], logit_bias={5: 100})
    after = cluster.metrics()

    def grown(name, **labels):
        return after(f"vllm:{name}", model_name=str(tiny), **labels) - before(f"vllm:{name}", **labels)

    assert [grown("request_success_total", finished_reason=reason) for reason in ("length", "stop")] == [2, 1]
    assert [grown(f"request_{kind}_tokens_sum") for kind in ("prompt", "generation")] == [31, 15]
    assert (grown("e2e_request_latency_seconds_count"), grown("e2e_request_latency_seconds_sum") > 0) == (2, True)
    assert grown("num_requests_waiting") == 0


def test_a_refusal_is_counted_by_its_cause(cluster, growth):
    assert cluster.http.post("/v1/completions", json={"prompt": "a", "model": "another"}).status_code == 404
    grown = growth()
    assert (grown("errors_total", cause="invalid"), grown("errors_total"), grown("requests_total")) == (1, 1, 0)


def test_the_gateways_gauges_follow_the_load(cluster):
    body = {"prompt": "a", "n": 70, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body):
        now = wait_for(lambda: (read := cluster.metrics())("vllm:num_requests_running") == 64 and read)
    assert (now("vllm:num_requests_waiting"), now("ekiden_sequences")) == (6, 70)
    assert 0 < now("vllm:kv_cache_usage_perc") == now("ekiden_worker_pool_usage_ratio", role="decode") < 1
    cluster.assert_idle()
    now = cluster.metrics()
    assert [now("ekiden_workers", role=role) for role in ("prefill", "decode", "encoder")] == [1, 1, 0]
    assert (
        now("vllm:kv_cache_usage_perc") == now("vllm:num_requests_running") == now("ekiden_worker_queued_tokens") == 0
    )


def test_promtool_objects_only_to_the_gateways_names(cluster, program):
    text = cluster.http.get("/metrics").text
    checked = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert {line.split(":")[0] for line in checked.stderr.splitlines()} == {"vllm"}
