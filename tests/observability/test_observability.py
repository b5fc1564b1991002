"""Traces, logs and `status --watch`."""

import json
import os
import signal
import subprocess
from functools import partial

import grpc
import pytest

from ekiden.protos.inference_pb2 import GenerateRequest
from ekiden.protos.inference_pb2_grpc import InferenceStub
from tests.servers import ekiden, wait_for
from tests.vision import picture, said

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PRIVATE = "words to hide"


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
