import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import psutil
import pytest

from ekiden.core.checkpoint import TOKENIZER_FILES
from ekiden.protos.inference_pb2 import GenerateRequest
from ekiden.protos.inference_pb2_grpc import InferenceStub
from tests.checkpoints import random_prompt
from tests.servers import Cluster, ekiden, is_running, served, wait_for


def refusal(model, *flags, **environment):
    """The one message with which `serve` ends. No process may be left behind."""
    command, children = ekiden("serve", model, "--device", "cpu", *Cluster().flags, *flags), set()
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        with suppress(psutil.NoSuchProcess):
            wait_for(lambda: children.update(process.children()) or not is_running(process))
        output = process.stderr.read()
    assert process.wait() == 1
    assert not any(map(is_running, children))
    assert "Traceback" not in output
    (message,) = (line for line in output.splitlines() if line.startswith("ekiden: "))
    return message


@contextmanager
def hub_that_answers(status, code):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(404, "RepoNotFound", "Check the name"), (403, "GatedRepo", "is gated: accept its terms")],
)
def test_a_model_that_the_hub_refuses(status, code, message):
    with hub_that_answers(status, code) as environment:
        assert message in refusal("someone/model", **environment)


def test_a_missing_folder(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "missing")


def test_an_unsupported_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "'bert'. Ekiden supports" in refusal(tmp_path, "--prefill", 0)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert f"already in use. Change {flag} " in refusal(tiny, flag, taken.getsockname()[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "100MiB", "--prefill", 0], "Raise --memory"),
        (["--memory", "0.9"], "Lower --memory"),
        (["--redis", "localhost:6379"], "--redis must be a URL"),
        (["--redis", "redis://127.0.0.1?colour=red"], "--redis must be a URL"),
    ],
)
def test_flags_that_cannot_work(tiny, flags, message):
    assert message in refusal(tiny, *flags)


def test_a_child_that_cannot_start_ends_them_all(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "tokenizer.json").unlink()
    assert "lacks the file tokenizer.json" in refusal(model)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_decode_alone_behind_an_api_key_and_no_process_outlives_serve(tiny, tmp_path, number):
    with served(tiny, tmp_path, "--memory", "700MiB", "--prefill", 0, "--api-key", "sesame") as cluster:
        for method, route in (
            ("GET", "models"),
            ("GET", "cluster"),
            ("POST", "completions"),
            ("POST", "chat/completions"),
        ):
            assert (
                cluster.http.request(method, f"/v1/{route}", headers={"Authorization": "Bearer x"}).status_code == 401
            )
        with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
            generate, request = InferenceStub(channel).Generate, GenerateRequest(prompt="a", sampling={"max_tokens": 1})
            assert generate(request).code() == grpc.StatusCode.UNAUTHENTICATED
            assert list(generate(request, metadata=[("authorization", "Bearer sesame")]))
        cluster.http.headers["Authorization"] = "Bearer sesame"
        cluster.complete(random_prompt(100))
        (worker,) = cluster.workers()
        assert worker["local_prefill_reasons"] == {
            "short": 1,
            "no_prefill_worker": 1,
            "handoffs_failed": 0,
            "alone": 0,
            "cheaper": 0,
            "slow_link": 0,
        }

        children = psutil.Process(cluster.process.pid).children(recursive=True)
        assert len(children) == 2
        cluster.process.send_signal(number)
        assert cluster.process.wait() == (0 if number == signal.SIGINT else -number)
        wait_for(lambda: not any(map(is_running, children)), 10)
        assert "Traceback" not in cluster.log.read_text()


def test_nohup_is_respected_and_a_stop_ends_unfinished_requests_with_an_error(tiny, tmp_path):
    hang_up = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with (
        served(tiny, tmp_path, "--memory", "700MiB", "--prefill", 0, "--drain-seconds", 3) as cluster,
        grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel,
    ):
        signal.signal(signal.SIGHUP, hang_up)
        cluster.process.send_signal(signal.SIGHUP)
        endless = {"max_tokens": 2000, "ignore_eos": True, "n": 16}
        call = InferenceStub(channel).Generate(GenerateRequest(prompt="a", sampling=endless))
        next(call)
        with cluster.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True} | endless) as reply:
            os.kill(cluster.workers()[0]["pid"], signal.SIGSTOP)  # So that they cannot finish in time.
            cluster.process.terminate()
            assert "the router is shutting down" in reply.read().decode().splitlines()[-2]
        with pytest.raises(grpc.RpcError, match="the router is shutting down"):
            list(call)
        assert cluster.process.wait() == 0
        assert "Traceback" not in cluster.log.read_text()


def test_a_file_that_cannot_be_downloaded_is_not_taken_for_absent(tiny, tmp_path):
    repository = tmp_path / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    shutil.copytree(tiny, repository / "snapshots" / ("a" * 40), ignore=shutil.ignore_patterns("*.safetensors"))
    for name in TOKENIZER_FILES:  # The cache knows which of these the model lacks.
        if not (tiny / name).exists():
            (absent := repository / ".no_exist" / ("a" * 40) / name).parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
    with hub_that_answers(401, "Unauthorized") as environment:
        assert "for its model.safetensors the hub" in refusal(
            "someone/model", "--prefill", 0, HF_HUB_CACHE=str(tmp_path), **environment
        )
