"""Workers pair when they need to, and again after a link broke. A slow link is no dead one."""

import asyncio
import gc
import socket
import time
from contextlib import suppress

import grpc
import psutil
import pytest

from ekiden.core import rpc
from ekiden.kv_transfer import link
from ekiden.kv_transfer.transport import Connection
from tests.checkpoints import random_prompt
from tests.in_one_loop import until

PROMPT = random_prompt(600, seed=0)


def counts(pair):
    status = pair.decode.status()
    return status.counts["handoffs"], status.counts["handoffs_failed"], status.local_prefills["slow_link"]


def ucx_sockets():
    """gRPC uses Unix sockets here."""
    return [one for one in psutil.Process().net_connections("tcp") if one.status == psutil.CONN_ESTABLISHED]


async def test_no_pair_connects_or_reads_before_a_request_needs_it(paired):
    async with paired() as pair:
        assert not any(worker.status().links or worker.transport.reader for worker in (pair.prefill, pair.decode))
        await pair.ask(PROMPT)
        assert [one.peer for one in pair.decode.status().links] == [pair.prefill.id]
        assert not pair.prefill.status().links
        assert pair.decode.status().counts["received_bytes"] == 10 * pair.decode.transport.block_bytes[0]


async def test_pairing_again_with_a_living_peer_leaves_no_connection_behind(paired):
    async with paired() as pair:
        expected, sizes = await pair.ask(PROMPT), []
        for _ in range(6):
            (old := pair.decode.peers.links[pair.prefill.id]).broken = "by the test"
            assert await pair.ask(PROMPT) == expected
            await until(lambda: not old.connection.agent)
            await asyncio.sleep(0.1)
            gc.collect()
            sizes.append((len(ucx_sockets()), psutil.Process().num_threads()))
        assert all(later <= first for first, later in zip(sizes[0], sizes[-1], strict=True)), sizes
        assert counts(pair) == (7, 0, 0)


async def test_nor_does_a_closed_channel_whose_call_is_still_referred_to(monkeypatch):
    def connections():
        return {one.fd for one in psutil.Process().net_connections("tcp") if port in (*one.laddr, *one.raddr)}

    monkeypatch.setattr(rpc, "_IDLE_SECONDS", 0.5)
    server, port = rpc.make_server("127.0.0.1:0")
    await server.start()
    listening = connections()
    async with rpc.open_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/unknown/method")(b"")
        assert await call.code() is grpc.StatusCode.UNIMPLEMENTED
    await until(lambda: connections() == listening)
    await server.stop(None)


async def test_after_ucx_has_lost_its_connection_the_pair_connects_again(paired, engines, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self,cuda_copy" if engines[0].plan.shapes.on_gpu else "tcp,self")
    before = {one.fd for one in ucx_sockets()}
    async with paired() as pair:
        expected = await pair.ask(PROMPT)
        for one in (one for one in ucx_sockets() if one.fd not in before):
            with suppress(OSError), socket.fromfd(one.fd, one.family, one.type) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        assert [await pair.ask(PROMPT) for _ in range(3)] == [expected] * 3
        assert counts(pair) == (4, 1, 0)


class SlowRead:
    def __init__(self, read, seconds):
        self._read, self.started, self._due = read, read.started, read.started + seconds

    @property
    def ended(self):
        return self._read.ended and time.monotonic() > self._due

    async def wait(self):
        await asyncio.sleep(self._due - time.monotonic())
        await self._read.wait()


@pytest.mark.parametrize(("always_hand_off", "expected_counts"), [(True, (2, 0, 0)), (False, (1, 0, 1))])
async def test_a_slow_link_gives_a_slow_answer_or_a_local_prefill(
    paired, monkeypatch, always_hand_off, expected_counts
):
    def read_slowly(connection, piece):
        size = piece.part[1] if piece.part else len(piece.sources) * block_bytes
        return SlowRead(read(connection, piece), size / block_bytes * 0.4)

    for name, value in {
        "STALL_SECONDS": 0.3,
        "_SLOW_SECONDS": 0.1,
        "_QUICK_SECONDS": 0.01,
        "_LEAST_PIECE": 2**10,
    }.items():
        monkeypatch.setattr(link, name, value)
    async with paired(always_hand_off) as pair:
        read, block_bytes = Connection.read, pair.decode.transport.block_bytes[0]
        monkeypatch.setattr(pair.router.fleet.placement, "_local_tokens", lambda *_: 0)
        expected = await pair.ask(PROMPT)
        pair.decode.peers.links[pair.prefill.id]._meters[0].piece_bytes = block_bytes // 3
        monkeypatch.setattr(Connection, "read", read_slowly)  # One block takes longer than a stall.
        assert await pair.ask(PROMPT) == expected
        assert counts(pair) == expected_counts
