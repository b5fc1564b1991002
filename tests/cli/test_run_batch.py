"""`run-batch` against real clusters."""

import signal
import subprocess

import psutil
import pytest

from ekiden import EkidenError
from tests.batches import command, completion, results, run_batch, write_batch
from tests.servers import free_port, is_running, wait_for

MESSAGES = [{"role": "user", "content": "Hello"}]


def test_every_generating_route_answers_as_it_does_over_http(cluster, tiny, tmp_path):
    fields = {"seed": 1, "max_tokens": 5, "return_token_ids": True, "ignore_eos": True}
    bodies = {
        "/v1/completions": {"prompt": "Grüße, 世界\u2028"} | fields,
        "/v1/chat/completions": {"messages": MESSAGES} | fields,
        "/v1/responses": {"input": MESSAGES} | fields,
        "/v1/messages": {"messages": MESSAGES} | fields,
    }
    lines = [
        {"custom_id": url, "method": "POST", "url": url, "body": body | {"stream": True}}
        for url, body in bodies.items()
    ]
    said = run_batch(write_batch(tmp_path, lines), tiny, "--url", f"{cluster.url}/v1/")
    assert "4 succeeded, 0 failed" in said
    assert [result["custom_id"] for result in results(tmp_path)] == list(bodies)
    for result in results(tmp_path):
        response, url = result["response"], result["custom_id"]
        assert (result["error"], response["status_code"]) == (None, 200)
        assert response["request_id"].startswith("req_")
        direct = cluster.http.post(url, json=bodies[url]).json()
        ours, theirs = (body.get("choices", [body])[0]["token_ids"] for body in (response["body"], direct))
        assert ours == theirs
        assert len(ours) == 5


def test_a_body_that_the_router_refuses_fails_alone(cluster, tmp_path):
    lines = [
        completion("hot", temperature=-1),
        completion("other", model="other"),
        completion("large", prompt="x" * 17 * 2**20),
        completion("late", deadline_seconds=1e-6),
        {"custom_id": "messages", "method": "POST", "url": "/v1/messages", "body": {"messages": 1}},
        completion("good"),
    ]
    assert "1 succeeded, 5 failed" in run_batch(write_batch(tmp_path, lines), "--url", cluster.url)
    assert [result["response"]["status_code"] for result in results(tmp_path)] == [400, 404, 413, 504, 400, 200]
    hot, other, _, _, messages, _ = results(tmp_path)
    assert hot["error"]["message"] == f"line 1: {hot['response']['body']['error']['message']}"
    assert other["error"]["code"] == "model_not_found"
    assert messages["error"]["message"].startswith("line 5: messages")


def test_a_wrong_model_or_address_is_named_and_no_line_fails(cluster, tmp_path):
    write_batch(tmp_path, [completion("a")])
    for arguments, problem in (
        (("other", "--url", cluster.url), "not other"),
        (("--model", "other", "--url", cluster.url), "not other"),
        (("--url", f"{cluster.url}/v2"), "lists no models"),
        (("--url", f"http://127.0.0.1:{cluster.grpc_port}"), "no router answers"),
        (("--url", f"http://127.0.0.1:{free_port()}"), "no router answers"),
    ):
        with pytest.raises(EkidenError, match=problem):
            run_batch(tmp_path, *arguments)
    assert results(tmp_path) == []


def test_killed_it_leaves_no_process_and_a_rerun_gives_the_same_results(cluster, tiny, tmp_path):
    bodies = [{"seed": seed, "max_tokens": 8, "return_token_ids": True, "ignore_eos": True} for seed in range(60)]
    write_batch(tmp_path, ["not JSON", *(completion(f"r{body['seed']}", **body) for body in bodies)])
    flags = "--device", "cpu", "--prefill", 0, "--memory=700MiB", tiny, "--concurrency", 1
    output = tmp_path / "out.jsonl"
    with subprocess.Popen(command(tmp_path, *flags)) as process:
        try:
            wait_for(
                lambda: process.poll() is not None or (output.exists() and output.read_text().count("\n") > 3), 180
            )
            children = psutil.Process(process.pid).children(recursive=True)
            with pytest.raises(EkidenError, match="another run-batch is writing"):
                run_batch(tmp_path, "--url", cluster.url)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert len(children) >= 3
    wait_for(lambda: not any(map(is_running, children)), 10)

    before = output.read_text()
    assert before.count("\n") < 61
    assert "60 succeeded, 1 failed" in run_batch(tmp_path, "--url", cluster.url)
    assert output.read_text().startswith(before)
    bad, *answered = results(tmp_path)
    assert bad["error"]["code"] == "invalid_json_line"
    for body, result in zip(bodies, answered, strict=True):
        assert result["response"]["body"]["choices"] == cluster.complete("Hello", **body)["choices"]


def test_a_cluster_that_cannot_start_says_why(tiny, tmp_path):
    write_batch(tmp_path, [completion("a")])
    ended = subprocess.run(command(tmp_path, tiny, "--dtype", "int3"), capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "int3" in ended.stderr
    assert "the cluster did not start" in ended.stderr
    assert results(tmp_path) == []


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((), "give a MODEL"),
        (("model", "--port=1"), "takes no --port"),
        (("model", "--redis", "redis://127.0.0.1:1"), "takes no --redis"),
        (("model", "--ssl_certfile", "a.pem"), "takes no --ssl_certfile"),
        (("--url", "http://127.0.0.1:1", "-cc.mode=3"), "--compilation_config.mode=3 cannot go with"),
        (("--retry_seconds=1", "--url", "localhost:1"), "--url must be"),
        (("--url", "localhost:1"), "--url must be"),
        (("--url", "http://127.0.0.1:port"), "--url must be"),
        (("--url", "http://127.0.0.1:1", "--tp", 2), "--tp cannot go with --url"),
    ],
)
def test_arguments_that_do_not_fit_are_named(tmp_path, arguments, problem):
    with pytest.raises(EkidenError, match=problem):
        run_batch(tmp_path, *arguments)


@pytest.mark.parametrize("key", ["redis", "api-key", "ssl-certfile", "tls-cert", "host"])
def test_a_config_file_cannot_open_the_private_cluster(tmp_path, monkeypatch, key):
    (path := tmp_path / "serve.yaml").write_text(f"model: m\n{key}: a\n")
    for arguments, variable in (["--config", path], ""), ([f"--config={path}"], "absent"), (["model"], path):
        monkeypatch.setenv("EKIDEN_CONFIG", str(variable))
        with pytest.raises(EkidenError, match=f"takes no {key} in"):
            run_batch(tmp_path, *arguments)
