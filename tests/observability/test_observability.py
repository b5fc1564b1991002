"""Traces, logs, the live page and `status --watch`."""

import json
import os
import signal
import subprocess
from functools import partial

import grpc
import pytest
from playwright.sync_api import expect, sync_playwright

from ekiden.protos.inference_pb2 import GenerateRequest
from ekiden.protos.inference_pb2_grpc import InferenceStub
from tests.servers import ekiden, wait_for
from tests.vision import file_of, picture, said

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PRIVATE = "words to hide"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'


def attributes(owner):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in owner.attributes}


def test_one_trace_and_one_id_follow_a_request_through_every_service_and_a_failover(watched):
    def spans():
        return [(service, span) for service, span in watched.receiver.spans if span.trace_id.hex() == TRACE]

    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-request-id": "order-17"}
    body = {"messages": [said(PRIVATE, picture(300, 300, 5))], "max_tokens": 600, "ignore_eos": True, "stream": True}
    (dead,) = watched.workers("decode")
    with watched.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
        os.kill(dead["pid"], signal.SIGKILL)
        assert (reply.headers["x-request-id"], reply.read().endswith(b"[DONE]\n\n")) == ("order-17", True)
    wait_for(lambda: {"request", "decode"} <= {span.name for _, span in spans()})

    names = {span.span_id.hex(): span.name for _, span in spans()} | {CALLER: "the caller"}
    assert {(service, span.name, names.get(span.parent_span_id.hex())) for service, span in spans()} == {
        ("ekiden-router", "request", "the caller"),
        ("ekiden-encoder", "encode", "request"),
        ("ekiden-decode", "decode", "request"),
        ("ekiden-prefill", "prefill", "decode"),
        ("ekiden-prefill", "prefill", None),  # Its parent died with the first decode worker.
        ("ekiden-encoder", "lend embedding", "prefill"),
    }
    assert {attributes(span)["request_id"] for _, span in spans()} == {"order-17"}
    (request,) = (span for _, span in spans() if span.name == "request")
    assert attributes(request)["completion_tokens"] == 600
    lost = next(attributes(event) for event in request.events if event.name == "resubmitted")
    assert (lost["reason"], lost["worker"]) == ("worker_lost", dead["id"])

    lines = list(map(json.loads, watched.log.read_text().splitlines()))
    roles = {line["role"] for line in lines if (line.get("request_id"), line.get("trace_id")) == ("order-17", TRACE)}
    assert roles == {"router", "encoder", "prefill", "decode"}
    assert len(next(line["memory"] for line in lines if "memory" in line)) == 3
    assert PRIVATE not in f"{lines}{spans()}"


def test_every_reply_has_an_id_and_an_unfit_one_is_replaced(watched):
    refused = watched.http.post("/v1/completions", json={"prompt": [-1]}, headers={"x-request-id": 'a" b'})
    id_ = refused.headers["x-request-id"]
    assert (refused.status_code, id_[:4]) == (400, "req_")
    span = wait_for(
        lambda: next((one for _, one in watched.receiver.spans if attributes(one)["request_id"] == id_), None)
    )
    assert (span.status.code, attributes(span)["error.type"]) == (span.status.STATUS_CODE_ERROR, "InvalidRequestError")
    with grpc.insecure_channel(f"127.0.0.1:{watched.grpc_port}") as channel:
        call = InferenceStub(channel).Generate(GenerateRequest(prompt="a"), metadata=[("x-request-id", "own")])
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(call)
        assert dict(call.trailing_metadata())["x-request-id"] == "own"


def test_status_can_watch(watched):
    command = ekiden("status", "--port", watched.port, "--api-key", watched.key, "--watch")
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as watching:
        shown = (line for line in watching.stdout if "decode-" in line)
        assert all([next(shown), next(shown)])
        watching.send_signal(signal.SIGINT)
        assert watching.wait(10) == 0


def test_the_page_wants_the_key_loads_nothing_from_outside_and_shows_output_as_text(watched, program, tmp_path):
    with sync_playwright() as playwright:
        page, asked, errors = playwright.chromium.launch(executable_path=program("chromium")).new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=30_000)
        page.goto(watched.url)
        for key, state in ("", "a key is needed"), ("wrong", "that key is wrong"), (watched.key, "serving"):
            if key:
                assert not page.locator("#workers tr").count()
                page.get_by_label("API key").fill(key)
                page.get_by_role("button", name="Open").click()
            expect(page.locator("#state")).to_have_text(state)
        expect(page.locator("#workers tr")).to_have_count(3)

        def send(outcome):
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#outcome")).to_contain_text(outcome)

        (file := tmp_path / "photo.png").write_bytes(file_of(picture(200, 150, 7)))
        (wanted,) = watched.chat(said(file.read_bytes(), "What?"), seed=1, max_tokens=9, ignore_eos=False)["choices"]
        for label, text in ("Message", "What?"), ("Most tokens", "9"), ("Seed", "1"):
            page.get_by_label(label).fill(text)
        page.get_by_label("Image", exact=True).set_input_files(file)
        send("9 out")
        assert page.locator("#answer").text_content() == wanted["message"]["content"]
        for plot in page.locator("figure b").all():
            expect(plot).not_to_be_empty()
        expect(page.locator("figure b").first).to_contain_text("/")

        page.get_by_label("Most tokens").fill("99999")
        send("max_tokens: at most")
        page.get_by_label("Most tokens").fill("99")
        forced = {"structured_outputs": {"choice": [MARKUP]}}  # So that the model really writes it.
        page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | forced))
        send(" out;")
        assert (page.locator("#answer").text_content(), page.locator("#answer *").count()) == (MARKUP, 0)
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert (page.title(), errors) == ("Ekiden", [])
        assert all(url.startswith(f"{watched.url}/") for url in asked)
