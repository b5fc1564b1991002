import pytest
import torch

from ekiden import LLM, SamplingParams
from tests.checkpoints import (
    REAL_SHAPES,
    SMALL_MODELS,
    SMOLLM2,
    assert_float32_agrees,
    load_reference,
    random_prompt,
    reference_logprobs,
)

# Both sides of the borders of blocks (64), of the steps' chunks (100) and of attention's segments (512).
LENGTHS = 1, 63, 64, 65, 99, 100, 101, 128, 129, 510, 700


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_checkpoints_agree_in_float32(checkpoint, name):
    assert_float32_agrees(checkpoint(name), [random_prompt(length, seed=0) for length in LENGTHS], "cpu")


@pytest.mark.hub
def test_smollm2_agrees_in_float32():
    story = "The runners met at dawn, and each took the sash from the one before, mile after mile. "
    ids = [random_prompt(length, seed=0, vocab=49152) for length in (1, 63, 64, 65, 101, 129)]
    assert_float32_agrees(SMOLLM2, ["The capital of France is", story * 12, *ids], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "qwen2-sharded",
        "qwen3-moe",
        "mixtral",
        "deepseek-v3",
        "deepseek-v32",
        "glm",
        "nemotron-h",
        "ministral",
        "qwen3.5-moe",
        "minimax-m2",
        "gpt-oss",
        "kimi-linear",
        "gemma3",
        "gemma4-moe",
        "gemma4-sharing",
    ],
)
def test_the_triton_kernels_agree_in_float32(checkpoint, name):
    assert_float32_agrees(checkpoint(name), [random_prompt(n, seed=0) for n in LENGTHS], "cuda")


@pytest.mark.gpu
def test_kimi_k3s_triton_kernels_agree_with_its_torch_forms(checkpoint):
    """Its reference does not run on a GPU."""
    prompts, outputs = [random_prompt(length, seed=0) for length in LENGTHS], []
    for device in "cpu", "cuda":
        with LLM(checkpoint("kimi-k3"), device=device, dtype="float32", memory="3GiB", max_step_tokens=100) as llm:
            results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), progress=False)
        outputs.append([entry.logprob for result in results for entry in result.prompt_logprobs[1:]])
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "device"),
    [("qwen3", "cpu"), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in (*REAL_SHAPES, "llama"))],
)
def test_in_bfloat16_the_error_is_at_most_twice_that_of_transformers(checkpoint, name, device):
    model, prompts = checkpoint(name), [random_prompt(length, seed=1) for length in LENGTHS]
    params = SamplingParams(max_tokens=24, seed=0, logprobs=0, ignore_eos=True)
    with LLM(
        model,
        device=device,
        dtype="bfloat16",
        memory="700MiB" if device == "cpu" else "7GiB",
        max_step_tokens=200,
        max_requests=16,
    ) as llm:
        outputs = [result.outputs[0] for result in llm.generate(prompts, params, progress=False)]

    def by_transformers(dtype):
        reference = load_reference(model, dtype, device)
        return torch.cat(
            [
                reference_logprobs(reference, prompt, output.token_ids).gather(
                    1, torch.tensor(output.token_ids)[:, None]
                )[:, 0]
                for prompt, output in zip(prompts, outputs, strict=True)
            ]
        )

    exact = by_transformers(torch.float32)
    ours = torch.tensor([entry.logprob for output in outputs for entry in output.logprobs])
    error, allowed = (ours - exact).abs().mean(), 2 * (by_transformers(torch.bfloat16) - exact).abs().mean()
    assert error <= allowed
