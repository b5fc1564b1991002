"""A file that the hub refuses is not a file that the model lacks."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from ekiden import StartupError
from ekiden.core.checkpoint import Checkpoint

COMMIT = "c" * 40
CONFIG = json.dumps({"model_type": "llama", "eos_token_id": 2}).encode()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on loopback with one model. It has config.json, and answers `status` for any other file."""

    class Hub(BaseHTTPRequestHandler):
        status, listed = 404, None

        def do_GET(self):
            status, body = (200, CONFIG) if self.path.endswith("/config.json") else (Hub.status, b"")
            if self.path.startswith("/api/models/") and Hub.listed:
                files = [{"rfilename": name} for name in Hub.listed]
                status, body = 200, json.dumps({"id": "org/model", "siblings": files}).encode()
            self.send_response(status)
            for name, value in {"content-length": len(body), "etag": "abc", "x-repo-commit": COMMIT}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield Hub
        server.shutdown()


@pytest.mark.parametrize("listed", [["config.json", "generation_config.json"], None])
def test_a_refused_generation_config_is_an_error(hub, listed):
    hub.status, hub.listed = 403, listed
    with pytest.raises(StartupError, match=r"generation_config\.json the hub answered 403"):
        _ = Checkpoint("org/model").eos_token_ids


@pytest.mark.parametrize(("status", "listed"), [(404, None), (403, ["config.json"])])
def test_a_model_may_have_no_generation_config(hub, status, listed):
    hub.status, hub.listed = status, listed
    assert Checkpoint("org/model").eos_token_ids == (2,)
