"""NIXL's libfabric back end over its TCP provider, which is as near to EFA as a machine without one comes."""

import subprocess
import sys
from pathlib import Path

import pytest

from ekiden.core.errors import StartupError
from ekiden.core.network import NIXL_BACKEND_VARIABLE
from ekiden.kv_transfer import backend
from tests.checkpoints import random_prompt
from tests.servers import bits, bits_in_process, ekiden

PRIVATE, LOOPBACK = "10.1.0.1", "127.0.0.1"
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 0}


@pytest.fixture
def libraries(program, tmp_path):
    """What to preload for the plugin. It is linked to CUDA, so without that it gets libraries that find no GPU."""
    lib = Path(sys.prefix, "fabric/lib")  # Where .ci/run puts them.
    found = [program(lib / "libfabric.so.1"), program(lib / "libhwloc.so.15")]
    plugin = backend.WHEEL_LIBRARIES / "nixl/libplugin_LIBFABRIC.so"
    symbols = [
        line.split()[-1].partition("@")
        for line in subprocess.check_output(["nm", "-Du", plugin], text=True).splitlines()
    ]
    calls = [(name, version) for name, _, version in symbols if name.startswith("cu")]
    for version in {version for _, version in calls}:  # The runtime's version is its name, and the driver has none.
        soname = version or "libcuda.so.1"
        source = "".join(f"int {name}() {{ return 100; }}" for name, of in calls if of == version)  # "No device".
        flags = "-shared", "-fPIC", f"-Wl,-soname,{soname},--default-symver", "-xc", "-", "-o", tmp_path / soname
        subprocess.run([program("gcc"), *flags], input=source, text=True, check=True)
        found.append(tmp_path / soname)
    return ":".join(map(str, found))


@pytest.mark.large
def test_a_hand_off_keeps_its_bits_and_its_interface(machine, program, libraries, tiny, llm):
    machine.start([program("redis-server"), "--bind", LOOPBACK, "--save", ""])
    command = ekiden(
        "serve", tiny, "--device", "cpu", "--memory", "700MiB", "--redis", f"redis://{LOOPBACK}:6379",
        "--host", PRIVATE, "--anonymous", "--cluster-secret", "a", "--handoff", "always", "--nixl-backend", "libfabric",
    )  # fmt: skip
    machine.await_log(machine.start(["env", f"LD_PRELOAD={libraries}", *command]), "ready: HTTP")
    prompt = random_prompt(300, seed=0)
    body = GREEDY | {"prompt": prompt, "return_token_ids": True, "ignore_eos": True}
    reply, cluster = machine.python(f"""
import httpx, json
client = httpx.Client(base_url="http://{PRIVATE}:8000", timeout=120, trust_env=False)
print(json.dumps([client.post("/v1/completions", json={body!r}).json(), client.get("/v1/cluster").json()]))
""")
    (decode,) = (worker for worker in cluster["workers"] if worker["role"] == "decode")
    assert (decode["transport"], decode["handoffs"], decode["handoffs_failed"]) == ("nixl/libfabric", 1, 0)
    assert [bits(reply["choices"][0])] == bits_in_process(llm, prompt, **GREEDY)
    assert set(machine.listeners()) == {LOOPBACK, PRIVATE}


def test_a_plugin_that_cannot_load_is_refused_with_the_reason(monkeypatch, tmp_path):
    (tmp_path / "nixl").mkdir()
    (tmp_path / "nixl/libplugin_LIBFABRIC.so").touch()
    monkeypatch.setattr(backend, "WHEEL_LIBRARIES", tmp_path)
    monkeypatch.setattr(backend.os, "environ", {NIXL_BACKEND_VARIABLE: "libfabric"})
    with pytest.raises(StartupError, match=r"cannot load: .*file too short.*libfabric 1\.21"):
        backend.prepare()
