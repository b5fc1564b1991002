"""What would be open to strangers is refused, before the model is even looked for."""

import json

import pytest
from typer.testing import CliRunner

from ekiden import StartupError
from ekiden.cli import app as commands

REDIS = "--redis", "redis://127.0.0.1:1"
PORTS = "--port", 0, "--grpc-port", 0
MISSING = "/no/such/model"


def run(*arguments, **environment):
    return CliRunner().invoke(commands.app, list(map(str, arguments)), env=environment, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _leave_this_process_alone(monkeypatch):
    monkeypatch.setattr("ekiden.cli.flags.start_logging", lambda name: None)
    monkeypatch.setattr(commands.signal, "signal", lambda *_: None)
    for name in "EKIDEN_LOG_FORMAT", "EKIDEN_LOG_LEVEL":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(name, "")


@pytest.fixture
def router_options(tiny, monkeypatch):
    def parse(*flags, **environment):
        seen = []
        monkeypatch.setattr(commands, "load_service", lambda role: lambda options, on_ready: seen.append(options))
        run("router", tiny, *REDIS, *PORTS, *flags, **environment)
        return seen[0]

    return parse


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["serve", *PORTS], "--api-key, or --anonymous"),
        (["router", *REDIS, *PORTS, "--cluster-secret", "s"], "--api-key, or --anonymous"),
        (["serve", *REDIS, *PORTS, "--anonymous"], "--cluster-secret"),
        (["serve", *REDIS, *PORTS, "--api-key", "k"], "--cluster-secret"),
        *(([role, *REDIS], "--cluster-secret") for role in ("prefill", "decode", "encoder")),
    ],
)
def test_nothing_listens_beyond_loopback_unguarded(command, advice, host):
    environment = {} if command[0] in ("serve", "router") else {"EKIDEN_ANONYMOUS": "1"}
    with pytest.raises(StartupError, match=advice):
        run(*command, MISSING, "--host", host, **environment)


@pytest.mark.parametrize("index", [0, 1])
def test_ranks_meet_beyond_loopback_only_with_a_secret(index):
    spread = "--tp", 2, "--tp-hosts", 2, "--tp-leader", "host0.invalid:29500", "--tp-host-index", index
    with pytest.raises(StartupError, match=r"--tp-leader.*--cluster-secret"):
        run("decode", MISSING, *REDIS, *spread)


@pytest.mark.parametrize("blank", ["", " ", "\r\n"])
@pytest.mark.parametrize("name", ["api-key", "cluster-secret"])
def test_an_empty_key_or_secret_is_an_error(name, blank):
    variable = f"EKIDEN_{name.upper().replace('-', '_')}"
    for flags, environment in ([f"--{name}", blank], {}), ([], {variable: blank}):
        with pytest.raises(StartupError, match=f"--{name}.*empty"):
            run("router", MISSING, *REDIS, *PORTS, *flags, **environment)


@pytest.mark.parametrize("variable", ["EKIDEN_TLS_CERT", "EKIDEN_CLUSTER_TLS"])
def test_an_empty_variable_does_not_turn_tls_off(variable):
    with pytest.raises(StartupError, match=f"{variable} is empty"):
        run("router", MISSING, *REDIS, *PORTS, **{variable: ""})


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("key\n", ["key"]),
        ("\ufeff key\r\n", ["key"]),
        ("correct horse, battery", ["correct horse, battery"]),
        ("first\r\n\r\nsecond key\r\n", ["first", "second key"]),
    ],
)
def test_keys_are_one_to_a_line(router_options, text, keys):
    assert list(router_options(EKIDEN_API_KEY=text).api_keys) == keys
    assert list(router_options("--api-key", text, "--api-key", "b", EKIDEN_API_KEY="unused").api_keys) == [*keys, "b"]


def test_a_saved_secret_is_the_typed_one(router_options):
    assert router_options(EKIDEN_CLUSTER_SECRET="\ufeffa sécret\r\n").access.secret == "a sécret"


def test_quantize_writes_fp8_unless_told_otherwise(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "start_logging", lambda name: None)
    assert run("quantize", tiny, tmp_path / "out").exit_code == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config["format"] == "float-quantized"
