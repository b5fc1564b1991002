import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ekiden.protos import inference_pb2 as api
from ekiden.protos.inference_pb2_grpc import InferenceStub
from tests.checkpoints import random_prompt


@pytest.fixture
def channel(cluster):
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as opened:
        yield opened


def generate(channel, **fields):
    return InferenceStub(channel).Generate(api.GenerateRequest(**fields))


def test_grpc_gives_what_http_does(cluster, channel):
    prompt, sampling = (
        random_prompt(100),
        {"seed": -5, "max_tokens": 20, "logprobs": 2, "top_k": 30, "ignore_eos": True},
    )
    pieces = list(generate(channel, prompt_token_ids=prompt, sampling=sampling | {"stop": ["never"]}))
    (choice,) = cluster.complete(prompt, **sampling)["choices"]
    assert "".join(piece.text for piece in pieces) == choice["text"]
    assert [token for piece in pieces for token in piece.token_ids] == choice["token_ids"]
    assert [entry.logprob for piece in pieces for entry in piece.logprobs] == choice["logprobs"]["token_logprobs"]
    assert pieces[-1].finish_reason == api.FINISH_REASON_LENGTH
    assert pieces[-1].usage == api.Usage(prompt_tokens=100, completion_tokens=20)


@pytest.mark.parametrize(
    ("fields", "code", "field"),
    [
        ({}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": "a" * 5 * 2**20}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": "a", "sampling": {"temperature": float("nan")}}, "INVALID_ARGUMENT", "temperature"),
        ({"messages": [{"role": "king"}]}, "INVALID_ARGUMENT", "messages.0.role"),
        ({"messages": [{"role": "user", "parts": [{"text": ""}] * 16385}]}, "INVALID_ARGUMENT", "messages"),
        ({"prompt": "a" * 2000, "prompt_logprobs": 20, "sampling": {"n": 13}}, "INVALID_ARGUMENT", "prompt_logprobs"),
        ({"prompt": "a", "model": "another"}, "NOT_FOUND", "model"),
    ],
)
def test_a_bad_request_gets_its_status_and_field(channel, fields, code, field):
    with pytest.raises(grpc.RpcError) as caught:
        list(generate(channel, **fields))
    assert (caught.value.code().name, caught.value.details().split(":")[0]) == (code, field)


def test_a_cancelled_call_frees_its_blocks(cluster, channel):
    steps = cluster.total("eager_steps")
    call = generate(channel, prompt="a" * 100, sampling={"ignore_eos": True, "n": 8})
    next(call)
    call.cancel()
    cluster.assert_idle()
    assert cluster.total("eager_steps") - steps < 1000


def test_a_deadline_ends_the_work(cluster, channel):
    request = api.GenerateRequest(prompt="a", sampling={"ignore_eos": True, "n": 32}, priority=-1)
    with pytest.raises(grpc.RpcError) as caught:
        list(InferenceStub(channel).Generate(request, timeout=0.3))
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    cluster.assert_idle()


@pytest.mark.parametrize("service", ["", "ekiden.v1.Inference"])
def test_health(channel, service):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert reply.status == reply.SERVING
