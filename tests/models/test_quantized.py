import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from ekiden import LLM, SamplingParams, StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.models.linear import take_matrix
from ekiden.models.quant_formats import read_formats
from ekiden.models.quantize import quantize_checkpoint, to_nvfp4
from ekiden.models.registry import build_model
from ekiden.models.weights import GpuWeights, Weights, open_weights
from ekiden.parallel.ranks import Ranks
from tests.checkpoints import assert_float32_agrees, load_reference, random_prompt
from tests.plans import plan_for
from tests.quantized import LEFT_ALONE, SCHEMES, rewrite, unpack_with_library, write_unpacked, write_with_library

PROMPTS = [random_prompt(length, seed=0) for length in (1, 65, 130)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def written(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    return {preset: write_with_library(checkpoint("qwen2-wide"), root / preset, preset) for preset in SCHEMES}


def unpacked_matrices(folder, ranks=Ranks()):  # noqa: B008
    """Each matrix as Ekiden unpacks it, with the parts that it joins."""
    model = Checkpoint(str(folder))
    wanted = build_model(model, Weights(torch.float32, ranks)).weights
    weights = open_weights(wanted, model, torch.device("cpu"))
    weights.formats = wanted.formats
    packed = [joined for joined in wanted.matrices if wanted.formats(next(iter(joined)))]
    return [(joined, take_matrix(weights, joined).unpack()) for joined in packed]


@pytest.mark.parametrize("preset", SCHEMES)
@pytest.mark.parametrize("ranks", [Ranks(), Ranks(1, 2)], ids=["whole", "shard"])
def test_unpacking_equals_the_librarys_bit_for_bit(written, preset, ranks):
    theirs, matrices = unpack_with_library(written[preset]), unpacked_matrices(written[preset], ranks)
    assert len(matrices) == 8
    for joined, ours in matrices:
        pieces = []
        for module, part in joined.items():
            rows, columns = part.kept_rows, part.columns or range(part.shape[1])
            pieces.append(theirs[f"{module}.weight"][rows.start : rows.stop, columns.start : columns.stop])
        expected = torch.cat(pieces)
        assert torch.equal(ours[: len(expected)].to(expected.dtype), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", SCHEMES)
def test_a_quantised_model_agrees_with_transformers_on_its_unpacked_weights(written, tmp_path, preset, device):
    reference = load_reference(write_unpacked(written[preset], tmp_path / "plain"))
    assert_float32_agrees(written[preset], PROMPTS, device, reference)


@pytest.mark.parametrize("layout", ["modelopt-file", "modelopt-config", "modelopt-fp8", "fp8", "fp8-blocks"])
def test_other_layouts_of_the_same_weights(written, tmp_path, layout):
    source = written[{"modelopt-fp8": "FP8", "fp8": "FP8", "fp8-blocks": "FP8_BLOCK"}.get(layout, "NVFP4")]
    tensors, theirs = {}, unpack_with_library(source)
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith("weight_global_scale"):
            tensors[name.replace("global_scale", "scale_2")] = 1 / tensor.squeeze()
        else:
            suffix = "_inv" if layout == "fp8-blocks" and name.endswith("weight_scale") else ""
            tensors[name.removesuffix("_packed") + suffix] = tensor.squeeze()
    if layout.startswith("fp8"):  # This layout never quantises the head, so the head has no scales.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("lm_head.")}
        tensors["lm_head.weight"] = theirs["lm_head.weight"]
    config = {
        "modelopt-file": None,
        "modelopt-config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [LEFT_ALONE]},
        "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.0.self_attn.o*"]},
        "fp8": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": [LEFT_ALONE]},
        "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [LEFT_ALONE]},
    }[layout]
    folder = rewrite(source, tmp_path / "model", tensors, config)
    if not config:
        quantization = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": [LEFT_ALONE]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    assert_float32_agrees(folder, PROMPTS[1:2], "cpu", load_reference(write_unpacked(source, tmp_path / "plain")))


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq"}, "with gptq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        (compressed(type="int", group_size=128), "int4 weights by group of 128"),
        (compressed(group_size=32), "float4 weights by group of 32"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"a": 1}}}}, "is not valid"),
        ("fp8", "is not valid"),
    ],
)
def test_any_other_format_is_refused_by_name(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(StartupError, match=named):
        read_formats(Checkpoint(str(tmp_path)))


def test_a_split_inside_a_block_of_scales_is_refused(written):
    with pytest.raises(StartupError, match="a scale for each 128 columns, and with --tp 4 a rank has 64"):
        plan_for(written["FP8_BLOCK"], device="cpu", tp=4)


@pytest.mark.parametrize("form", ["nvfp4", "fp8"])
@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "qwen2-sharded"])
def test_what_quantize_writes_is_read_by_the_library_and_served(checkpoint, tmp_path, name, form):
    source, out = checkpoint(name), tmp_path / "out"
    if name == "qwen2-sharded" and form == "nvfp4":  # None of its widths is a multiple of 16.
        source = checkpoint("qwen2-wide")
    quantize_checkpoint(Checkpoint(str(source)), out, form)
    theirs, original = (
        unpack_with_library(out),
        {k: v for p in source.glob("*.safetensors") for k, v in load_file(p).items()},
    )
    errors = {
        key: ((theirs[key] - value).float().norm() / value.float().norm()).item() for key, value in original.items()
    }
    changed = {key for key, error in errors.items() if error}
    assert changed == {key for key in original if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))}
    assert max(errors.values()) < {"nvfp4": 0.11, "fp8": 0.03}[form]
    assert_float32_agrees(out, PROMPTS, "cpu", load_reference(write_unpacked(out, tmp_path / "plain")))


@pytest.mark.parametrize("name", ["nemotron-h", "deepseek-v32"])
def test_mamba_and_mla_layers_can_be_quantised(checkpoint, tmp_path, name):
    quantize_checkpoint(Checkpoint(str(checkpoint(name))), out := tmp_path / "out", "nvfp4")
    assert_float32_agrees(out, PROMPTS, "cpu", load_reference(write_unpacked(out, tmp_path / "plain")))


@pytest.mark.parametrize("for_kernel", [False, True])
def test_the_layout_for_a_gpu_holds_the_same_values(checkpoint, tmp_path, monkeypatch, for_kernel):
    """Some of this model's matrices are 48 wide, which fills neither a word of scales nor four of codes."""
    monkeypatch.setattr("ekiden.models.weights._SWIZZLE_BYTES", 1000)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    quantize_checkpoint(Checkpoint(str(checkpoint("nemotron-h"))), tmp_path / "out", "nvfp4")
    model, (matrices, expected) = (
        Checkpoint(str(tmp_path / "out")),
        zip(*unpacked_matrices(tmp_path / "out"), strict=True),
    )

    def take_all(weights):
        build_model(model, weights)  # Loading refuses a checkpoint with tensors that nothing has taken.
        return [take_matrix(weights, joined, for_kernel) for joined in matrices]

    take_all(wanted := Weights(torch.float32))
    loaded = take_all(GpuWeights(torch.float32, wanted.load(model, torch.device("cpu")), Ranks()))
    assert {matrix.codes.dtype for matrix in loaded} == {torch.int32 if for_kernel else torch.uint8}
    assert 48 in {matrix.shape[1] for matrix in loaded}
    assert all(torch.equal(matrix.unpack(), values) for matrix, values in zip(loaded, expected, strict=True))


def test_transformers_loads_what_quantize_writes_and_the_budget_counts_it_packed(checkpoint, tmp_path):
    source, out = checkpoint("qwen2-wide"), tmp_path / "out"
    quantize_checkpoint(Checkpoint(str(source)), out, "nvfp4")
    loaded = AutoModelForCausalLM.from_pretrained(
        out, quantization_config=CompressedTensorsConfig(run_compressed=False)
    )
    name = "model.layers.1.mlp.down_proj.weight"
    assert torch.equal(loaded.state_dict()[name], unpack_with_library(out)[name])
    plain, packed = (plan_for(folder, device="cuda", memory="8GiB").budget.weights_bytes for folder in (source, out))
    values, rows = 2 * 256 * (384 + 256 + 1024 + 512), 2 * (384 + 256 + 1024 + 256)
    assert plain - packed == values * (2 - 0.5 - 1 / 16) - 4 * rows


def test_nvfp4_rounds_to_the_nearest_value_and_ties_to_even():
    row = torch.tensor([[6, 0.24, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.75, -6, 0, 0, 0] + [0.0] * 16])
    written = to_nvfp4(row, amax=6)
    codes = torch.stack([written["weight_packed"] % 16, written["weight_packed"] // 16], dim=2).flatten()
    assert codes.tolist() == [7, 0, 0, 1, 2, 2, 4, 4, 6, 6, 7, 10, 15, 0, 0, 0] + [0] * 16
    assert written["weight_global_scale"].item() == 2688 / 6


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["nvfp4", "fp8"])
def test_a_gpu_writes_the_same_file_as_a_cpu(checkpoint, tmp_path, form):
    for device in "cpu", "cuda":
        quantize_checkpoint(Checkpoint(str(checkpoint("qwen2-wide"))), tmp_path / device, form, device)
    assert (tmp_path / "cpu/model.safetensors").read_bytes() == (tmp_path / "cuda/model.safetensors").read_bytes()


def test_quantize_overwrites_nothing_and_leaves_nothing_half_done(checkpoint, written, tmp_path):
    model = Checkpoint(str(shutil.copytree(checkpoint("qwen2-wide"), tmp_path / "model")))
    for source, out, form, cause in [
        (model, tmp_path / "model", "nvfp4", "is already there"),
        (model, tmp_path / "out", "int4", "must be nvfp4 or fp8"),
        (model, tmp_path / "model/config.json/out", "fp8", "could not be written"),
        (Checkpoint(str(written["FP8"])), tmp_path / "out", "nvfp4", "is already quantised"),
    ]:
        with pytest.raises(StartupError, match=cause):
            quantize_checkpoint(source, out, form)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3-moe", {"device": "cpu", "memory": "700MiB"}),
        ("qwen3-moe", {"device": "cpu", "memory": "700MiB", "tp": 2}),
        pytest.param("llama-1b-shape", {"memory": 0.05, "max_requests": 16}, marks=pytest.mark.gpu),
        pytest.param("qwen3-30b-layers", {"memory": "6GiB", "max_requests": 16}, marks=pytest.mark.gpu),
    ],
)
def test_nvfp4_gives_the_same_bits_alone_and_anywhere_in_a_batch(checkpoint, tmp_path, name, settings):
    quantize_checkpoint(Checkpoint(str(checkpoint(name))), tmp_path / "out", "nvfp4", settings.get("device", "cuda"))
    params = SamplingParams(temperature=0.6, top_p=0.95, seed=7, max_tokens=16, logprobs=5, ignore_eos=True)
    rng, needle, answers = random.Random(0), random_prompt(40, seed=0), []
    for eager in [True] if "device" in settings else [True, False]:
        with LLM(tmp_path / "out", eager=eager, prefix_cache=False, **settings) as llm:
            for size in 1, *range(4, 9):
                prompts = [random_prompt(rng.randint(1, 150), rng.random()) for _ in range(size - 1)]
                prompts.insert(place := rng.randrange(size), needle)
                answers.append(llm.generate(prompts, params, progress=False)[place].outputs)
    assert answers == [answers[0]] * len(answers)
