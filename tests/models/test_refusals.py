"""A checkpoint that cannot be served is refused at start, with its cause."""

import json
import shutil

import pytest

from ekiden import LLM, StartupError


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2-sharded"), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'. Ekiden supports llama, mistral, "),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window in config.json must be at least 1"),
        (
            {"model_type": "llama", "layer_types": None, "sliding_window": 8},
            "sliding window of 8 tokens is not supported in llama",
        ),
        ({"rope_parameters": {"rope_type": "new", "rope_theta": 1e4}}, "RoPE scaling 'new'"),
        ({"num_key_value_heads": 2}, "7 heads of width 24 on 2 KV heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be at least 1"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": None}}, "rope_theta"),
        ({"hidden_size": "wide"}, "config.json of .* is not valid"),
        ({"intermediate_size": 64}, r"has the shape \(.*\), but config.json implies"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks 12 of its tensors, the first being model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_served(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("pattern", "missing", "cut_off"),
    [
        ("config.json", "has no config.json", "config.json is not valid JSON"),
        ("tokenizer.json", "lacks the file tokenizer.json", "tokenizer of .* cannot be read"),
        ("model-00001*", "lacks the file model-00001", "is damaged or cut off"),
        ("*.index.json", "only safetensors are loaded", "index.json is not valid JSON"),
    ],
)
def test_a_file_that_is_cut_off_or_missing(folder, pattern, missing, cut_off):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StartupError, match=cut_off):
        LLM(folder, device="cpu")
    path.unlink()
    with pytest.raises(StartupError, match=missing):
        LLM(folder, device="cpu")
