import json
import subprocess
import sys

import pytest
import typer.main
from typer.testing import CliRunner

from ekiden import EkidenError
from ekiden.cli.app import app
from tests.servers import free_port


def run(*arguments, **environment):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_every_flag_is_a_variable():
    for command in typer.main.get_command(app).commands.values():
        for flag in (parameter for parameter in command.params if parameter.opts[0].startswith("--")):
            assert flag.envvar == "EKIDEN_" + flag.opts[0][2:].upper().replace("-", "_")


def test_the_plan_is_what_the_cluster_reports(cluster, tiny):
    plan = json.loads(run("plan", tiny, "--device", "cpu", "--max-step-tokens", 100, "--json", EKIDEN_MEMORY="700MiB"))
    for worker in json.loads(run("status", "--port", cluster.port, "--json"))["workers"]:
        planned = plan.pop(worker["role"])
        assert all(
            planned[key] == worker[key] for key in ("weights_bytes", "reserve_bytes", "pool_bytes", "max_model_len")
        )
        assert planned["kv_tokens"] == worker["blocks"]["total"] * 64
        assert planned["pool_bytes"] == (planned["kv_tokens"] + 64) * planned["kv_bytes_per_token"]
        assert (planned["embedding_pool_bytes"], planned["max_requests"]) == (0, 64)
    assert plan == {}


def test_verify_needs_no_secret_beside_a_plain_serve(cluster):
    report = json.loads(run("verify", "--port", cluster.port, "--load", 1, "--prompt-tokens", 130, "--json"))
    assert (report["passed"], len(report["checks"]), len(report["links"])) == (True, 6, 2)


def test_plan_and_status_print_tables(cluster, tiny):
    assert "kv tokens" in run("plan", tiny, "--memory", "80GiB")
    assert cluster.workers("decode")[0]["id"] in run("status", "--port", cluster.port)


@pytest.mark.parametrize("command", ["status", "bench"])
def test_a_server_that_is_not_there_is_named(command):
    port = free_port()
    with pytest.raises(EkidenError, match=f"127.0.0.1:{port}"):
        run(command, "--port", port)


def test_status_pointed_at_the_grpc_port_says_so(cluster):
    with pytest.raises(EkidenError, match="no router answers"):
        run("status", "--port", cluster.grpc_port)


def test_bench_sends_shared_prefixes_at_a_rate_and_counts_goodput(cluster):
    def bench(*flags):
        sizes = "--requests", 6, "--prompt-tokens", 300, "--output-tokens", 4, "--vocab", 256
        return json.loads(run("bench", "single", "--port", cluster.port, "--json", *sizes, *flags))["single"]

    received = cluster.total("blocks_received")
    generous = bench("--shared-prefix", 192, "--max-ttft-ms", 1e6)
    assert cluster.total("blocks_received") - received == 5 + 5 * 2
    assert (
        generous["goodput_per_s"] == generous["requests_per_s"] == pytest.approx(generous["tokens_per_s"] / 4, abs=0.01)
    )
    assert bench("--rate", 50, "--max-ttft-ms", 0)["goodput_per_s"] == 0
    with pytest.raises(EkidenError, match=r"answered 400.*outside the vocabulary"):
        run("bench", "single", "--port", cluster.port)


def test_the_router_never_imports_torch(tiny):
    script = f"""
import sys
from ekiden.cli import app, child, services
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.tokenizer import Tokenizer
services.load_service("router")
Tokenizer(Checkpoint({str(tiny)!r})).encode_chat([{{"role": "user", "content": "Hello"}}], 99)
print({{"torch", "triton", "nixl"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
