import asyncio
import secrets

import pytest

from ekiden.cli.worker_layout import lay_out
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.decode_service.service import DecodeService
from ekiden.scheduler.sequence import Sequence
from ekiden.worker import process
from ekiden.worker.options import WorkerOptions


class ExitedError(Exception):
    pass


async def test_a_failed_step_ends_the_worker_and_the_log_says_why(tiny, monkeypatch, caplog):
    def fail(_):
        raise RuntimeError("an illegal memory access")

    def exit_(status):
        raise ExitedError(status)

    checkpoint, address = Checkpoint(str(tiny)), f"unix-abstract:ekiden-test-{secrets.token_hex(8)}"
    ((_, plan, _),) = lay_out(checkpoint, EngineSettings("cpu", memory="700MiB", max_step_tokens=100), ["decode"])
    options = WorkerOptions(checkpoint, plan, {"prefill": [], "decode": [address]}, socket_address=address)
    worker = DecodeService.load(options)
    monkeypatch.setattr(worker.engine.runner, "launch", fail)
    monkeypatch.setattr(process.os, "_exit", exit_)
    with worker.loop.hold(Sequence([1, 2, 3], 3, None)), pytest.raises(ExitedError, match="1"):
        async with asyncio.timeout(20):
            await process._serve_and_exit(worker, options, lambda: None)
    worker.engine.close()
    assert "an illegal memory access" in caplog.text
