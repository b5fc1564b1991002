"""A worker that is a group of processes."""

import socket
import threading
from contextlib import closing
from datetime import timedelta

import psutil
import pytest
import torch

from ekiden import LLM, EkidenError, SamplingParams, StartupError
from ekiden.cli.tp_hosts import parse_topology
from ekiden.cli.worker_layout import lay_out
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.engine import plan as planning
from ekiden.engine.devices import Memory
from ekiden.engine.tp_leader import TpTopology
from ekiden.parallel import channel
from ekiden.parallel.followers import RankError, TpFollowers
from ekiden.parallel.ranks import Ranks
from ekiden.parallel.store import host_store
from tests.checkpoints import assert_float32_agrees, random_prompt
from tests.plans import plan_for

PROMPTS = [random_prompt(length, seed=0) for length in (1, 65, 130)]


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("llama", 2),
        ("llama3-tied", 2),
        ("glm", 2),
        ("nemotron-h-biased", 2),
        *(
            pytest.param(*case, marks=pytest.mark.large)
            for case in [
                ("mixtral", 4),
                ("qwen3.5-moe", 2),
                ("gpt-oss", 2),
                ("minimax-m2", 4),
                ("gemma4-moe", 2),
                ("kimi-k3", 2),
            ]
        ),
    ],
)
def test_biases_a_tied_head_and_fewer_kv_heads_than_ranks(checkpoint, name, tp):
    assert_float32_agrees(checkpoint(name), PROMPTS, "cpu", tp=tp)


def test_a_rank_has_only_its_shard_and_its_own_heads_cache(checkpoint):
    whole, half, quarter = (plan_for(checkpoint("qwen3-moe"), device="cpu", tp=tp).budget for tp in (1, 2, 4))
    assert 0.5 < half.weights_bytes / whole.weights_bytes < 0.52
    assert [model.layout.bytes_per_token for model in (whole, half, quarter)] == [1536, 768, 768]


@pytest.mark.parametrize(
    ("name", "tp", "cause"),
    [("qwen3", 3, "count of heads of 4"), ("qwen2-sharded", 7, "MLP width of 200"), ("qwen3", 0, "at least 1")],
)
def test_a_size_that_does_not_divide_is_refused(checkpoint, name, tp, cause):
    with pytest.raises(StartupError, match=f"--tp is {tp}, .*{cause}"):
        LLM(checkpoint(name), device="cpu", tp=tp)


@pytest.mark.parametrize(("gpus", "firsts"), [(2, [0, 0, 0]), (5, [0, 2, 0]), (8, [0, 2, 4])])
def test_workers_take_runs_of_gpus(tiny, monkeypatch, gpus, firsts):
    monkeypatch.setattr(planning, "device_memory", lambda device: Memory(78 * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    placed = lay_out(Checkpoint(str(tiny)), EngineSettings("cuda", tp=2), ["prefill", "decode", "decode"])
    assert [plan.device.index for _, plan, _ in placed] == firsts


def test_where_hosts_meet():
    assert parse_topology(4, 2, 1, " [::1]:29500 ") == TpTopology(2, "::1", 29500)
    assert parse_topology(4, 2, 0, ":29500", "secret", "fd01::1") == TpTopology(2, "fd01::1", 29500)
    for arguments, cause in [
        ((4, 2, 1, ":1", "secret", "10.1.0.1"), "HOST:PORT"), ((4, 2, 0, ":1", "secret", "0.0.0.0"), "HOST:PORT"),
        ((4, 3, 0, "a:1"), "must divide"), ((4, 2, 2, "a:1"), "must be below"),
        *(((4, 2, 0, leader), "HOST:PORT") for leader in ("", "a", "a:b", "tcp://a:1")),
    ]:  # fmt: skip
        with pytest.raises(StartupError, match=cause):
            parse_topology(*arguments)


def test_the_store_under_which_nccl_connects_waits_for_a_host_that_loads_late():
    store, tunnel = host_store("127.0.0.1", "secret")
    with closing(tunnel):
        Ranks.connect(0, 1, store, "127.0.0.1", nccl=False)
    assert store.timeout == timedelta(hours=2)


def test_a_dead_rank_is_an_error_and_not_a_wait(tiny):
    before = set(psutil.Process().children())
    with LLM(tiny, device="cpu", memory="700MiB", tp=2) as llm:
        (rank,) = set(psutil.Process().children()) - before
        rank.kill()
        with pytest.raises(EkidenError, match="rank 1 has ended"):
            llm.generate(PROMPTS, SamplingParams(max_tokens=500, ignore_eos=True), progress=False)
    assert set(psutil.Process().children()) == before


def test_a_silent_rank_is_lost_and_a_slow_one_is_not(monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(channel, "_HEARTBEAT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        follower = channel.Channel(socket.create_connection(listener.getsockname()))
        followers = TpFollowers({1: channel.Channel(listener.accept()[0])})
    (answer,) = followers.ask("step")
    threading.Timer(1, follower.send, [{"id": follower.receive()["id"], "result": 7}]).start()
    assert answer.result() == 7
    with follower._send_lock, pytest.raises(RankError, match=r"rank 1 has been silent for 0\.5 s"):
        followers.ask("step")[0].result()
