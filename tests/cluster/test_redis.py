"""Services started by hand, which find each other in a real Redis."""

import asyncio
import json
import os
import signal
import time
from contextlib import ExitStack, closing, suppress

import pytest
import redis

from ekiden.core.access import Access
from ekiden.core.membership import RedisMembership, follow, open_membership
from ekiden.router.placement.shared import SharedPlacements
from tests.certificates import write_certificates
from tests.checkpoints import random_prompt, write_checkpoint
from tests.in_one_loop import until
from tests.servers import ByHand, bits, bits_in_process, free_port, wait_for

FIELDS = {"seed": 0, "logprobs": 0}


@pytest.fixture
def by_hand(tiny, tmp_path, program):
    with ExitStack() as stack:
        cluster = ByHand(stack, tmp_path, tiny, program("redis-server"))
        yield cluster
        assert "Traceback" not in cluster.log.read_text()


def test_services_start_in_any_order_and_outlive_redis_and_each_other(by_hand, llm):
    def ask():
        prompt = random_prompt(100)
        assert list(map(bits, by_hand.complete(prompt, **FIELDS)["choices"])) == bits_in_process(llm, prompt, **FIELDS)
        (decode,) = by_hand.workers("decode")
        return decode["handoffs"], decode["local_prefill_reasons"]["no_prefill_worker"]

    decode = by_hand.start("decode")
    by_hand.start("router")
    wait_for(lambda: by_hand.health() == 503 and "is ready on cpu" in by_hand.log.read_text())
    assert by_hand.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    wait_for(lambda: by_hand.log.read_text().count("so the known workers are kept") == 2)
    server = by_hand.start_redis()
    wait_for(lambda: by_hand.health() == 200)
    assert ask() == (0, 1)

    port = free_port()
    prefill = by_hand.start("prefill", "--port", port)
    by_hand.await_replacement({"id": "none"})
    assert ask() == (1, 1)

    server.kill()
    server.wait()
    assert ask() == (2, 1)
    wait_for(lambda: by_hand.log.read_text().count("so the known workers are kept") == 2 + 3)
    by_hand.start_redis()
    wait_for(lambda: by_hand.log.read_text().count("Redis is back") == 2 + 3)
    wait_for(lambda: by_hand.registered("prefill") == by_hand.registered("decode") == 1)

    (first_life,) = by_hand.workers("prefill")
    os.kill(prefill.pid, signal.SIGSTOP)
    assert ask() == (2, 2), "a frozen prefill worker is taken out"
    prefill.kill()
    prefill.wait()
    by_hand.start("prefill", "--port", port)
    by_hand.await_replacement(first_life)
    assert ask() == (3, 2), "a restart on the same port is a new peer"
    by_hand.assert_idle()

    decode.terminate()
    assert decode.wait() == 0
    assert "leaked" not in by_hand.log.read_text()
    assert by_hand.registered("decode") == 0
    wait_for(lambda: by_hand.health() == 503)


def test_redis_over_tls_idle_links_and_a_router_that_drains(by_hand, llm, program, tmp_path):
    tls = write_certificates(program("openssl"), tmp_path / "tls")
    files = "--tls-cert-file", tls / "tls.crt", "--tls-key-file", tls / "tls.key", "--tls-auth-clients", "no"
    by_hand.start_redis("--port", 0, "--tls-port", by_hand.redis_port, *files, "--requirepass", "open sesame")
    by_hand.redis_url = f"rediss://:open%20sesame@127.0.0.1:{by_hand.redis_port}?ssl_ca_certs={tls / 'ca.crt'}"
    router = by_hand.start("router")
    by_hand.start("decode")
    wait_for(lambda: by_hand.health() == 200)
    time.sleep(10)  # With its default settings, gRPC would hang up after three pings on an idle stream.
    assert "is gone" not in by_hand.log.read_text()

    fields = FIELDS | {"max_tokens": 400, "ignore_eos": True}
    body = fields | {"prompt": "a", "stream": True, "return_token_ids": True}
    with by_hand.http.stream("POST", "/v1/completions", json=body) as reply:
        router.terminate()
        *chunks, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
    tokens = [token for chunk in chunks for token in json.loads(chunk)["choices"][0]["token_ids"]]
    assert (tokens, last) == (bits_in_process(llm, "a", **fields)[0][0], "[DONE]")
    assert router.wait(20) == 0
    assert "sesame" not in by_hand.log.read_text()


def test_only_like_pairs_with_like(by_hand, checkpoint, tmp_path):
    write_checkpoint("qwen3", tmp_path / "retrained", seed=1)
    by_hand.start_redis()
    by_hand.start("router")
    by_hand.start("decode")
    by_hand.start("prefill", "--dtype", "bfloat16", "--max-model-len", 64)
    by_hand.start("prefill", model=tmp_path / "retrained")
    by_hand.start("decode", model=checkpoint("llama"))
    wait_for(
        lambda: by_hand.health() == 200 and len(by_hand.links()) == 2 and "another config" in by_hand.log.read_text(),
        120,
    )
    dtype, weights = sorted(link["refusal"] for link in by_hand.links())
    assert dtype.startswith("dtype is bfloat16 there and float32 here")
    assert weights.startswith("weights is ")
    by_hand.complete(random_prompt(100))  # A refused worker's short context does not count.
    (decode,) = by_hand.workers("decode")
    assert (decode["handoffs"], decode["local_prefill_reasons"]["no_prefill_worker"]) == (0, 1)


@pytest.mark.parametrize("task", ["follow", "share"])
async def test_talking_to_redis_can_be_cancelled_at_any_moment(by_hand, task):
    by_hand.start_redis()
    membership = RedisMembership(by_hand.redis_url, Access())
    async with membership.register("decode", "nowhere"):
        while not await membership.addresses("decode"):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    for turns in range(60):
        work = follow(membership, "prefill", None) if task == "follow" else SharedPlacements().run(membership, None)
        running = asyncio.create_task(work)
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=5)
        assert running.cancelled()


async def test_a_subscription_that_dies_without_a_word_is_made_again(by_hand, monkeypatch):
    monkeypatch.setattr("ekiden.router.placement.shared._RETRY_SECONDS", 0.05)
    by_hand.start_redis()
    connections, heard = [], []

    async def forward(source, target):
        while data := await source.read(2**16):
            target.write(data)

    async def relay(reader, writer):
        connections.append(writer)
        upstream, back = await asyncio.open_connection("127.0.0.1", by_hand.redis_port)
        with closing(writer), closing(back), suppress(OSError):
            await asyncio.gather(forward(reader, back), forward(upstream, writer))

    def has_heard(worker):
        teller.tell(worker, 1)
        return worker in heard

    async with await asyncio.start_server(relay, "127.0.0.1") as proxy:
        teller, proxied = SharedPlacements(), f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        tasks = [
            asyncio.create_task(one.run(RedisMembership(url, Access()), lambda worker, _: heard.append(worker)))
            for one, url in ((teller, by_hand.redis_url), (SharedPlacements(), proxied))
        ]
        await until(lambda: has_heard("before"))
        connections[-1].write = lambda data: None
        await until(lambda: has_heard("after"))
        for task in tasks:
            task.cancel()
        for connection in connections:
            connection.close()


async def test_after_a_failover_behind_one_address_workers_register_with_the_new_primary(program, tmp_path):
    async def forward(reader, writer):
        async def pipe(source, target):
            with closing(target), suppress(ConnectionError):
                while data := await source.read(65536):
                    target.write(data)

        answers, questions = await asyncio.open_connection("127.0.0.1", primary.redis_port)
        await asyncio.gather(pipe(reader, questions), pipe(answers, writer))

    with ExitStack() as stack:
        old, new = (ByHand(stack, tmp_path, None, program("redis-server")) for _ in range(2))
        for server in old, new:
            server.start_redis()
        primary, proxy = old, await asyncio.start_server(forward, "127.0.0.1", 0)
        stack.callback(proxy.close)
        await until(lambda: old.log.read_text().count("Ready to accept") == 2)
        membership = open_membership(f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", Access())
        async with membership.register("decode", "127.0.0.1:1"):
            await until(lambda: old.registered("decode"))
            primary = new
            with redis.Redis("127.0.0.1", old.redis_port) as demoted:
                demoted.replicaof("127.0.0.1", new.redis_port)
            await until(lambda: new.registered("decode"))
