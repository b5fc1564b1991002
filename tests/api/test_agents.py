"""Claude Code and Codex, as npm has them. .ci/install-harnesses installs both."""

import os
import socket
import subprocess

import pytest

from tests.scripted import call, write_scripted
from tests.servers import served

pytestmark = [pytest.mark.large, pytest.mark.timeout(600)]
# Only a shell that has run it can give the model the sum.
COMMAND, SUM, ANSWER = "expr 271000 + 828", "271828", "The shell has added them up."
HAS_TOOL = "'%s' in tools | default([], true) | map(attribute='function.name')"
SCRIPTS = {
    f"'{SUM}' in messages | selectattr('role', '==', 'tool') | map(attribute='content') | join": ANSWER,
    "messages | selectattr('role', '==', 'tool') | list": "The tool has not worked.",
    HAS_TOOL % "Bash": call("Bash", command=COMMAND, description="Adds two numbers, as the user has asked"),
    HAS_TOOL % "exec": call("exec", input=f"text((await tools.exec_command({{cmd: '{COMMAND}'}})).output)"),
    HAS_TOOL % "exec_command": call("exec_command", cmd=COMMAND, login=False),
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    # Claude Code's first max_tokens does not fit beside its prompt, so it has to ask again for less.
    with served(write_scripted(folder / "model", SCRIPTS, 2**17), folder, "--memory", "1200MiB") as cluster:
        yield cluster
        cluster.assert_idle()
        cluster.assert_no_fallback()
        assert "Traceback" not in cluster.log.read_text()


def run(command, home, **environment):
    with socket.socket() as closed:  # As its proxy, this refuses whatever else it would call.
        closed.bind(("127.0.0.1", 0))
        environment |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://127.0.0.1:{closed.getsockname()[1]}")
        environment |= {"NO_PROXY": "127.0.0.1", "HOME": str(home), "PATH": os.environ["PATH"]}
        done = subprocess.run(command, cwd=home, env=environment, input="", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr


def test_claude_code_runs_a_tool_and_its_next_conversation_hits_the_cache(scripted, program, tmp_path):
    settings = {"ANTHROPIC_BASE_URL": scripted.url, "ANTHROPIC_API_KEY": "none"}
    settings["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    computed = [scripted.total("prompt_tokens_computed")]
    for task in "Add the numbers.", "Please give me their sum.":
        run([program("claude"), "--print", task, "--allowedTools", "Bash(expr *)"], tmp_path, **settings)
        computed.append(scripted.total("prompt_tokens_computed"))
    assert computed[2] - computed[1] < (computed[1] - computed[0]) / 4
    assert scripted.metrics()("ekiden_errors_total", cause="invalid"), "no request was too long"


@pytest.mark.parametrize("own_provider", [False, True])
def test_codex_runs_a_tool(scripted, program, tmp_path, own_provider):
    settings = {"openai_base_url": f"{scripted.url}/v1"}
    if own_provider:
        provider = f'{{name="Ekiden", base_url="{scripted.url}/v1", env_key="CODEX_API_KEY"}}'
        model = scripted.http.get("/v1/models").json()["data"][0]["id"]
        settings = {"model_providers.ekiden": provider, "model_provider": "ekiden", "model": model}
    flags = [f"--config={name}={value}" for name, value in (settings | {"analytics.enabled": "false"}).items()]
    run([program("codex"), "exec", "--skip-git-repo-check", *flags, "Add the numbers."], tmp_path, CODEX_API_KEY="none")
