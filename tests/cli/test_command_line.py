"""Command lines that were written for vLLM, and config files."""

import logging
import os
import re
from pathlib import Path

import pytest
import typer.main

from ekiden import StartupError
from ekiden.cli.app import app
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.vllm_names import TABLE, Expanded, Renamed, Unneeded, Unsupported, Variable
from tests.cli.test_commands import run

ROOT = typer.main.get_command(app)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "EKIDEN" not in name})


def context_of(line, command="serve"):
    return ROOT.commands[command].make_context(command, line.split(), parent=ROOT.context_class(ROOT))


def parse(line, command="serve"):
    """What the command would be called with."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context_of(line, command).params.items()
    }


@pytest.mark.parametrize(
    ("vllm", "ekiden"),
    [
        ("--tensor-parallel-size 2 --max-num-seqs 8", "--tp 2 --max-requests 8"),
        ("-tp=2 --max_num_batched_tokens=2K", "--tp 2 --max-step-tokens 2048"),
        ("--dtype half --max-model-len 32k", "--dtype float16 --max-model-len 32000"),
        ("--dtype float --max_model_len 32K", "--dtype float32 --max-model-len 32768"),
        ("--max-model-len 32.3k", "--max-model-len 32300"),
        ("--max-model-len -1 --enable-prefix-caching --no-enforce-eager", ""),
        ("--max-model-len auto --enforce-eager --no-enable-prefix-caching", "--eager --no-prefix-cache"),
        ("--kv-offloading-size 1.5 --language-model-only", "--host-cache 1.5GiB --encoder 0"),
        ('-sc {"method":"ngram","num_speculative_tokens":4,"prompt_lookup_max":3}', "--draft ngram --draft-tokens 4"),
        ('-sc {"num_speculative_tokens":2}', "--draft-tokens 2"),
        ('--speculative-config {"method":"eagle3","model":"org/head"}', "--draft org/head"),
        ('-sc {"method":"mtp","model":"org/gemma-4-assistant"}', "--draft org/gemma-4-assistant"),
        ("-sc.method qwen3_next_mtp --speculative-config.num-speculative-tokens 1", "--draft mtp --draft-tokens 1"),
        ("--spec-model org/small --spec-method draft_model --spec-tokens 2", "--draft org/small --draft-tokens 2"),
        ("--ssl-certfile a.crt --ssl-keyfile a.key", "--tls-cert a.crt --tls-key a.key"),
        ("--allowed-media-domains a.com b.com --api-key k1 k2", "--image-hosts a.com,b.com --api-key k1 --api-key k2"),
        ("--api-key -Xk3 --worker-use-ray --preemption-mode swap", "--api-key=-Xk3"),
        ("-pp 1 --data-parallel-size=1 --no-enable-lora --cpu-offload-gb 0 --hf-overrides {} -q awq", ""),
        ("--trust-remote-code --tool-call-parser hermes -O3 -cc.mode=3 --limit-mm-per-prompt.image 2 --seed -1", ""),
    ],
)
def test_vllms_flags_mean_ekidens(vllm, ekiden):
    assert parse(f"org/m {vllm}") == parse(f"{vllm} --model org/m") == parse(f"org/m {ekiden}")
    assert (parse(f"org/m {vllm}") == parse("org/m")) == (not ekiden)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("org/m --served-model-name a b org/c", ["a", "b", "org/c"]),
        ("--served-model-name a org/m", ["a"]),
        ("--served-model-name a b org/m --port 1", ["a", "b"]),
        ("--api-key k org/m --served-model-name a --served-model-name=b", ["a", "b"]),
        ("--served-model-name a b -- org/m", ["a", "b"]),
    ],
)
def test_model_is_told_from_a_flags_values(line, names):
    assert (parse(line)["model"], parse(line)["served_model_names"]) == ("org/m", names)


def test_variables_hold_whole_names_and_yield_to_flags():
    os.environ |= {"EKIDEN_SERVED_MODEL_NAME": "My model\r\nother", "EKIDEN_MODEL": "org/m", "EKIDEN_EAGER": "1"}
    assert (parse("")["served_model_names"], parse("")["eager"]) == (["My model", "other"], True)
    assert [parse("--api-key a b")[name] for name in ("model", "api_keys")] == ["org/m", ["a", "b"]]
    assert parse("--served-model-name a --served-model-name org/other")["model"] == "org/m"
    with pytest.raises(StartupError, match="MODEL cannot be told from the values of --api-key"):
        parse("--api-key a b/c")
    assert not parse("--no-enforce-eager --download-dir /models")["eager"]
    assert os.environ["HF_HUB_CACHE"] == "/models"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("m --enable-lora", "--enable-lora is not supported: there is no LoRA"),
        ("m -pp 2", "--pipeline-parallel-size 2 is not supported"),
        ("m --quantization fp8", "--quantization fp8 is not supported.*ekiden quantize"),
        ("m --speculative-config.method medusa", "must have the method ngram, mtp, eagle3 or draft_model"),
        ("m --speculative-config.method eagle3", "must name the drafter's model"),
        ("m --spec-method eagle3 --spec-tokens 3", "--spec-method eagle3 needs --spec-model"),
        ('m -sc {"method":"ngram"} -sc.num_speculative_tokens 2', "-sc is given both whole and by its keys"),
        ("m -sc {method:ngram}", "must be a JSON object"),
        ("m --enable-dbo", "--enable-dbo is not supported by `ekiden serve`. See"),
        ("m --max-num-seq 4", "Did you mean --max-num-seqs"),
        ("m --max-model-len 1.5K", "--max-model-len is '1.5K', and must be a count"),
        ("m --enforce-eager=perhaps", "must be true or false"),
        ("m -tp", "-tp needs a value"),
        ("m --api-key --enforce-eager", "--api-key needs a value"),
        ("m --served-model-name --port=9", "--served-model-name needs a value"),
        ("m --revision -tp 2", "--revision needs a value"),
        ("--api-key k m --served-model-name a b", "Put it first"),
        ("m --config absent.yaml", "absent.yaml cannot be read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, problem):
    with pytest.raises(StartupError, match=problem):
        parse(line)


def test_a_flag_without_effect_gets_a_log_line(caplog, monkeypatch):
    monkeypatch.setattr(plan := ROOT.commands["plan"], "callback", lambda **_: None)
    with caplog.at_level(logging.INFO, "ekiden"):
        plan.invoke(context_of("m --enable-auto-tool-choice -tp 2 --reasoning-parser qwen3", "plan"))
    assert [line.split()[0] for line in caplog.messages] == ["--enable-auto-tool-choice", "--reasoning-parser"]


def test_a_config_file_yields_to_the_command_line_and_serves_every_role(tmp_path):
    (config := tmp_path / "serve.yaml").write_text(
        "model: org/m\nrevision: 1.10\ntensor_parallel_size: 4\nenforce-eager: True\nenable-prefix-caching: no\n"
        "api-key: 0123\nserved-model-name: [a, b]\ncompilation-config: {mode: 3}\nredis: redis://r\n",
        "utf-8-sig",
        newline="\r\n",
    )
    same = "--revision 1.10 --no-prefix-cache --redis redis://r"
    assert parse(f"--config {config}") == parse(f"org/m {same} --tp 4 --eager --api-key 0123 --served-model-name a b")
    given = "other --tp 2 --api-key k --served-model-name c"
    assert parse(f"{given} --no-enforce-eager --config={config}") == parse(f"{given} {same}")
    os.environ["EKIDEN_CONFIG"] = str(config)
    assert (parse("", "decode")["tp"], parse("", "router")["api_keys"]) == (4, ["0123"])


@pytest.mark.parametrize(("role", "size"), [("prefill", 2), ("decode", 4)])
def test_a_worker_takes_its_own_roles_size_from_a_file_that_has_both(tiny, tmp_path, monkeypatch, role, size):
    (config := tmp_path / "serve.yaml").write_text("tp: 2\ndecode-tp: 4\ndevice: cpu\nmemory: 700MiB\n")
    started = []
    monkeypatch.setattr("ekiden.cli.app.load_service", lambda _: lambda options, _: started.append(options.plan))
    monkeypatch.setattr("ekiden.cli.flags.ModelSource.open", lambda *_: Checkpoint(str(tiny)))
    run(role, tiny, "--config", config, "--redis", "redis://127.0.0.1:1")
    assert [(plan.tp, plan.ranks.slices) for plan in started] == [(size, 4)]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("api-key:\n", "api-key in .* has no value"),
        ("port: 1\napi-key: a: secret\n", "not valid YAML, at line 2: mapping values are not allowed here$"),
        ("- tp\n", "must have lines such as"),
        ("tp: [1, 2]\n", "--tp takes a single value"),
        ("allowed-media-domains: [{a: b}]\n", "must be a list of hosts"),
        ("enable-lora: true\n", "enable-lora in .* is not supported"),
        ("prot: 1\n", "prot in .* is not supported"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, problem):
    (config := tmp_path / "serve.yaml").write_text(content)
    with pytest.raises(StartupError, match=problem):
        parse(f"m --config {config}")


def test_the_page_for_vllms_users_has_each_flag_of_the_table_in_its_section():
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    sections = {"Translated": (Expanded, Renamed, Variable), "Not needed": Unneeded, "Refused": Unsupported}
    for heading, kinds in sections.items():
        rows = re.findall(r"^\| (`--.*?) \|", page.split(f"### {heading}\n")[1].split("\n#")[0], re.MULTILINE)
        listed = {flag.replace("-", "_") for flag in re.findall(r"`--([\w-]+)", " ".join(rows))}
        assert listed == {name for name, row in TABLE.items() if isinstance(row, kinds)}
