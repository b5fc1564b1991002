import json
import subprocess
from contextlib import ExitStack

from ekiden.cli import doctor
from tests.servers import ByHand, ekiden, wait_for


def test_it_measures_a_transfer_and_says_how_to_mend_a_wrong_password(program, tmp_path):
    with ExitStack() as stack:
        cluster = ByHand(stack, tmp_path, None, program("redis-server"))
        cluster.start_redis("--requirepass", "sesame")
        wait_for(lambda: doctor.check_redis(cluster.redis_url.replace("//", "//:sesame@")).state == "ok")
        command = ekiden("doctor", "--json", "--redis", cluster.redis_url.replace("//", "//:hidden@"))
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    *findings, transports, transfer = json.loads(done.stdout)
    (failure,) = (finding for finding in findings if finding["state"] == "failed")
    assert (done.returncode, failure["subject"], "PASSWORD" in failure["remedy"]) == (1, "Redis", True)
    assert "hidden" not in done.stdout + done.stderr
    assert {"cma", "sysv", "posix", "tcp", "cuda_ipc"} & set(transports["found"].split(", "))
    assert (transfer["state"], float(transfer["found"].split()[0]) > 0) == ("ok", True)


def test_a_transfer_that_cannot_work_names_the_variables(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "no_such_transport")
    (finding,) = doctor.check_transfer("cpu", "cpu")
    assert (finding.state, "UCX_TLS" in finding.remedy) == ("failed", True)
