"""By default a router that is told to stop lets its streams finish."""

import os
import signal
import subprocess
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.servers import served, wait_for

LONG = {"prompt": "a", "stream": True, "max_tokens": 300, "ignore_eos": True}


@contextmanager
def stopped_during_a_stream(model, folder):
    """Gives the cluster, the reply, and the pid of its worker, which is frozen."""
    with served(model, folder, "--memory", "700MiB", "--prefill", 0) as cluster:
        pid = cluster.workers()[0]["pid"]
        with cluster.http.stream("POST", "/v1/completions", json=LONG) as reply:
            os.kill(pid, signal.SIGSTOP)
            cluster.process.terminate()
            wait_for(lambda: "draining" in cluster.log.read_text())
            yield cluster, reply, pid
        assert cluster.process.wait(20) == 0
        assert "Traceback" not in cluster.log.read_text()


def test_a_stream_outlasts_sigterm(tiny, tmp_path):
    with stopped_during_a_stream(tiny, tmp_path) as (cluster, reply, worker):
        with pytest.raises(subprocess.TimeoutExpired):
            cluster.process.wait(4)
        os.kill(worker, signal.SIGCONT)
        text = reply.read().decode()
        assert ('"finish_reason":"length"' in text, text.split()[-1]) == (True, "[DONE]")


def test_a_second_signal_ends_it_with_a_true_error(tiny, tmp_path):
    with stopped_during_a_stream(tiny, tmp_path) as (cluster, reply, _):
        cluster.process.send_signal(signal.SIGINT)
        assert "the router is shutting down" in reply.read().decode()


def test_a_watcher_of_the_health_does_not_hold_an_idle_router(tiny, tmp_path):
    with (
        served(tiny, tmp_path, "--memory", "700MiB", "--prefill", 0, "--drain-seconds", 600) as cluster,
        grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel,
    ):
        next(watching := health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()))
        cluster.process.terminate()
        assert cluster.process.wait(30) == 0
        watching.cancel()
