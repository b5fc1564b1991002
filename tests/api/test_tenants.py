"""Each key has its own cache, and a router without a key serves no other site."""

import re

import pytest

from ekiden.client import Client
from tests.checkpoints import random_prompt
from tests.servers import served
from tests.vision import picture, said


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached_tokens(cluster, prompt, headers, **fields):
    reply = cluster.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, **fields}, headers=headers)
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def routes(cluster):
    paths = cluster.http.get("/openapi.json").json()["paths"]
    return [*((method, re.sub("{.*}", "a", path)) for path, (method,) in paths.items()), ("get", "/openapi.json")]


@pytest.fixture(scope="module")
def keyed(checkpoint, tmp_path_factory):
    flags = "--memory", "1700MiB", "--max-step-tokens", 100, "--api-key", "alice", "--api-key", "bob"
    with served(checkpoint("qwen3-vl"), tmp_path_factory.mktemp("keyed"), *flags) as cluster:
        cluster.http.headers.update(bearer("alice"))
        yield cluster


def test_a_key_that_nobody_checks_still_has_its_own_cache(cluster):
    prompt = random_prompt(100)
    clients = bearer("a"), bearer("b"), {}, {"x-api-key": "c"}, {"Authorization": "Basic a"}
    clients += (bearer("a") | {"x-api-key": "d"},)
    assert [cached_tokens(cluster, prompt, headers) for headers in clients] == [0] * 6
    assert [cached_tokens(cluster, prompt, headers) for headers in clients] == [64] * 6
    assert cached_tokens(cluster, prompt, {"x-api-key": "a"}) == 64
    assert cached_tokens(cluster, prompt, bearer("a"), cache_salt="b") == 0


def test_each_key_admits_and_a_second_header_opens_no_other_cache(keyed):
    prompt = random_prompt(100)
    assert cached_tokens(keyed, prompt, bearer("alice")) == 0
    assert cached_tokens(keyed, prompt, bearer("wrong") | {"x-api-key": "bob"}) == 0
    assert cached_tokens(keyed, prompt, bearer("bob")) == 64
    assert cached_tokens(keyed, prompt, bearer("alice") | {"x-api-key": "wrong"}) == 64
    for wrong in bearer("alice,bob"), bearer("ali"), {"Authorization": "alice"}, {"Authorization": "Bearer"}:
        assert keyed.http.get("/v1/models", headers=wrong).status_code == 401


def test_grpc_shares_a_cache_with_http_only_under_the_same_key(keyed):
    def over_grpc(key):
        with Client(f"127.0.0.1:{keyed.grpc_port}", api_key=key) as client:
            return list(client.stream(prompt, max_tokens=1))[-1].usage.cached_tokens

    cached_tokens(keyed, prompt := random_prompt(100), bearer("alice"))
    assert (over_grpc("bob"), over_grpc("alice")) == (0, 64)


@pytest.mark.parametrize(
    ("route", "seed", "counts"), [("/v1/chat/completions", 1, [1, 0, 1]), ("/tokenize", 2, [0] * 3)]
)
def test_one_tenants_picture_is_encoded_again_for_another(keyed, route, seed, counts):
    def encoded(key):
        before = keyed.total("images_encoded")
        body = {"messages": [said(picture(64, 64, seed))]} | ({"max_tokens": 1} if "chat" in route else {})
        keyed.http.post(route, json=body, headers=bearer(key)).raise_for_status()
        return keyed.total("images_encoded") - before

    assert [encoded(key) for key in ("alice", "alice", "bob")] == counts


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Host": "site.example"},
        {"Host": "localhost.site.example"},
        {"Host": "127.0.0.1.site.example:8000"},
        {"Host": "site.example", "Origin": "http://site.example", "Sec-Fetch-Site": "same-origin"},
    ],
    ids=str,
)
def test_without_a_key_other_sites_are_refused_on_every_route(cluster, headers):
    for method, path in routes(cluster):
        reply = cluster.http.request(method, path, headers=headers, content='{"prompt": "a", "max_tokens": 1}')
        assert (path, reply.status_code) == (path, 403)
        assert "--api-key" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:9", "Origin": "http://localhost:9"},
        {"Host": "[::1]:80", "Origin": "http://[::1]"},
        {"Host": "LOCALHOST."},
        {"Host": "0.0.0.0:8000"},
        {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
    ids=str,
)
def test_its_own_page_local_names_and_links_are_served(cluster, headers):
    assert [cluster.http.get(path, headers=headers).status_code for path in ("/", "/v1/cluster")] == [200, 200]


def test_with_a_key_any_page_may_call(keyed):
    assert keyed.http.get("/v1/models", headers={"Host": "a.example", "Origin": "https://b.example"}).is_success
