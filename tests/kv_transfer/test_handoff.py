import asyncio
import time

import grpc
import pytest
import torch

from ekiden.kv_transfer import handoff, lease
from ekiden.kv_transfer.transport import Connection, TransferError
from ekiden.protos.internal_pb2 import Commands, LeaseEvent, LeaseMessage, Submit
from tests.checkpoints import random_prompt
from tests.in_one_loop import until

PROMPT, OTHER = random_prompt(300, seed=0), random_prompt(310, seed=1)


class LateRead:
    """A real read that starts only when the test says so, like one that is stuck in the network."""

    def __init__(self, start):
        self._start, self._read = start, None
        self.started = time.monotonic()

    def let_go(self):
        self._read = self._start()

    @property
    def ended(self):
        return bool(self._read) and self._read.ended

    async def wait(self):
        while not self.ended:  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def ask_with_a_late_read(pair):
    read, late = Connection.read, []

    def read_late(connection, piece):
        patch.undo()
        late.append(LateRead(lambda: read(connection, piece)))
        return late[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "read", read_late)
        asking = asyncio.create_task(pair.ask(PROMPT))
        await until(lambda: late)
    return asking, late[0]


def counts(pair):
    figures = pair.decode.status().counts
    return figures["handoffs"], figures["handoffs_failed"]


async def test_blocks_are_read_while_prefill_computes_the_next_chunk(paired, monkeypatch):
    async with paired() as pair:
        launch, read, reads = pair.prefill.engine.runner.launch, Connection.read, []
        monkeypatch.setattr(Connection, "read", lambda own, piece: reads.append(len(piece.sources)) or read(own, piece))

        def launch_after_a_read(step):
            while step.chunks[0][1] > 0 and not reads:
                time.sleep(0.002)
            return launch(step)

        monkeypatch.setattr(pair.prefill.engine.runner, "launch", launch_after_a_read)
        await pair.ask(PROMPT)
        assert reads[0] == 1, "the first chunk of 100 tokens makes one block final"
        assert sum(reads) == 5


@pytest.mark.parametrize("stage", ["queued", "zeroing", "prefilling", "decoding"])
async def test_a_cancel_at_any_stage_frees_every_block_and_changes_no_other_answer(paired, hold_up, stage):
    async with paired() as pair:
        expected = await pair.ask(OTHER)
        scheduler = pair.decode.engine.scheduler
        gate = hold_up((pair.decode if stage == "zeroing" else pair.prefill).engine.runner, "launch")
        if stage == "decoding":
            gate.set()
        asking = [asyncio.create_task(pair.ask(PROMPT, 400)) for _ in range(3 if stage == "queued" else 1)]
        reached = {
            "queued": lambda: scheduler.waiting and len(scheduler.receiving) == 2,
            "zeroing": lambda: pair.held(pair.prefill),
            "prefilling": lambda: pair.held(pair.prefill),
            "decoding": lambda: scheduler.running and len(scheduler.running[0].tokens) > 310,
        }
        await until(reached[stage])
        for task in asking:
            task.cancel()
        next_request = asyncio.create_task(pair.ask(OTHER))
        await asyncio.sleep(0.1)
        gate.set()
        assert await next_request == expected


async def test_cancelled_mid_read_the_blocks_stay_held_until_the_read_ends(paired):
    async with paired() as pair:
        expected = await pair.ask(OTHER, 70)
        asking, late = await ask_with_a_late_read(pair)
        asking.cancel()
        await until(lambda: not pair.held(pair.prefill))
        assert await pair.ask(OTHER, 70) == expected
        await until(lambda: pair.held(pair.decode) == 5)
        again = asyncio.create_task(pair.ask(OTHER, 70))
        await until(lambda: pair.decode.engine.scheduler.running)
        late.let_go()
        assert await again == expected


async def test_a_lease_that_ends_mid_read_is_not_trusted(paired, monkeypatch):
    async with paired() as pair:
        expected = await pair.ask(PROMPT)
        with monkeypatch.context() as silent_holder:
            silent_holder.setattr(lease, "LEASE_SECONDS", 0.5)
            silent_holder.setattr(lease, "_HEARTBEATS_PER_LEASE", 0.01)
            asking, late = await ask_with_a_late_read(pair)
            await until(lambda: not pair.held(pair.prefill))
        pool = pair.prefill.engine.scheduler.kv_cache.groups[0].pool
        pool.release(pool.allocate(pool.available))  # As if other prompts had reused every source block.
        pair.prefill.engine.runner.storage.pools[0][1:] = 0x3F
        late.let_go()
        assert await asking == expected
        assert counts(pair) == (2, 1)


async def test_signs_of_life_keep_a_lease_through_a_long_prefill(paired, hold_up, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    async with paired() as pair:
        gate = hold_up(pair.prefill.engine.runner, "launch")
        asking = asyncio.create_task(pair.ask(PROMPT))
        await asyncio.sleep(1.5)
        gate.set()
        await asking
        assert counts(pair) == (1, 0)


async def test_a_stalled_read_fails_over_into_fresh_blocks(paired, monkeypatch):
    monkeypatch.setattr("ekiden.kv_transfer.link.STALL_SECONDS", 0.5)
    async with paired() as pair:
        expected = await pair.ask(PROMPT)
        asking, late = await ask_with_a_late_read(pair)
        assert await asking == expected
        await until(lambda: pair.held(pair.decode) == 5)
        assert counts(pair) == (2, 1)
        late.let_go()


async def test_a_read_that_never_ends_ends_the_worker(paired, monkeypatch):
    async with paired() as pair:
        asking, late = await ask_with_a_late_read(pair)
        exits = []
        monkeypatch.setattr(handoff, "GIVE_UP_SECONDS", 0)
        monkeypatch.setattr(handoff.os, "_exit", lambda status: exits.append(status) or late.let_go())
        asking.cancel()
        await until(lambda: exits)
        assert exits[0] == 1


@pytest.mark.parametrize("side", ["prefill", "decode"])
async def test_no_read_starts_before_the_source_is_written_and_the_target_is_zeroed(paired, monkeypatch, side):
    async with paired() as pair:
        expected = await pair.ask(PROMPT)
        for _ in range(3):  # So that no block holds the right bytes by chance.
            await pair.ask(OTHER)
        storage = getattr(pair, side).engine.runner.storage
        zero = storage.zero

        def zero_late(blocks, group):
            """On a GPU the host goes on, and the stream waits."""
            torch.cuda._sleep(5 * 10**8) if storage.pools[0].is_cuda else time.sleep(0.3)
            zero(blocks, group)

        monkeypatch.setattr(storage, "zero", lambda blocks, group: blocks and zero_late(blocks, group))
        assert await pair.ask(PROMPT) == expected
        assert counts(pair) == (5, 0)


async def test_a_lease_meant_for_an_earlier_process_at_the_address_is_refused(paired):
    async with paired() as pair:
        await pair.ask(PROMPT)
        stub = pair.decode.peers.links[pair.prefill.id].stub
        with pytest.raises(grpc.aio.AioRpcError, match="not prefill-earlier"):
            await stub.Lease(iter([LeaseMessage(open=LeaseMessage.Open(lender="prefill-earlier"))])).read()


async def test_a_peer_with_another_nixl_back_end_is_refused_by_that_name(paired, monkeypatch):
    monkeypatch.setattr("ekiden.worker.lender.with_backend", lambda terms: {**terms, "NIXL backend": "libfabric"})
    async with paired() as pair:
        await pair.ask(PROMPT)
        (link,) = pair.decode.status().links
        assert link.refusal == "NIXL backend is libfabric there and ucx here"


async def test_a_router_that_lags_gets_the_steps_it_missed_in_one_message(paired):
    async with paired() as pair:
        (link,) = pair.router.fleet.decodes.values()
        expected, sizes, dispatch = await pair.ask(PROMPT), [], link._dispatch

        def dispatch_and_lag(outputs):
            if not sizes:
                link._has_commands.set = lambda: None  # Holds back the acknowledgement.
            sizes.append(len(outputs.tokens))
            dispatch(outputs)

        link._dispatch = dispatch_and_lag
        asking = asyncio.create_task(pair.ask(PROMPT))
        await until(lambda: sizes and not pair.held(pair.decode))
        del link._has_commands.set
        link._has_commands.set()
        assert await asking == expected
        assert len(sizes) == 2


async def test_a_lender_that_fails_in_the_middle_of_its_first_offer_says_so(paired, monkeypatch):
    async with paired() as pair:
        expected = await pair.ask(PROMPT)

        async def fail_while_offering(sequence, offered, offer):
            monkeypatch.undo()
            offering = asyncio.ensure_future(offer(LeaseEvent(blocks=[1])))
            await asyncio.sleep(0)
            offering.cancel()
            raise TransferError("an image is lost")

        monkeypatch.setattr(pair.prefill, "_offer_blocks", fail_while_offering)
        async with asyncio.timeout(5):
            assert await pair.ask(PROMPT) == expected
        assert counts(pair) == (2, 1)


async def test_a_decode_call_that_fails_in_the_middle_of_its_first_report_says_so(paired, monkeypatch):
    async with paired() as pair:

        async def fail_while_reporting(submit, sequence, outbox):
            outbox.end(submit.id, "length")
            await asyncio.sleep(0)
            raise RuntimeError("a fault")

        monkeypatch.setattr(pair.decode, "_admit", fail_while_reporting)
        (link,) = pair.router.fleet.decodes.values()
        call = link._decode.Generate()
        await call.write(Commands(submits=[Submit(tokens=bytes(4), prompt_length=1)]))
        assert (await call.read()).ends
        with pytest.raises(grpc.aio.AioRpcError, match="UNKNOWN"):
            async with asyncio.timeout(5):
                await call.read()
