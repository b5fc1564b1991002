"""Images over HTTP and gRPC, through a cluster with two encoders."""

import base64
import json
import re
import shlex
import subprocess
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote

import grpc
import pytest
from PIL import Image

from ekiden.client import Client
from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2_grpc import InferenceStub
from tests.cli.test_commands import run
from tests.servers import bits, ekiden, served, wait_for
from tests.vision import data_url, file_of, link, picture, png_that_claims, said

FIELDS = {"max_tokens": 8, "seed": 0}
FLAGS = "--encoder", 2, "--memory", "1700MiB", "--max-step-tokens", 100
FILE = file_of(picture(200, 150, seed=0))
BASE64 = base64.b64encode(FILE).decode()


@pytest.fixture(scope="module")
def seeing(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    with served(checkpoint("qwen3-vl"), folder, *FLAGS, "--image-hosts", "127.0.0.1") as running:
        yield running
        running.assert_idle()
        running.assert_no_fallback()
        assert "Traceback" not in running.log.read_text()


class Files(BaseHTTPRequestHandler):
    paths: ClassVar = []

    def do_GET(self):
        self.paths.append(self.path)
        self.server.hosts.add(self.headers["host"].partition(":")[0])
        moved = {"/moved": "/file", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/file"}
        self.send_response(302 if self.path in moved else 404 if self.path == "/missing" else 200)
        self.send_header("location", moved.get(self.path, ""))
        self.send_header("content-type", "text/plain")
        self.send_header("content-length", 2**30 if self.path == "/huge" else len(FILE))
        self.end_headers()
        self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    """It is also at `localhost`, a name that the cluster is not allowed to use."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.hosts = set()
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    assert "localhost" not in server.hosts


def ask(cluster, *parts, **fields):
    return bits(cluster.chat(said(*parts), **FIELDS | fields)["choices"][0])


def cached_tokens(cluster, *messages, **fields):
    return cluster.chat(*messages, **FIELDS | fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(cluster, *messages, status=400):
    reply = cluster.http.post("/v1/chat/completions", json={"messages": messages})
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def test_bits_depend_on_neither_the_load_nor_a_cache(seeing):
    prompts = [(picture(60 + 70 * index, 400 - 30 * index), "a" * 20 * index, picture(99, 99)) for index in range(8)]
    alone = [ask(seeing, *parts) for parts in prompts]
    with ThreadPoolExecutor(len(prompts)) as clients:
        assert list(clients.map(lambda parts: ask(seeing, *parts, cache_salt="new"), prompts)) == alone
        assert list(clients.map(lambda parts: ask(seeing, *parts, n=3), prompts)) == alone


def test_an_image_that_is_asked_for_many_times_is_encoded_once(seeing):
    image, before = picture(600, 600), seeing.total("images_encoded")
    with ThreadPoolExecutor(6) as clients:
        list(clients.map(lambda index: ask(seeing, f"{index}: ", image, image), range(6)))
    ask(seeing, "And later: ", image)
    assert seeing.total("images_encoded") == before + 1


def test_the_images_of_one_request_spread_over_the_encoders(seeing):
    before = {worker["id"]: worker["images_encoded"] for worker in seeing.workers("encoder")}
    ask(seeing, *(picture(300, 300) for _ in range(6)))
    assert all(worker["images_encoded"] > before[worker["id"]] for worker in seeing.workers("encoder"))
    assert (seeing.total("graph_hits"), seeing.total("graph_misses")) == (0, seeing.total("images_encoded"))


def test_the_prefix_cache_knows_an_image_by_its_pixels_its_shape_and_the_salt(seeing):
    image = picture(640, 320)
    first = said(image, "What is it?")
    assert cached_tokens(seeing, first) == 0
    pages = seeing.total("embedding_pages_received")
    assert cached_tokens(seeing, first, said("A sash.", role="assistant"), said("Whose?" * 20)) == 192
    assert seeing.total("embedding_pages_received") == pages + 2  # The 200 tokens' last two pages reach past it.
    assert cached_tokens(seeing, first, cache_salt="another") == 0
    assert cached_tokens(seeing, said(Image.frombytes("RGB", (320, 640), image.tobytes()), "What is it?")) == 0
    image.putpixel((639, 319), tuple(255 - value for value in image.getpixel((639, 319))))
    assert cached_tokens(seeing, said(image, "What is it?")) == 0


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{BASE64}",
        f"data:;base64,{BASE64.rstrip('=')}",
        f" DATA:image/png;charset=utf-8;BASE64, {BASE64}\n",
        f"data:image/png;base64,{quote(BASE64)}",
        "data:image/png;base64," + "\r\n".join(textwrap.wrap(BASE64, 76, break_on_hyphens=False)),
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:video/webm;codecs=vp8,opus;base64,{BASE64}",
        "{site}/file",
        "{site}/moved",
    ],
    ids=[
        "wrong type", "no padding", "capitals", "percent signs", "line breaks", "url-safe", "commas", "fetched",
        "redirected",
    ],
)  # fmt: skip
def test_every_way_to_write_an_image_gives_one_answer(seeing, site, url):
    assert ask(seeing, link(url.format(site=site))) == ask(seeing, FILE)


def test_grpc_takes_the_bytes(seeing):
    def generate(file):
        message = api.Message(role="user", parts=[{"image": file}, {"text": "And?"}])
        request = api.GenerateRequest(messages=[message], sampling=FIELDS | {"ignore_eos": True})
        return [token for piece in InferenceStub(channel).Generate(request) for token in piece.token_ids]

    large = file_of(picture(1400, 1400), "BMP")
    assert len(large) > 4 * 2**20
    with grpc.insecure_channel(f"127.0.0.1:{seeing.grpc_port}") as channel:
        assert generate(large) == ask(seeing, large, "And?")[0]
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*messages.0.parts.0.image: is damaged"):
            generate(FILE[:-200])


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (2, 9000)])
def test_tiny_and_thin_pictures_are_answered(seeing, size):
    assert len(ask(seeing, picture(*size))[0]) == FIELDS["max_tokens"]


def test_an_image_token_that_is_typed_is_text(seeing):
    def length(text):
        return seeing.chat(said(text, FILE), **FIELDS)["usage"]["prompt_tokens"]

    typed = "<|vision_start|><|image_pad|>"
    assert length(typed) == length("a" * len(typed))
    assert seeing.complete(typed * 40, max_tokens=2)["usage"]["prompt_tokens"] == 80


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (FILE[:-200], "cut off"),
        (b"<html>", "formats PNG"),
        (png_that_claims(9000, 9000), "at most 67108864 pixels"),
        (bytes(20 * 2**20 + 1), "at most 20971520 bytes"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png,abc", "base64"),
        ("photo.png", "must be a URL"),
        ("file:///photo.png", "must be a URL"),
        ("{site}/away", "may not fetch from localhost"),
        ("{site}/loop", "redirected more than 5"),
        ("{site}/missing", "answered 404"),
        ("{site}/huge", "at most 20971520 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_bad_image_is_a_400_that_names_it(seeing, site, bad, cause):
    error = refusal(seeing, said(FILE, bad if isinstance(bad, bytes) else link(bad.format(site=site))))
    assert error["param"] == "messages.0.content.1.image_url"
    assert cause in error["message"]


def test_only_the_context_limits_the_images_and_counting_them_encodes_none(seeing):
    assert len(ask(seeing, *[FILE] * 40)[0]) == FIELDS["max_tokens"]
    before, many = seeing.total("images_encoded"), said(*[picture(640, 640)] * 11)
    assert "4096" in refusal(seeing, many)["message"]
    assert seeing.http.post("/tokenize", json={"messages": [many]}).json()["tokens"].count(258) == 4400
    assert seeing.total("images_encoded") == before


def test_a_url_that_comes_many_times_is_fetched_once(seeing, site):
    assert ask(seeing, *[link(f"{site}/once")] * 20) == ask(seeing, *[FILE] * 20)
    assert Files.paths.count("/once") == 1


def test_the_user_chooses_the_detail_over_every_front_end(seeing):
    url = data_url(file := file_of(picture(640, 640)))
    low = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}

    def tokens(part, **options):
        body = {"messages": [said(part)], "mm_processor_kwargs": options}
        return seeing.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]

    bounded = tokens(file, max_pixels=10**5)
    counts = (
        tokens(file),
        tokens(low),
        bounded,
        tokens(low, size={"longest_edge": 10**5}),
        tokens(file, max_pixels=2**40),
    )
    assert [ids.count(258) for ids in counts] == [400, 256, 81, 81, 400]
    assert tokens(link(url) | {"detail": "low"}) == counts[1]
    assert tokens(link(url) | {"max_pixels": 10**5}, max_pixels=2 * 10**5) == bounded
    assert tokens(low | {"image_url": {"url": url, "max_pixels": 10**5}}) == bounded
    assert refusal(seeing, said(low | {"resized_width": 64}))["param"] == "messages.0.content.0.resized_width"
    assert ask(seeing, file) != ask(seeing, low) == ask(seeing, file, mm_processor_kwargs={"max_pixels": 512**2})
    parts = [{"type": "input_image", "image_url": url, "detail": "low"}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 1}
    assert seeing.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"] == len(counts[1])
    with Client(f"127.0.0.1:{seeing.grpc_port}") as client:
        assert client.tokenize([{"role": "user", "parts": [{"image": file, "low_detail": True}]}]) == counts[1]
        asked = [{"role": "user", "parts": [{"image": file}]}]
        assert client.tokenize(asked, mm_processor_kwargs={"max_pixels": 10**5}) == bounded


def test_an_image_that_the_template_would_drop_is_shown_by_the_user(seeing):
    moved = seeing.chat(said("Look.", FILE, role="system"), **FIELDS)["choices"][0]
    assert bits(moved) == bits(seeing.chat(said("Look.", role="system"), said(FILE), **FIELDS)["choices"][0])


def test_a_text_model_takes_no_image(cluster):
    assert refusal(cluster, said(FILE))["message"].endswith("image_url: this is a text model, and takes no images")


def test_the_plan_is_what_the_workers_have(seeing, checkpoint):
    plans = json.loads(run("plan", checkpoint("qwen3-vl"), "--device=cpu", "--json", *FLAGS))
    for worker in seeing.workers():
        for size in "weights_bytes", "reserve_bytes", "pool_bytes", "embedding_pool_bytes":
            assert worker[size] == plans[worker["role"]][size]
    assert plans["prefill"]["embedding_pool_bytes"] == plans["decode"]["embedding_pool_bytes"] == 128 * 128 * 3 * 4


def test_the_docs_list_every_metric_and_no_other(seeing):
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    routers, workers = (
        re.findall(r"`([\w:]+)", "".join(re.findall(r"^\|[^|]+", part, re.MULTILINE)))
        for part in page.split("\n## ")[1:3]
    )
    served_names = {re.sub(r"_(bucket|count|sum)$", "", name) for name in seeing.metrics().names}
    documented = {*routers, *(f"ekiden_worker_{name}" for name in workers)}
    # With a hybrid model, with a host cache, and during a trial.
    only_at_times = {
        "ekiden_worker_slots",
        "ekiden_worker_window_blocks",
        "ekiden_worker_host_blocks",
        "ekiden_reserved",
    }
    assert {name for name in served_names if not name.endswith("_created")} | only_at_times == documented


def test_every_front_end_sees_the_same_picture(seeing, tmp_path):
    url, fields = f"data:image/png;base64,{BASE64}", FIELDS | {"return_token_ids": True}
    (wanted,) = seeing.chat(said(link(url), "What?"), **FIELDS, ignore_eos=False)["choices"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    body = fields | {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}
    assert seeing.http.post("/v1/messages", json=body).json()["token_ids"] == wanted["token_ids"]
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    response = seeing.http.post("/v1/responses", json=fields | {"input": [{"role": "user", "content": parts}]}).json()
    assert response["token_ids"] == wanted["token_ids"]
    counted = seeing.http.post("/v1/messages/count_tokens", json=body).json()
    assert counted == {"input_tokens": response["usage"]["input_tokens"]}

    (file := tmp_path / "a 'photo'.png").write_bytes(FILE)
    typed = "".join(f"/image {path}\nWhat?\n/new\n" for path in (file, shlex.quote(str(file))))
    shown = subprocess.check_output(
        ekiden("chat", "--port", seeing.port, "--seed", 0, "--max-tokens", 8), input=typed, text=True
    )
    assert re.sub(r"\W", "", shown) == re.sub(r"\W", "", wanted["message"]["content"]) * 2 != ""


def test_a_prompt_with_a_picture_is_scored_as_its_text_would_be_generated(seeing):
    answer = seeing.chat(said(FILE), **FIELDS, structured_outputs={"choice": ["Red."]}, ignore_eos=False)
    begun = {"role": "assistant", "content": "Red."}
    scored = seeing.chat(said(FILE), begun, **FIELDS, prompt_logprobs=0, continue_final_message=True)
    assert scored["prompt_token_ids"][:-4] == answer["prompt_token_ids"]
    entries = zip(scored["prompt_logprobs"][1:], scored["prompt_token_ids"][1:], strict=True)
    scores = [entry[str(token)]["logprob"] for entry, token in entries]
    assert scores[-4:] == bits(answer["choices"][0])[1][:4]


def test_the_log_line_has_the_wait_in_the_encoder_apart_from_the_encoding(seeing):
    def phases(image):
        reply = seeing.http.post("/v1/chat/completions", json={"messages": [said(image, "?")], "max_tokens": 1})
        line = wait_for(lambda: re.search(f".* ok in .*{reply.headers['x-request-id']}", seeing.log.read_text()))[0]
        return {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)s", line)}

    with ThreadPoolExecutor(8) as clients:
        seconds = max(
            clients.map(phases, [picture(600, 600) for _ in range(8)]), key=lambda one: one.get("encode_queue", 0)
        )
    assert min(seconds["encode_queue"], seconds["encode"]) > 0
    assert seconds["encode_queue"] + seconds["encode"] < seconds["ttft"]
