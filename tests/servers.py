"""Real Ekiden processes for tests."""

import os
import random
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from ekiden import SamplingParams

FALLBACKS = (
    "matmul_fallbacks", "handoffs_failed", "embedding_pulls_failed", "pulls_failed", "pulls_evicted", "pulls_too_slow"
)  # fmt: skip
HAND_OFF = {"EKIDEN_HANDOFF": "always"}  # Or workers that share a device would hand off only images.
# Below those that the kernel hands out, which another process could be given meanwhile. None comes twice in a run.
_PORTS = cycle(random.SystemRandom().sample(range(10_000, 32_768), 20_000))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as probe:
            return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)
    return result


def ekiden(*arguments):
    return [sys.executable, "-m", "ekiden", *map(str, arguments)]


@contextmanager
def started(command, log, **environment):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
    try:
        yield process
    except BaseException:
        print(log.read_text())
        raise
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


def is_running(process: psutil.Process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Cluster:
    """A router, as its clients see it."""

    def __init__(self):
        self.port, self.grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.flags = "--port", self.port, "--grpc-port", self.grpc_port
        self.http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(max_connections=None))

    def health(self):
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def workers(self, role=None):
        workers = self.http.get("/v1/cluster").raise_for_status().json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def total(self, figure):
        return sum(worker.get(figure, 0) for worker in self.workers())

    def metrics(self):
        """Gives a function that adds up the samples with a name and labels, as they are now."""
        time.sleep(0.25)  # The router keeps what its workers said for a moment.
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples]

        def total(name, **labels):
            values = [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]
            assert values, f"there is no {name} with {labels}"
            return sum(values)

        total.names = {sample.name for sample in samples}
        return total

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | fields
        reply = self.http.post("/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def chat(self, *messages, **fields):
        body = {"messages": messages, "return_token_ids": True, "ignore_eos": True, "logprobs": True} | fields
        reply = self.http.post("/v1/chat/completions", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def await_replacement(self, dead, workers=2):
        wait_for(lambda: len(now := self.workers()) == workers and dead["id"] not in str(now))

    def assert_idle(self):
        wait_for(lambda: not any(w["blocks"]["held"] or w["running"] or w["waiting"] for w in self.workers()), 15)
        assert not self.total("embedding_pages_held")
        wait_for(lambda: not any(worker.get("host_blocks", {}).get("held") for worker in self.workers()), 15)
        assert not any(worker["slots"]["held"] for worker in self.workers() if "slots" in worker)
        for worker in self.workers():
            assert worker["blocks"]["free"] + worker["blocks"]["cached"] == worker["blocks"]["total"]

    def assert_no_fallback(self, but=None):
        fired = {name: count for name in FALLBACKS if name != but and (count := self.total(name))}
        assert not fired, fired
        for worker in self.workers("decode"):
            reasons = {reason for reason, count in worker["local_prefill_reasons"].items() if count}
            assert reasons <= {"short", "cheaper", "verify"}


class ByHand(Cluster):
    """Services that are started one by one, and meet in a real Redis."""

    def __init__(self, stack, folder, model, redis_server):
        super().__init__()
        self._stack, self._folder, self._model, self._redis_server = stack, folder, model, redis_server
        self.redis_port = free_port()
        self.redis_url = f"redis://127.0.0.1:{self.redis_port}"
        self.log = folder / "all.log"

    def start_redis(self, *more):
        options = "--port", self.redis_port, "--bind", "127.0.0.1", "--save", "", "--dir", self._folder, *more
        return self._stack.enter_context(started([self._redis_server, *map(str, options)], self.log))

    def start(self, role, *flags, model=None, **environment):
        own = self.flags if role == "router" else ("--device", "cpu", "--memory", "700MiB")
        command = ekiden(role, model or self._model, *own, *flags)
        environment = {"EKIDEN_REDIS": self.redis_url} | HAND_OFF | environment
        return self._stack.enter_context(started(command, self.log, **environment))

    def links(self):
        return [link for worker in self.workers("decode") for link in worker["links"]]

    def registered(self, role):
        with redis.Redis("127.0.0.1", self.redis_port) as client:
            return client.zcard(f"ekiden:workers:{role}")


@contextmanager
def served(model, folder, *flags, device="cpu", **environment):
    cluster = Cluster()
    cluster.log = folder / "serve.log"
    with (
        started(
            ekiden("serve", model, "--device", device, *cluster.flags, *flags), cluster.log, **HAND_OFF | environment
        ) as process,
        cluster.http,
    ):
        wait_for(lambda: cluster.health() == 200 or process.poll() is not None, 180)
        assert process.poll() is None
        cluster.process = process
        yield cluster


def bits(choice):
    if "message" in choice:
        return choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def bits_in_process(llm, prompt, **fields):
    """What `bits` gives for each choice of the same request, from `LLM.generate`."""
    (result,) = llm.generate([prompt], SamplingParams(**{"ignore_eos": True} | fields), progress=False)
    return bits_of(result)


def bits_of(result):
    return [(output.token_ids, [entry.logprob for entry in output.logprobs]) for output in result.outputs]
