"""Whoever lacks the cluster secret can neither join as a rank nor register as a worker."""

import asyncio
import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
import redis
from torch import distributed

from ekiden.core.access import Access
from ekiden.core.membership import RedisMembership
from ekiden.parallel.handshake import Acceptor, WrongSecretError, connect
from ekiden.parallel.store import host_store, join_store
from tests.servers import ByHand

HOST = "127.0.0.1"


def test_only_the_secret_is_admitted_and_a_silent_caller_delays_nobody():
    admitted = queue.SimpleQueue()
    with closing(Acceptor(socket.create_server((HOST, 0)), "sécret", admitted.put)) as acceptor:
        with socket.create_connection((HOST, acceptor.port)):
            with pytest.raises(WrongSecretError):
                connect(HOST, acceptor.port, "guess")
            with connect(HOST, acceptor.port, "sécret") as rank, admitted.get(timeout=5) as leader:
                rank.sendall(b"a")
                assert (leader.recv(1), admitted.empty()) == (b"a", True)
        port = acceptor.port
    with pytest.raises(ConnectionRefusedError):
        connect(HOST, port, "sécret")


def test_a_rank_neither_trusts_a_false_leader_nor_tells_it_the_secret():
    heard = []

    def pretend():
        with listener.accept()[0] as rank:
            rank.sendall(bytes(32))
            heard.append(rank.recv(64, socket.MSG_WAITALL))
            rank.sendall(heard[-1][32:])  # Its own proof.

    with socket.create_server((HOST, 0)) as listener, ThreadPoolExecutor() as threads:
        for _ in range(2):
            threads.submit(pretend)
            with pytest.raises(WrongSecretError):
                connect(*listener.getsockname(), "secret")
    assert heard[0][32:] != heard[1][32:]
    assert b"secret" not in b"".join(heard)


def test_the_store_is_reached_only_through_its_tunnel():
    store, tunnel = host_store(HOST, "secret")
    with closing(tunnel):
        store.set("key", "value")
        assert join_store(HOST, tunnel.port, "secret").get("key") == b"value"
        with pytest.raises(distributed.DistError):
            distributed.TCPStore(HOST, tunnel.port, timeout=timedelta(seconds=0.2))


async def test_an_entry_in_redis_counts_only_with_a_fresh_signature(program, tmp_path, caplog):
    async def await_listed(count):
        async with asyncio.timeout(20):
            while len(await everyone.addresses("decode")) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    with ExitStack() as stack:
        cluster = ByHand(stack, tmp_path, None, program("redis-server"))
        cluster.start_redis()
        ours, theirs, everyone = (RedisMembership(cluster.redis_url, Access(secret)) for secret in ("a", "b", ""))
        client = stack.enter_context(redis.Redis(HOST, cluster.redis_port))
        async with ours.register("decode", "ours:1"), theirs.register("decode", "theirs:1"):
            await await_listed(2)
            forged = {"bare:1": None, "copied:1": client.get("ekiden:signatures:decode:ours:1"), "bytes:1": b"9\xff"}
            forged["old:1"] = ours._signature("decode", "old:1", int(time.time()) - 60)
            for address, signature in forged.items():
                client.zadd("ekiden:workers:decode", {address: time.time() + 600})
                if signature:
                    client.set(f"ekiden:signatures:decode:{address}", signature)
            assert [await ours.addresses("decode") for _ in range(2)] == [["ours:1"]] * 2
    assert caplog.text.count("another --cluster-secret") == 5
