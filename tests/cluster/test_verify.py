"""`ekiden verify` against real workers, in which the tests plant faults."""

import asyncio
import http.client
import json
import logging
import os
import time
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import cache

import httpx
import pytest
import torch

from ekiden.cli.verify import verify
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import EkidenError
from ekiden.decode_service.service import DecodeService
from ekiden.encoder_service.service import EncoderService
from ekiden.engine.engine import Engine
from ekiden.kv_transfer.transport import TransferError
from ekiden.prefill_service.service import PrefillService
from ekiden.router.gateways.auth import ApiKeys
from ekiden.router.verify import gate, probes
from ekiden.router.verify.gate import VerifyGate
from ekiden.router.verify.order import ROUTE, sign
from tests.in_one_loop import ACCESS, WEIGHTS, client_of, joined, listening, load_worker, until
from tests.plans import memory_for, plan_for

SMALL = {"prompt_tokens": 140, "load": 1}


@dataclass
class Cluster:
    router: object
    members: object
    port: int
    workers: list
    capsys: object

    async def verify(self, **flags):
        """Gives what the command prints, and the error with which it would exit."""
        flags = {"port": self.port, "cluster_secret": ACCESS.secret, "as_json": True} | SMALL | flags
        try:
            error = await asyncio.to_thread(verify, **flags)
        except EkidenError as raised:
            error = str(raised)
        printed = self.capsys.readouterr().out
        return json.loads(printed) if printed and flags["as_json"] else printed, error


def signed(order, age=0):
    challenge = f"{int(time.time()) - age}.{os.urandom(8).hex()}"
    return {"challenge": challenge, "order": order, "proof": sign(ACCESS.secret, challenge, order)}


def not_passed(report):
    return {check["path"]: check["outcome"] for check in report["checks"] if check["outcome"] != "same"}


@pytest.fixture(scope="module")
def engine(checkpoint):
    with ExitStack() as stack:

        @cache
        def load(name, samples, index, prefix_cache):
            settings = {"device": "cpu", "max_step_tokens": 100, "max_requests": 4, "prefix_cache": prefix_cache}
            memory = memory_for(checkpoint(name), 40, samples, **settings)
            plan = plan_for(checkpoint(name), samples, memory=memory, **settings)
            return stack.enter_context(closing(Engine(Checkpoint(str(checkpoint(name))), plan)))

        yield load


@pytest.fixture
def start(checkpoint, engine, capsys, monkeypatch):
    monkeypatch.setattr(probes, "ANSWER_TOKENS", 3)

    @asynccontextmanager
    async def started(name="qwen3", prefills=1, decodes=1, encoders=0, prefix_cache=True, before=lambda *_: None):
        model = Checkpoint(str(checkpoint(name)))
        workers = [
            service(model, engine(name, service is DecodeService, index, prefix_cache), WEIGHTS)
            for service, count in ((PrefillService, prefills), (DecodeService, decodes))
            for index in range(count)
        ]
        for _ in range(encoders):
            workers.append(encoder := load_worker(EncoderService, checkpoint(name)))
            encoder.fingerprint["weights"] = WEIGHTS
        before(*workers)
        async with joined(model, workers, always_hand_off=False) as (router, members), listening(router) as (port, _):
            await until(lambda: len(router.fleet.workers) == len(workers))
            yield Cluster(router, members, port, workers, capsys)
            await until(lambda: not any(worker.status().blocks["held"] for worker in workers))

    return started


def corrupt_reads(monkeypatch, target, source, when=lambda sequence: True):
    """Flip one bit of the first block of each transfer that `target` gets from `source`."""
    use, received, lenders = target.peers.use, target.loop.received, []

    def corrupting(sequence, *arguments):
        if lenders[-1] == source.id and when(sequence):
            block = target.engine.scheduler.kv_cache.missing_blocks(sequence)[1][0][0]
            target.engine.runner.storage.pools[0][block].view(torch.int32)[0] ^= 1 << 22
        received(sequence, *arguments)

    monkeypatch.setattr(target.peers, "use", lambda peer, address: lenders.append(peer) or use(peer, address))
    monkeypatch.setattr(target.loop, "received", corrupting)


def misread_prompts(monkeypatch, worker):
    add = worker.engine.scheduler.add

    def misread(sequence):
        sequence.tokens[0] ^= 1
        add(sequence)

    monkeypatch.setattr(worker.engine.scheduler, "add", misread)


async def test_every_path_is_taken_cold_and_cached_and_alone_and_under_load(start):
    async with start() as cluster:
        (prefill, decode), (report, error) = cluster.workers, await cluster.verify(load=2)
        computed, pulls = [f"local {decode.id}", f"hand-off {prefill.id} -> {decode.id}"], [
            f"pull {prefill.id} -> {decode.id}", f"pull {decode.id} -> {prefill.id}"
        ]  # fmt: skip
        expected = [(path, cache) for path in computed for cache in ("cold", "cached")] + [(p, "cached") for p in pulls]
        assert (error, report["passed"]) == (None, True)
        assert sorted(
            (c["path"], c["cache"], c["requests"], c["outcome"], c["detail"]) for c in report["checks"]
        ) == sorted((*case, requests, "same", "") for case in expected for requests in (1, 2))
        # The workers' own counts agree: three requests in each pair of checks.
        assert [worker.status().counts["pulls"] for worker in cluster.workers] == [3, 3]
        assert decode.status().counts["handoffs"] == 9
        rates = {(link["source"], link["target"]): link["bytes_per_second"] for link in report["links"]}
        assert set(rates) == {(prefill.id, decode.id), (decode.id, prefill.id)}
        assert min(rates.values()) > 0


async def test_recurrent_state_passes_with_slots_for_only_one_request(start):
    async with start("nemotron-h") as cluster:
        assert [worker.status().slots["total"] for worker in cluster.workers] == [2, 2]
        report, error = await cluster.verify(load=2)
        assert error is None
        assert [check["requests"] for check in report["checks"] if check["cache"] == "cached"] == [1] * 4


async def test_a_bit_that_one_link_flips_is_blamed_on_that_link_alone(start, monkeypatch):
    async with start(prefills=2, decodes=2) as cluster:
        _, prefill, _, decode = cluster.workers
        corrupt_reads(monkeypatch, decode, prefill)
        report, error = await cluster.verify()
        link = f"{prefill.id} -> {decode.id}"
        assert not_passed(report) == {f"hand-off {link}": "differs", f"pull {link}": "differs"}
        assert len({check["path"] for check in report["checks"]}) == 2 + 4 + 12
        assert f"other bits by hand-off {link}" in error
        assert error.endswith(f"all that differ or fail go through {decode.id} and {prefill.id}")


async def test_a_corrupt_pull_into_prefill_is_not_blamed_on_the_hand_off_that_shows_it(start, monkeypatch):
    async with start() as cluster:
        prefill, decode = cluster.workers
        corrupt_reads(monkeypatch, prefill, decode)
        printed, error = await cluster.verify(as_json=False)
        assert error == f"the cluster did not pass:\n  other bits by pull {decode.id} -> {prefill.id}"
        assert [line.split()[:2] for line in printed.splitlines() if f"as by local {decode.id}" in line] == [
            ["differs", "pull"]
        ]


async def test_a_fault_that_only_load_brings_out_is_found(start, monkeypatch):
    async with start(prefix_cache=False) as cluster:
        prefill, decode = cluster.workers
        corrupt_reads(monkeypatch, decode, prefill, lambda _: len(decode.engine.scheduler.sequences) > 1)
        report, _ = await cluster.verify(load=2)
        assert [(c["path"].split()[0], c["cache"], c["requests"], c["outcome"]) for c in report["checks"]] == [
            ("local", "cold", 1, "same"),
            ("hand-off", "cold", 1, "same"),
            ("local", "cold", 2, "same"),
            ("hand-off", "cold", 2, "differs"),
        ]


async def test_a_worker_that_computes_other_bits_is_outvoted_and_a_tie_names_both(start, monkeypatch):
    async with start(prefills=0, decodes=3, prefix_cache=False) as cluster:
        sound, _, faulty = cluster.workers
        misread_prompts(monkeypatch, faulty)
        report, _ = await cluster.verify()
        assert (not_passed(report), report["ties"]) == ({f"local {faulty.id}": "differs"}, [])
        report, error = await cluster.verify(workers=[sound.id, faulty.id])
        assert {*not_passed(report), *report["ties"]} == {f"local {sound.id}", f"local {faulty.id}"}
        assert "no answer has a majority" in error


async def test_no_fallback_passes_for_a_path(start, monkeypatch):
    def unreachable(peer, address):
        raise TransferError("it is unreachable")

    async with start() as cluster:
        prefill, decode = cluster.workers
        monkeypatch.setattr(decode.peers, "use", unreachable)
        report, error = await cluster.verify()
        assert not_passed(report) == {
            f"hand-off {prefill.id} -> {decode.id}": "failed",
            f"pull {prefill.id} -> {decode.id}": "failed",  # Its answer was right, as decode computed the prefix.
            f"pull {decode.id} -> {prefill.id}": "skipped",
        }
        assert f"a failure of pull {prefill.id} -> {decode.id}" in error


async def test_decode_workers_that_do_not_pair_must_still_agree(start, monkeypatch):
    def give_other_numerics(*decodes):
        decodes[-1].fingerprint["numerics"] = "odd"

    async with start(prefills=0, decodes=3, prefix_cache=False, before=give_other_numerics) as cluster:
        assert (await cluster.verify())[1] is None
        misread_prompts(monkeypatch, odd := cluster.workers[-1])
        report, _ = await cluster.verify()
        assert not_passed(report) == {f"local {odd.id}": "differs"}
        assert "does not pair: numerics is odd there" in report["checks"][-1]["detail"]


async def test_a_prefill_worker_that_pairs_with_no_decode_worker_fails(start):
    async with start(
        prefix_cache=False, before=lambda prefill, _: prefill.fingerprint.update(numerics="odd")
    ) as cluster:
        report, _ = await cluster.verify()
        (check,) = (check for check in report["checks"] if check["outcome"] == "failed")
        assert f"no decode worker uses {cluster.workers[0].id}: numerics is odd there" in check["detail"]


async def test_each_encoder_feeds_each_worker_and_a_corrupt_one_is_named(start, monkeypatch):
    async with start("qwen3-vl", encoders=2, prefix_cache=False) as cluster:
        prefill, decode, _, encoder = cluster.workers
        pull = prefill.embeddings._pull

        async def corrupting(chunk, targets, trace):
            await pull(chunk, targets, trace)
            if chunk[0].image.encoder == encoder.id:
                prefill.engine.runner.embeddings.pools[0].view(torch.int32)[targets[0], 0] ^= 1 << 22

        monkeypatch.setattr(prefill.embeddings, "_pull", corrupting)
        report, _ = await cluster.verify()
        assert not_passed(report) == {f"image {encoder.id} -> {prefill.id}": "differs"}
        assert sorted((c["path"], c["cache"]) for c in report["checks"] if c["path"].startswith("image")) == sorted(
            (f"image {source.id} -> {target.id}", cache)
            for source in cluster.workers[2:]
            for target in (prefill, decode)
            for cache in ("cold", "cached")
        )


async def test_it_keeps_to_the_workers_that_are_named(start):
    async with start(decodes=2) as cluster:
        prefill, decode, _ = cluster.workers
        printed, error = await cluster.verify(workers=[decode.id], as_json=False)
        assert error is None
        assert printed.splitlines()[-1].startswith("The same bits in all 2 checks of 1 path,")
        assert [bool(worker.status().local_prefills["verify"]) for worker in cluster.workers] == [False, True, False]
        assert "one must be a decode worker" in (await cluster.verify(workers=[prefill.id]))[1]
        assert "decode-0 is not up" in (await cluster.verify(workers=["decode-0"]))[1]


async def test_a_stuck_path_times_out_and_holds_nothing(start, monkeypatch):
    async with start(prefix_cache=False) as cluster:
        prefill, _ = cluster.workers
        monkeypatch.setattr(prefill, "_offer_blocks", lambda *_: asyncio.Event().wait())
        report, _ = await cluster.verify(timeout=1)
        (check,) = (check for check in report["checks"] if prefill.id in check["workers"])
        assert (check["outcome"], check["detail"]) == ("failed", "no answer within 1 s")


async def test_it_yields_to_clients_and_ends_with_its_command(start, monkeypatch):
    async with start(prefix_cache=False) as cluster, httpx.AsyncClient(timeout=None) as client:
        prefill, decode = cluster.workers
        monkeypatch.setattr(prefill, "_offer_blocks", lambda *_: asyncio.Event().wait())
        url, order = f"http://127.0.0.1:{cluster.port}", signed(json.dumps(SMALL))
        async with client.stream("POST", url + ROUTE, json=order):
            await until(lambda: prefill.engine.scheduler.sequences)
            assert [worker.engine.scheduler.sequences[0].priority for worker in cluster.workers] == [2**31 - 1] * 2
            assert (await client.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1})).is_success
        await until(lambda: not (prefill.engine.scheduler.sequences or decode.engine.scheduler.sequences))
        assert (await cluster.verify(workers=[decode.id]))[1] is None


async def test_it_stops_when_a_worker_dies(start, monkeypatch):
    async with start(prefills=0, decodes=2) as cluster:
        arrived = asyncio.Queue()
        for decode in cluster.workers:
            monkeypatch.setattr(
                decode, "_serve", lambda *_, own=decode: arrived.put_nowait(own) or asyncio.Event().wait()
            )
        verifying = asyncio.create_task(cluster.verify())
        dying = await arrived.get()
        assert "already verifying" in (await cluster.verify())[1]
        cluster.router.fleet.decodes[dying.id].abandon()
        report, error = await verifying
        assert report["stopped"] == f"{dying.id} died during local {dying.id}"
        assert report["stopped"] in error
        assert arrived.empty()


async def test_only_the_secret_admits_and_it_is_never_sent(start, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "ekiden")
    async with start(prefills=0) as cluster, client_of(cluster.router) as client:
        cluster.router.api_keys, sent = ApiKeys(["key"]), []
        monkeypatch.setattr("http.client.HTTPConnection.send", recording(sent))
        assert "401" in (await cluster.verify())[1]
        assert "needs the cluster's secret" in (await cluster.verify(api_key="key", cluster_secret=None))[1]
        assert "403: only a holder" in (await cluster.verify(api_key="key", cluster_secret="key"))[1]
        assert not cluster.workers[0].status().local_prefills["verify"]
        assert (await cluster.verify(api_key="key"))[1] is None
        for hidden in ACCESS.secret, ACCESS.sign("calls"):
            assert hidden not in b"".join(sent).decode() + caplog.text

        async def post(**body):
            reply = await client.post(ROUTE, json=body, headers={"x-api-key": "key"})
            return reply.status_code, reply.json()["error"]["message"]

        assert (await post(**json.loads(sent[-1])))[0] == 403  # It was used.
        assert (await post(**signed("{}") | {"order": '{"load": 64}'}))[0] == 403
        assert (await post(**signed("{}", age=10 * gate.CHALLENGE_SECONDS)))[0] == 403
        assert await post(**signed('{"load": 65}')) == (400, "order.load: must be from 1 to 64")
        assert (await post(order="{}"))[0] == 400
        assert (await post(**signed(" " * 2**16)))[0] == 413


def recording(sent):
    send = http.client.HTTPConnection.send
    return lambda connection, data: sent.append(data) or send(connection, data)


async def test_a_router_without_a_secret_admits_only_its_own_user(start, monkeypatch):
    async with start(prefills=0) as cluster:
        cluster.router.verify_gate = VerifyGate("")
        async with cluster.router.verify_gate.sharing_key():
            assert (await cluster.verify(cluster_secret=None))[1] is None
            monkeypatch.setattr(gate.os, "geteuid", lambda: os.getuid() + 1)
            assert "only its own user" in (await cluster.verify(cluster_secret=None))[1]
