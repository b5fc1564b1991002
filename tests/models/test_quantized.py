import json
import random
import re
import statistics

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

from ekiden import LLM, SamplingParams, StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.kernels.fp8 import Scaling
from ekiden.kernels.gemm.quantized import Encoding
from ekiden.models.attention import Attention
from ekiden.models.matrices import take_experts, take_matrix
from ekiden.models.quant_formats import Format, read_formats
from ekiden.models.quantize import quantize_checkpoint
from ekiden.models.registry import build_model
from ekiden.models.shards import Shard
from ekiden.models.weights import GpuWeights, Weights
from ekiden.parallel.ranks import Ranks
from tests.checkpoints import assert_float32_agrees, load_reference, random_prompt, reference_logprobs
from tests.plans import plan_for
from tests.quantized import (
    LEFT_ALONE,
    SCHEMES,
    WITH_ACTIVATIONS,
    read_config,
    rewrite,
    round_inputs,
    taken_matrices,
    unpack_with_library,
    unpacked_matrices,
    without_activations,
    write_awq,
    write_unpacked,
    write_with_library,
)

PROMPTS = [random_prompt(length, seed=0) for length in (1, 65, 130)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def written(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    return {preset: write_with_library(checkpoint("qwen2-wide"), root / preset, preset) for preset in SCHEMES}


@pytest.mark.parametrize(
    ("preset", "part", "byte"),
    [
        *(("MXFP4A16", "weight_scale", byte) for byte in (255, 200)),
        *(("NVFP4", "weight_global_scale", byte) for byte in (0, 13)),  # The second makes 4e-31.
    ],
)
def test_a_scale_that_makes_no_finite_weights_is_refused_by_name(written, tmp_path, preset, part, byte):
    tensors, name = load_file(written[preset] / "model.safetensors"), f"model.layers.1.mlp.down_proj.{part}"
    tensors[name].view(torch.uint8).view(-1)[:4] = byte
    damaged = rewrite(written[preset], tmp_path / "model", tensors, read_config(written[preset])["quantization_config"])
    with pytest.raises(StartupError, match=f"{name} holds a scale"):
        unpacked_matrices(damaged)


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
    assert_float32_agrees(without_activations(written[preset], tmp_path / "model"), PROMPTS, device, reference)


def assert_rounds_activations(model, source, tmp_path, device="cpu"):
    """One rounding that falls the other way changes all later ones, so this takes the median over short prompts."""
    prompts = [random_prompt(1 + seed % 3, seed) for seed in range(15)]
    with LLM(
        model, device=device, dtype="float32", memory="700MiB" if device == "cpu" else "3GiB", max_step_tokens=16
    ) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, seed=0, logprobs=0), progress=False)
        assert not llm._engine.counts["matmul_fallbacks"]

    def error(reference):
        outputs = [(result.prompt_token_ids, result.outputs[0]) for result in results]
        return statistics.median(
            abs(reference_logprobs(reference, prompt, out.token_ids)[0, out.token_ids[0]] - out.logprobs[0].logprob)
            for prompt, out in outputs
        )

    unrounded = error(reference := load_reference(write_unpacked(source, tmp_path / "plain")))
    if device == "cpu":
        assert error(round_inputs(reference, source)) < 1e-3 < unrounded / 10
    else:  # Its FP8 sums have fewer bits than float32, so most tokens have such a rounding.
        assert error(round_inputs(reference, source)) < 2 * unrounded < 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", WITH_ACTIVATIONS)
def test_activations_are_rounded_where_the_library_rounds_them(written, tmp_path, preset, device):
    assert_rounds_activations(written[preset], written[preset], tmp_path, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_so_are_those_of_experts_and_of_mla_in_what_quantize_writes(checkpoint, tmp_path, name, device):
    quantize_checkpoint(Checkpoint(str(checkpoint(name))), out := tmp_path / "out", "fp8")
    assert_rounds_activations(out, out, tmp_path, device)


@pytest.mark.parametrize("ranks", [Ranks(), Ranks(1, 2), Ranks(3, 4)], ids=["whole", "shard", "half a group"])
def test_awq_holds_the_same_values(written, tmp_path, ranks):
    awq, expected = (
        unpacked_matrices(folder, ranks)
        for folder in (write_awq(written["W4A16_ASYM"], tmp_path / "awq"), written["W4A16_ASYM"])
    )
    assert len(awq) == 7
    assert all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(awq, expected[1:], strict=True))


def test_modelopts_mixed_precision_takes_each_layer_in_its_own_format(written, tmp_path):
    fp8, nvfp4 = (load_file(written[preset] / "model.safetensors") for preset in ("FP8", "NVFP4"))
    tensors = {name: one for name, one in fp8.items() if ".mlp." not in name} | as_modelopt(
        {name: one for name, one in nvfp4.items() if ".mlp." in name}
    )
    layers = {
        name.removesuffix(".weight_scale"): {"quant_algo": "FP8"}
        for name in fp8
        if re.search(r"(attn\.\w+|head)\.weight_scale", name)
    }
    layers |= {
        f"model.language_model.layers.{index}.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for index in (0, 1)
    }
    folder = rewrite(
        written["FP8"], tmp_path / "model", tensors, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    )
    for (joined, ours), *others in zip(
        *map(unpacked_matrices, (folder, written["FP8"], written["NVFP4"])), strict=True
    ):
        torch.testing.assert_close(ours, others[".mlp." in next(iter(joined))][1])
    assert read_formats(Checkpoint(str(folder)))("model.layers.1.self_attn.q_proj").input_scale


@pytest.mark.parametrize(
    ("scales", "expected"), [((None, 0.5, 0.25), 0.5), ((0.0, 0.0, None), None), ((None,) * 3, None)]
)
def test_a_matrix_takes_the_greatest_scale_that_was_calibrated(written, tmp_path, scales, expected):
    tensors = load_file(written["FP8"] / "model.safetensors")
    for part, scale in zip("qkv", scales, strict=True):
        del tensors[name := f"model.layers.0.self_attn.{part}_proj.input_scale"]
        tensors |= {} if scale is None else {name: torch.tensor([scale])}
    folder = rewrite(written["FP8"], tmp_path / "model", tensors, read_config(written["FP8"])["quantization_config"])
    scaling = taken_matrices(folder)[1][1].activations
    assert (scaling and scaling.static.item()) == expected


@pytest.mark.parametrize(
    "entry", ["language_model.layers.0.mlp", "*language_model.layers.0.*", "backbone.layers.0.", "mlp"]
)
def test_an_ignored_module_may_be_named_as_it_is_nested(tmp_path, entry):
    config = {"quant_method": "awq", "version": None, "zero_point": None, "modules_to_not_convert": [entry]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    formats = read_formats(Checkpoint(str(tmp_path)))
    assert not formats("model.layers.0.mlp.up_proj")
    assert formats("model.layers.10.self_attn.o_proj").zero_point


@pytest.mark.parametrize(
    "layout", ["an old key", "no exclusions", "overlapping patterns", "a stale index", "modelopt_fp8", "FP8"]
)
def test_a_config_may_say_the_same_in_other_words(written, tmp_path, layout):
    def described(folder):
        formats = read_formats(Checkpoint(str(folder)))
        return [formats(f"model.layers.{one}.self_attn.{part}_proj") for one in (0, 1) for part in "qo"]

    source = written["FP8"]
    quantization = (config := read_config(source)).pop("quantization_config")
    (group,) = quantization["config_groups"].values()
    groups = {"0": group | {"targets": ["re:model"], "input_activations": None}, "1": group | {"targets": ["re:.*"]}}
    config["compression_config" if layout == "an old key" else "quantization_config"] = {
        "no exclusions": quantization | {"ignore": []},
        "overlapping patterns": quantization | {"config_groups": groups},
        "modelopt_fp8": {"quant_method": layout, "quant_algo": "FP8"},
        "FP8": {"quant_method": layout, "activation_scheme": "static"},
    }.get(layout, quantization)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    if layout == "a stale index":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight_scale": "gone"}}))
    assert described(tmp_path) == described(source)


def as_modelopt(tensors):
    return {
        name.replace("weight_global_scale", "weight_scale_2").removesuffix("_packed"): 1 / one.squeeze()
        if name.endswith("weight_global_scale")
        else one.squeeze()
        for name, one in tensors.items()
    }


@pytest.mark.parametrize("layout", ["modelopt-file", "modelopt-config", "modelopt-fp8", "fp8", "fp8-blocks"])
def test_other_layouts_of_the_same_weights(written, tmp_path, layout):
    source = written[{"modelopt-fp8": "FP8", "fp8": "FP8", "fp8-blocks": "FP8_BLOCK"}.get(layout, "NVFP4")]
    tensors, theirs = as_modelopt(load_file(source / "model.safetensors")), unpack_with_library(source)
    if layout == "fp8-blocks":
        tensors = {re.sub("weight_scale$", "weight_scale_inv", name): tensor for name, tensor in tensors.items()}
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
    if "fp8" not in layout:
        assert_float32_agrees(folder, PROMPTS[1:2], "cpu", load_reference(write_unpacked(source, tmp_path / "plain")))
        return
    config = read_config(source)["quantization_config"]
    config["ignore"] += ["lm_head"] * layout.startswith("fp8")
    assert_rounds_activations(
        folder, rewrite(source, tmp_path / "source", load_file(source / "model.safetensors"), config), tmp_path
    )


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
        ({"quant_method": "awq", "version": "gemv"}, "AWQ's gemv"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "ModelOpt's MXFP8"),
        (compressed(type="int", num_bits=8, group_size=128), "int8 weights by group of 128"),
        (compressed(type="int", group_size=128, actorder="group"), "actorder"),
        (compressed(group_size=64), "float4 weights by group of 64"),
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
    with pytest.raises(StartupError, match="every 128 columns, for its scales, and with --tp 4 a slice has 64"):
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
    first_version = without_activations(out, tmp_path / "first")  # As release 71a9778 wrote it.
    assert_float32_agrees(first_version, PROMPTS, "cpu", load_reference(write_unpacked(out, tmp_path / "plain")))


@pytest.mark.parametrize("name", ["nemotron-h", "deepseek-v32", "kimi-k3", "gemma4-moe"])
def test_every_kind_of_layer_can_be_quantised(checkpoint, tmp_path, name):
    quantize_checkpoint(Checkpoint(str(checkpoint(name))), out := tmp_path / "out", "nvfp4")
    reference = load_reference(plain := write_unpacked(out, tmp_path / "plain"))
    for key, matrix in load_file(plain / "model.safetensors").items() if name == "gemma4-moe" else ():
        if parts := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj.weight", key):  # transformers reads only stacks.
            experts, index = reference.get_submodule(parts[1]), int(parts[2])
            places = *experts.gate_up_proj.data[index].chunk(2), experts.down_proj.data[index]
            places[["gate", "up", "down"].index(parts[3])][:] = matrix
    assert_float32_agrees(out, PROMPTS, "cpu", reference)


@pytest.mark.parametrize("form", ["nvfp4", "MXFP4A16", "W4A16_ASYM"])
def test_the_layout_for_a_gpu_holds_the_same_values(checkpoint, written, tmp_path, monkeypatch, form):
    monkeypatch.setattr("ekiden.models.weights._SWIZZLE_BYTES", 1000)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    if form == "nvfp4":  # Some of its matrices are 48 wide, which fills neither a word of scales nor four of codes.
        quantize_checkpoint(Checkpoint(str(checkpoint("nemotron-h"))), tmp_path / "out", form)
    folder = written.get(form, tmp_path / "out")
    model, (matrices, expected) = Checkpoint(str(folder)), zip(*unpacked_matrices(folder), strict=True)

    def take_all(weights):
        build_model(model, weights)  # Loading refuses a checkpoint with tensors that nothing has taken.
        return [take_matrix(weights, joined) for joined in matrices]

    take_all(wanted := Weights(torch.float32))
    loaded = take_all(GpuWeights(torch.float32, wanted.load(model, torch.device("cpu")), Ranks()))
    assert {matrix.codes.dtype for matrix in loaded} == {torch.int32}
    assert all(torch.equal(matrix.float(), values) for matrix, values in zip(loaded, expected, strict=True))


def weights_in(group=128, activations=Scaling(by_group=True)):  # noqa: B008
    weights = Weights(torch.bfloat16)
    weights.formats = lambda module: Format(Encoding("fp8", group), activations=activations)
    return weights


@pytest.mark.parametrize(
    ("shards", "blocks"),
    [
        pytest.param([Shard((256, 512)), Shard((128, 512))], (3, 4), id="joined"),
        pytest.param([Shard((256, 1024), range(128, 256), range(512, 1024))], (1, 4), id="a shard"),
        pytest.param([Shard((256, 512), range(255, -1, -1))], (2, 4), id="permuted within blocks"),
        pytest.param([Shard((256, 512), [*range(0, 256, 2), *range(1, 256, 2)])], None, id="permuted across blocks"),
        pytest.param([Shard((128, 512)), Shard((64, 512)), Shard((64, 512))], None, id="joined within a block"),
        pytest.param([Shard((256, 512), range(64, 192))], None, id="cut within a block"),
        pytest.param([Shard((200, 512), range(128, 256))], None, id="padded"),
        pytest.param([Shard((576, 512))], None, id="half a block of rows"),
        pytest.param([Shard((128, 448))], None, id="half a block of columns"),
        pytest.param([Shard((128, 1536), None, range(768))], None, id="six blocks wide"),
    ],
)
def test_only_whole_blocks_in_fours_have_scales_for_the_library(shards, blocks):
    scales = take_matrix(weights_in(), {f"part{index}": shard for index, shard in enumerate(shards)}).block_scales
    assert (None if scales is None else scales.shape) == blocks


def test_experts_and_other_formats_have_no_scales_for_the_library():
    modules = {"up": Shard((256, 512))}
    assert take_experts(weights_in(), "experts", range(2), 2, modules).block_scales is None
    for weights in weights_in(group=0), weights_in(activations=None), weights_in(activations=Scaling()):
        assert take_matrix(weights, modules).block_scales is None


def test_gated_attention_with_partial_rope_has_scales_for_the_library():
    config = AutoConfig.for_model("qwen3_5_text")
    layer = Attention(config, weights_in(), "layers.3.attn", qkv_bias=False, out_bias=False, head_norm=True, gated=True)
    assert layer.rotary.span < layer.heads.width
    assert all(linear.weight.block_scales is not None for linear in layer.linears)


def test_the_librarys_scales_lie_among_the_weights_and_equal_those_of_their_rows(written, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    model = Checkpoint(str(written["FP8_BLOCK"]))
    memory = build_model(model, Weights(torch.float32)).weights.load(model, torch.device("cpu"))
    layers = build_model(model, GpuWeights(torch.float32, memory, Ranks())).linears
    matrices = [layer.weight for layer in layers if "128x128" in layer.kernel]
    assert [matrix.shape for matrix in matrices] == [(256, 512)] * 2
    for matrix in matrices:
        scales = matrix.block_scales
        assert scales.untyped_storage().data_ptr() == memory.data_ptr()
        assert (scales.stride(), scales.data_ptr() % 16) == ((4, 1), 0)
        assert torch.equal(scales.repeat_interleave(128, dim=0), matrix.group_scales)


def test_transformers_finds_which_of_nemotron_hs_matrices_quantize_left_alone(checkpoint, tmp_path):
    quantize_checkpoint(Checkpoint(str(checkpoint("nemotron-h"))), tmp_path, "fp8")
    _, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not problems["missing_keys"]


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


@pytest.mark.parametrize(
    ("name", "form", "settings"),
    [
        ("qwen3-moe", "nvfp4", {"device": "cpu", "memory": "700MiB"}),
        ("qwen3-moe", "nvfp4", {"device": "cpu", "memory": "700MiB", "tp": 2}),
        ("deepseek-v3", "fp8", {"device": "cpu", "memory": "700MiB", "tp": 2, "kv_cache_dtype": "fp8"}),
        *(
            pytest.param(name, form, {"max_requests": 16} | settings, marks=pytest.mark.gpu)
            for name, form, settings in [
                ("llama-1b-shape", "nvfp4", {"memory": 0.05}),
                ("llama-1b-shape", "fp8", {"memory": "4GiB", "kv_cache_dtype": "fp8"}),
                ("qwen3-30b-layers", "nvfp4", {"memory": "6GiB"}),
                ("qwen3-30b-layers", "fp8", {"memory": "6GiB"}),
            ]
        ),
    ],
)
def test_a_request_has_the_same_bits_alone_and_anywhere_in_a_batch(checkpoint, tmp_path, name, settings, form):
    quantize_checkpoint(Checkpoint(str(checkpoint(name))), tmp_path / "out", form, settings.get("device", "cuda"))
    params = SamplingParams(temperature=0.6, top_p=0.95, seed=7, max_tokens=16, logprobs=5, ignore_eos=True)
    rng, needle, answers = random.Random(0), random_prompt(40, seed=0), []
    for eager in [True] if "device" in settings else [True, False]:
        with LLM(tmp_path / "out", eager=eager, prefix_cache=False, **settings) as llm:
            for size in 1, *range(4, 9):
                prompts = [random_prompt(rng.randint(1, 150), rng.random()) for _ in range(size - 1)]
                prompts.insert(place := rng.randrange(size), needle)
                answers.append(llm.generate(prompts, params, progress=False)[place].outputs)
            assert not llm._engine.counts["matmul_fallbacks"]
    assert answers == [answers[0]] * len(answers)
