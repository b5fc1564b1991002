"""A real model, through real clients."""

import json
import re
import subprocess

import openai
import pytest
from transformers import AutoTokenizer

from tests.checkpoints import SMOLLM2, assert_greedy_agrees, load_reference, random_prompt
from tests.quantized import write_unpacked
from tests.servers import bits, ekiden, served

pytestmark = pytest.mark.hub
SMALL = "--max-step-tokens", 100, "--max-requests", 4
# Longer than a block, so that it is handed off.
QUESTION = (
    "I am checking the answers to a geography quiz for my class, and I need you to answer the next question in one "
    "short sentence, without any greeting or further explanation. What is the capital of {}?"
)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    with served(SMOLLM2, tmp_path_factory.mktemp("smollm2"), *SMALL, "--memory", "1500MiB") as cluster:
        yield cluster
        assert cluster.total("handoffs") > 0
        assert cluster.total("local_prefills") == 0
        cluster.assert_no_fallback()


def test_the_openai_client_streams_a_sensible_answer(smollm2):
    messages = [{"role": "user", "content": QUESTION.format("France")}]
    with openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key="none") as client:
        chunks = list(
            client.chat.completions.create(model=SMOLLM2, messages=messages, temperature=0, max_tokens=20, stream=True)
        )
    assert len(chunks) > 3
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)


def test_grpcurl_streams_a_sensible_answer_by_reflection(smollm2, program):
    messages = [{"role": "user", "content": QUESTION.format("Italy")}]
    request = json.dumps({"messages": messages, "sampling": {"temperature": 0, "max_tokens": 20}, "cache_salt": "grpc"})
    command = [
        program("grpcurl"),
        "-plaintext",
        "-d",
        request,
        f"127.0.0.1:{smollm2.grpc_port}",
        "ekiden.v1.Inference/Generate",
    ]
    pieces = re.findall(r'"text": "(.*)"', subprocess.check_output(command, text=True))
    assert len(pieces) > 3
    assert "Rome" in "".join(pieces)


def test_handed_off_prompts_agree_with_transformers(smollm2):
    reference = load_reference(SMOLLM2)
    for length in 65, 101, 129:
        prompt = random_prompt(length, seed=0, vocab=49152)
        (choice,) = smollm2.complete(prompt, temperature=0, max_tokens=4, logprobs=0)["choices"]
        assert_greedy_agrees(reference, prompt, *bits(choice))


@pytest.mark.large
def test_in_nvfp4_it_agrees_with_transformers_on_the_unpacked_weights(tmp_path):
    subprocess.run(ekiden("quantize", SMOLLM2, tmp_path / "nvfp4", "--format", "nvfp4"), check=True)
    prompt = "The runners met at dawn, and each took the sash from the one before, mile after mile. " * 4
    with served(tmp_path / "nvfp4", tmp_path, *SMALL, "--memory", "1100MiB") as cluster:
        answer = cluster.complete(prompt, temperature=0, max_tokens=6, logprobs=0)["choices"][0]
        assert cluster.total("handoffs") == 1
        cluster.assert_no_fallback()
    reference = load_reference(write_unpacked(tmp_path / "nvfp4", tmp_path / "plain"))
    assert_greedy_agrees(reference, AutoTokenizer.from_pretrained(SMOLLM2).encode(prompt), *bits(answer))
