"""Checkpoints from a hub on loopback, which moves its branches, refuses files, drops downloads and goes away."""

import hashlib
import json
import os
import re
import signal
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import redis
from huggingface_hub import constants, file_download, hf_api

from ekiden import StartupError
from ekiden.cli.model_source import ModelSource
from ekiden.core import hub as hub_module
from ekiden.core import revision_pin
from ekiden.core.access import Access
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.tokenizer import Tokenizer
from tests.kimi import FIRST_ADDED, write_tiktoken
from tests.servers import free_port, started, wait_for

OLD, NEW = "a" * 40, "b" * 40
CONFIG = json.dumps({"model_type": "llama", "eos_token_id": 2}).encode()
SHARDS = [f"model-{index}.safetensors" for index in range(4)]


def sharded(commit):
    index = json.dumps({"weight_map": dict(zip("abcd", SHARDS, strict=True))}).encode()
    shards = {name: f"{name} of {commit}".encode() for name in SHARDS}
    return {"config.json": CONFIG, "tokenizer.json": b"{}", "model.safetensors.index.json": index, **shards}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub with one model. It answers `status` for a file that it lacks, and `outage` for everything if that is set.

    `on_shard` runs halfway through each shard, which is cut off if it returns true.
    """

    class Hub(BaseHTTPRequestHandler):
        status, listed, outage, asked, files = 404, None, None, [], sharded
        refs, on_shard = {"main": OLD, "v1": OLD}, lambda: False

        def do_GET(self):
            Hub.asked.append(self.path)
            revision, name = (re.findall(r"/resolve/([^/]+)/(.*)", self.path) or [(OLD, "")])[0]
            commit = Hub.refs.get(revision, revision)
            status, body = (200, Hub.files(commit)[name]) if name in Hub.files(commit) else (Hub.status, b"")
            headers = {"etag": hashlib.sha1(body).hexdigest(), "x-repo-commit": commit}
            if self.path.startswith("/api/models/") and Hub.listed:
                files = [{"rfilename": name} for name in Hub.listed]
                status, body = 200, json.dumps({"id": "org/model", "siblings": files}).encode()
            if commit not in (OLD, NEW):
                status, headers = 404, {"x-error-code": "RevisionNotFound"}
            if Hub.outage == "hangs up":
                return
            self.send_response(Hub.outage or status)
            for header, value in {"content-length": len(body), **headers}.items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):
                    self.wfile.write(body[:1])
                    if not (name in SHARDS and Hub.on_shard()):
                        self.wfile.write(body[1:])

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr(hub_module, "_RETRY_SECONDS", (0, 0))
        yield Hub
        server.shutdown()


def commits_of_shards(checkpoint):
    paths = checkpoint.weight_files()
    assert [path.name for path in paths] == SHARDS
    return {path.read_text().split()[-1] for path in paths}


@pytest.mark.parametrize("listed", [["config.json", "generation_config.json"], None])
def test_a_refused_generation_config_is_an_error(hub, listed):
    hub.status, hub.listed = 403, listed
    with pytest.raises(StartupError, match=r"generation_config\.json the hub answered 403"):
        _ = Checkpoint("org/model").eos_token_ids


@pytest.mark.parametrize(("status", "listed"), [(404, None), (403, ["config.json"])])
def test_a_model_may_have_no_generation_config(hub, status, listed):
    hub.status, hub.listed = status, listed
    assert Checkpoint("org/model").eos_token_ids == (2,)


def test_every_file_comes_from_the_commit_that_the_revision_had_at_first(hub):
    before = Checkpoint("org/model")
    hub.refs["main"] = NEW
    assert commits_of_shards(before) == {OLD}
    for revision, commit in {None: NEW, "v1": OLD, NEW: NEW}.items():
        assert commits_of_shards(Checkpoint("org/model", revision=revision)) == {commit}


def test_a_revision_that_is_not_there_is_named(hub, tmp_path):
    with pytest.raises(StartupError, match="no branch, tag or commit 'v2'"):
        Checkpoint("org/model", revision="v2")
    with pytest.raises(StartupError, match="--revision is for a model on the hub"):
        Checkpoint(str(tmp_path), revision="v1")


def test_shards_download_at_the_same_time(hub):
    together = threading.Barrier(len(SHARDS), timeout=10)
    hub.on_shard = lambda: together.wait() < 0
    assert commits_of_shards(Checkpoint("org/model")) == {OLD}


def test_ctrl_c_waits_for_no_shard_and_leaves_no_part_of_one(hub, tmp_path):
    checkpoint, released = Checkpoint("org/model"), threading.Event()
    together = threading.Barrier(len(SHARDS), lambda: os.kill(os.getpid(), signal.SIGINT), timeout=10)
    hub.on_shard = lambda: together.wait() < 0 or not released.wait(20)
    usual, threads = signal.signal(signal.SIGINT, signal.default_int_handler), threading.active_count()
    try:
        with pytest.raises(KeyboardInterrupt):
            checkpoint.weight_files()
        assert not [*tmp_path.rglob("*.incomplete"), *tmp_path.rglob("model-*")]
    finally:
        signal.signal(signal.SIGINT, usual)
        released.set()
        wait_for(lambda: threading.active_count() <= threads)


def test_a_download_that_drops_is_tried_again_and_at_last_explained(hub):
    checkpoint, hub.on_shard = Checkpoint("org/model"), lambda: True
    with pytest.raises(StartupError, match=r"model-0\.safetensors of org/model could not be downloaded"):
        checkpoint.find(SHARDS[0])
    drops = iter([True] * 8)  # More than the library resumes.
    hub.on_shard = lambda: next(drops, False)
    assert checkpoint.find(SHARDS[0]).read_text().endswith(OLD)


@pytest.mark.parametrize("outage", [429, 503, "hangs up"])
def test_a_wholly_cached_model_starts_without_the_hub(hub, outage):
    for name in sharded(OLD):  # As `hf download` leaves it, with no note of the files that the model lacks.
        file_download.hf_hub_download("org/model", name)
    hub.outage, hub.asked = outage, []
    checkpoint = Checkpoint("org/model")
    assert (commits_of_shards(checkpoint), checkpoint.eos_token_ids) == ({OLD}, (2,))
    assert checkpoint.find("chat_template.jinja") is None
    assert len(hub.asked) == 2


@pytest.mark.parametrize("by_ekiden", [True, False])
def test_a_cached_tiktoken_vocabulary_is_read_without_the_hub(hub, tmp_path_factory, by_ekiden):
    write_tiktoken(source := tmp_path_factory.mktemp("kimi"))
    files = sharded(OLD) | {path.name: path.read_bytes() for path in source.iterdir()}
    del files["tokenizer.json"]
    hub.files = lambda commit: files
    if by_ekiden:
        Checkpoint("org/model").weight_files()
        assert not [path for path in hub.asked if path.endswith(".py")]
    else:
        for name in files:
            file_download.hf_hub_download("org/model", name)
    hub.outage = 503
    assert Tokenizer(Checkpoint("org/model")).encode("[BOS]", 9) == [FIRST_ADDED]


def test_a_partly_cached_model_blames_the_hub_and_not_the_name(hub, monkeypatch):
    checkpoint, hub.outage = Checkpoint("org/model"), 429
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with pytest.raises(StartupError, match=r"generation_config\.json is not cached, and the hub answered 429"):
        _ = checkpoint.eos_token_ids


def test_services_that_share_a_redis_keep_one_commit_though_the_branch_moves(hub, program, tmp_path, monkeypatch):
    def start(revision=None, secret="secret"):
        return ModelSource("org/model", revision, None).open(url, Access(secret)).commit

    def hold_until_the_end(pin, resolve, hold=revision_pin.RevisionPin.hold):
        stack.callback(pin.release)
        return hold(pin, resolve)

    url = f"redis://127.0.0.1:{(port := free_port())}"
    monkeypatch.setattr(revision_pin, "_RENEW_SECONDS", 0.01)
    monkeypatch.setattr(revision_pin.RevisionPin, "hold", hold_until_the_end)
    with ExitStack() as stack, redis.Redis("127.0.0.1", port) as client:
        assert start() == OLD, "Redis is not up yet"
        options = "--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", str(tmp_path)
        stack.enter_context(started([program("redis-server"), *options], tmp_path / "redis.log"))
        wait_for(client.keys)
        hub.refs["main"] = NEW
        assert start() == start("main") == OLD
        client.flushall()
        wait_for(client.keys)
        assert (start(), start(NEW)) == (OLD, NEW)
        assert 0 < client.ttl(client.keys()[0]) <= 60
        assert start(secret="another") == NEW, "it does not trust a pin that it cannot verify"
