"""Keys, secrets and TLS, with real processes."""

import ssl
import subprocess
from contextlib import ExitStack

import grpc
import httpx
import pytest
import redis

from ekiden.client import Client
from ekiden.core.access import WORKER_NAME, Access, Identity
from ekiden.protos.internal_pb2 import Empty
from ekiden.protos.internal_pb2_grpc import WorkerStub
from tests.certificates import write_certificates
from tests.servers import ByHand, ekiden, wait_for

KEY, SECRET, PRIVATE = "key-to-hide", "sécret to hide", "words to hide " * 10


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory, program):
    folder = tmp_path_factory.mktemp("guarded")
    tls = write_certificates(program("openssl"), folder / "tls")
    with ExitStack() as stack:
        cluster = ByHand(stack, folder, tiny, program("redis-server"))
        cluster.start_redis()
        gateway = "--api-key", f"{KEY}\n", "--tls-cert", tls / "tls.crt", "--tls-key", tls / "tls.key"
        cluster.start("router", *gateway, "--cluster-tls", tls, "--cluster-secret", SECRET)
        for role, secret in ("decode", f"{SECRET}\r\n"), ("prefill", SECRET), ("prefill", "another"):
            cluster.start(role, "--cluster-tls", tls, EKIDEN_CLUSTER_SECRET=secret)
        cluster.tls, trusted = tls, ssl.create_default_context(cafile=tls / "ca.crt")
        url, headers = f"https://localhost:{cluster.port}", {"Authorization": f"Bearer {KEY}"}
        cluster.http = stack.enter_context(httpx.Client(base_url=url, headers=headers, verify=trusted, timeout=60))
        wait_for(lambda: cluster.health() == 200 and "another --cluster-secret" in cluster.log.read_text(), 120)
        cluster.await_replacement({"id": "none"})
        yield cluster
        assert "hide" not in cluster.log.read_text()
        assert "Traceback" not in cluster.log.read_text()


def test_the_key_guards_every_route_but_probes_metrics_and_the_document(guarded):
    paths = guarded.http.get("/openapi.json", headers={"Authorization": ""}).json()["paths"]
    statuses = {
        path: guarded.http.request(method, path, headers={"Authorization": "Bearer words to hide"}).status_code
        for path, (method,) in paths.items()
    }
    assert {path for path, status in statuses.items() if status != 401} == {"/health", "/ready", "/live", "/metrics"}
    assert guarded.http.get("/v1/models", headers={"Authorization": "", "X-Api-Key": KEY}).status_code == 200


def test_both_gateways_serve_over_tls_and_no_log_holds_a_prompt(guarded, monkeypatch):
    wanted = guarded.complete(PRIVATE, seed=0)["choices"][0]["token_ids"]
    assert guarded.total("handoffs") == 1
    for structure in {"regex": f"({PRIVATE}"}, {"grammar": f"start: {PRIVATE}"}, {"grammar": f"root ::= '{PRIVATE}"}:
        assert (
            guarded.http.post("/v1/completions", json={"prompt": "a", "structured_outputs": structure}).status_code
            == 400
        )
    address, trusted = (
        f"localhost:{guarded.grpc_port}",
        grpc.ssl_channel_credentials((guarded.tls / "ca.crt").read_bytes()),
    )
    with Client(address, api_key=KEY, credentials=trusted) as client:
        assert client.generate(PRIVATE, seed=0, max_tokens=16, ignore_eos=True)[0].token_ids == wanted
    for options, code in ({"credentials": trusted}, "UNAUTHENTICATED"), ({"api_key": KEY}, "UNAVAILABLE"):
        with Client(address, **options) as client:
            for call in client.generate, client.tokenize, client.detokenize:
                with pytest.raises(grpc.RpcError, match=code):
                    call([1])
    monkeypatch.setenv("SSL_CERT_FILE", str(guarded.tls / "ca.crt"))
    assert b"decode-" in subprocess.check_output(ekiden("status", "--port", guarded.port, "--tls", "--api-key", KEY))


async def test_a_worker_wants_both_the_secret_and_a_certificate(guarded, program, tmp_path):
    async def answers(access):
        async with access.connect(address) as channel:
            try:
                return (await WorkerStub(channel).Describe(Empty(), timeout=10)).role
            except grpc.RpcError as error:
                return error.code().name

    with redis.Redis(port=guarded.redis_port, decode_responses=True) as client:
        (address,) = client.zrange("ekiden:workers:decode", 0, -1)
    identity = Identity.in_folder(guarded.tls)
    stranger = Identity.in_folder(write_certificates(program("openssl"), tmp_path))._replace(
        authority=identity.authority
    )
    assert await answers(Access(SECRET, identity)) == "decode"
    assert await answers(Access("", identity)) == await answers(Access("wrong", identity)) == "UNAUTHENTICATED"
    assert await answers(Access(SECRET)) == await answers(Access(SECRET, stranger)) == "UNAVAILABLE"
    anonymous, name = (
        grpc.ssl_channel_credentials(identity.authority.read_bytes()),
        ("grpc.ssl_target_name_override", WORKER_NAME),
    )
    with grpc.secure_channel(address, anonymous, [name]) as channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        WorkerStub(channel).Describe(Empty(), timeout=10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tls-cert", "missing"], "--tls-cert and --tls-key must give PEM files"),
        (["--tls-key", "key"], "--tls-key needs --tls-cert"),
        (["--cluster-tls", "."], "ca.crt"),
        (["--api-key", " "], "--api-key must be printable ASCII"),
    ],
)
def test_what_cannot_guard_is_refused_at_start(flags, message):
    done = subprocess.run(
        ekiden("serve", "model", "--port", 0, "--grpc-port", 0, *flags), capture_output=True, text=True, check=False
    )
    assert (done.returncode, message in done.stderr) == (1, True)
