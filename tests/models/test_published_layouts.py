"""Checkpoints as their makers publish them, which transformers does not write, give the bits of those that it does."""

import json
import re

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ekiden import LLM, StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.models.quant_formats import read_formats
from ekiden.models.quantize import quantize_checkpoint
from ekiden.models.registry import build_model
from ekiden.models.tensor_files import common_name
from ekiden.models.weights import Weights
from tests.checkpoints import assert_float32_agrees, edit_checkpoint, load_reference, random_prompt
from tests.plans import plan_for
from tests.quantized import unpack_with_library, unpacked_matrices, write_with_library
from tests.servers import bits_in_process


def answer(model):
    with LLM(model, device="cpu", memory="700MiB", max_step_tokens=64, max_requests=1) as llm:
        return bits_in_process(llm, random_prompt(20, seed=0), seed=0, max_tokens=4, logprobs=0)


def stack_experts(transposed):
    def edit(tensors):
        for parent in {found[1] for name in tensors if (found := re.match(r"(.*\.experts)\.0\.", name))}:
            count = sum(name.startswith(parent) and name.endswith("down_proj.weight") for name in tensors)
            for suffix in ("", "_scale_inv")[: 1 + (f"{parent}.0.down_proj.weight_scale_inv" in tensors)]:
                for stack, kinds in ("gate_up", ["gate", "up"]), ("down", ["down"]):
                    names = [[f"{parent}.{one}.{kind}_proj.weight{suffix}" for kind in kinds] for one in range(count)]
                    stacked = torch.stack([torch.cat(list(map(tensors.pop, own))) for own in names])
                    tensors[f"{parent}.{stack}_proj{suffix}"] = (stacked.mT if transposed else stacked).contiguous()

    return edit


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_load_and_are_quantised_as_separate_ones(checkpoint, tmp_path, transposed):
    """Gates and ups together are as wide as the model, so that their shape alone does not tell which way they lie."""
    separate = checkpoint("qwen3-moe")
    stacked = edit_checkpoint(separate, tmp_path / "stacked", stack_experts(transposed))
    assert answer(stacked) == answer(separate)
    for name, source in ("one", separate), ("other", stacked):
        quantize_checkpoint(Checkpoint(str(source)), tmp_path / name, "fp8")
    assert answer(tmp_path / "one") == answer(tmp_path / "other")


def test_stacked_experts_in_fp8_blocks(checkpoint, tmp_path):
    def to_blocks(tensors):
        for seed, name in enumerate(sorted(name for name in tensors if ".experts." in name)):
            wide = torch.randn(256, 128, generator=torch.Generator().manual_seed(seed))
            tensors[name] = (wide.T.contiguous() if "down" in name else wide).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor([[0.1, 0.01 * (seed % 7)]]).view(
                (1, 2) if "down" in name else (2, 1)
            )

    skipped = ["self_attn", "model.layers.1.mlp"]
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [*skipped, "lm_head"]}
    config = {"quantization_config": fp8, "moe_intermediate_size": 256}
    separate = edit_checkpoint(checkpoint("qwen3-moe"), tmp_path / "separate", to_blocks, **config)
    assert answer(edit_checkpoint(separate, tmp_path / "stacked", stack_experts(transposed=True))) == answer(separate)


def test_gpt_oss_in_mxfp4_agrees_with_transformers_on_the_weights_that_it_unpacks(checkpoint, tmp_path):
    packed, generator = {}, torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
            packed[name] = blocks, torch.randint(121, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = packed[name]

    def unpack(tensors):
        tensors.update({name: convert_moe_packed_tensors(*parts) for name, parts in packed.items()})

    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    model = edit_checkpoint(checkpoint("gpt-oss"), tmp_path / "packed", pack, quantization_config=mxfp4)
    reference = load_reference(edit_checkpoint(checkpoint("gpt-oss"), tmp_path / "unpacked", unpack))
    assert_float32_agrees(model, [random_prompt(70, seed=0)], "cpu", reference)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v32", "kimi-k3", "gpt-oss", "gemma4-moe"])
def test_routers_and_other_small_matrices_may_be_quantised(checkpoint, tmp_path, name):
    """They alone are quantised here, and the config exempts no other."""
    small = re.compile(r"\.(gate|router|router\.proj|shared_expert_gate|weights_proj|routed_expert_\w+_proj)\.weight$")

    def round_them(tensors, packed=False):
        for key in list(filter(small.search, tensors)):
            codes = (tensors[key] * 256).to(torch.float8_e4m3fn)
            tensors |= {key: codes, f"{key}_scale": torch.tensor(1 / 256)} if packed else {key: codes.float() / 256}

    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    packed = edit_checkpoint(
        checkpoint(name), tmp_path / "packed", lambda tensors: round_them(tensors, True), quantization_config=config
    )
    assert answer(packed) == answer(edit_checkpoint(checkpoint(name), tmp_path / "plain", round_them))


def test_a_matrix_may_have_fewer_rows_than_a_word_has_zero_points(checkpoint, tmp_path):
    model = write_with_library(
        checkpoint("qwen3.5"), tmp_path / "model", "W4A16_ASYM", ["re:(?!.*in_proj_[ab]$)"], group_size=32
    )
    theirs, ((joined, ours), _) = unpack_with_library(model), unpacked_matrices(model)
    assert len(ours) == 12
    assert torch.equal(ours, torch.cat([theirs[f"{module}.weight"] for module in joined]))


def test_fp8_without_a_scale_is_refused_by_name(tiny, tmp_path):
    def cast(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)

    only_the_cache = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}
    model = Checkpoint(str(edit_checkpoint(tiny, tmp_path / "model", cast, quantization_config=only_the_cache)))
    with pytest.raises(StartupError, match=r"lm_head\.weight in .* has no scale"):
        build_model(model, Weights(torch.float32)).weights.locate(model)


def test_kimi_k2_is_deepseek_v3_and_of_k25_the_language_model_is_served(checkpoint, tmp_path):
    def nest(tensors):
        tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})
        tensors.update({f"{part}.weight": torch.ones(2) for part in ("vision_tower.norm", "mm_projector.proj.0")})

    plain = checkpoint("deepseek-v3")
    k2, k25 = (
        edit_checkpoint(plain, tmp_path / "k2", model_type="kimi_k2"),
        edit_checkpoint(plain, tmp_path / "k25", nest),
    )
    text = json.loads((k2 / "config.json").read_text())
    (k25 / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text, "vision_config": {}}))
    assert answer(k2) == answer(k25) == answer(plain)
    assert not Checkpoint(str(k25)).has_vision


def test_partial_rope_is_refused_in_a_family_that_would_ignore_it(tiny, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    with pytest.raises(StartupError, match="partial_rotary_factor is not supported in qwen3"):
        plan_for(edit_checkpoint(tiny, tmp_path / "partial", rope_parameters=rope))


def test_of_gemma_4s_12b_the_language_model_is_served(checkpoint, tmp_path):
    def nest(tensors):
        nested = {name.replace("model.", "model.language_model."): tensors.pop(name) for name in list(tensors)}
        tensors |= nested | {f"model.{name}.weight": torch.ones(1) for name in ("vision_embedder.a", "embed_vision.b")}

    text = Checkpoint(str(plain := checkpoint("gemma4-12b"))).config
    whole = edit_checkpoint(
        plain, tmp_path / "m", nest, model_type="gemma4_unified", text_config=text, vision_config={}
    )
    assert answer(whole) == answer(plain)


@pytest.mark.parametrize("nesting", ["language_model.model", "model.language_model"])
def test_a_quantisers_exclusions_hold_under_either_name_of_the_language_model(tiny, tmp_path, nesting):
    config = {"quant_algo": "NVFP4", "exclude_modules": [f"{nesting}.layers.0.self_attn*", "language_model.lm_head"]}
    formats = read_formats(Checkpoint(str(edit_checkpoint(tiny, tmp_path / "m", quantization_config=config))))
    modules = "lm_head", "model.layers.0.self_attn.o_proj", "model.layers.1.self_attn.o_proj"
    assert [bool(formats(module)) for module in modules] == [False, False, True]
    assert common_name(f"{nesting}.layers.0.moe.experts.1.up_proj") == "model.layers.0.experts.1.up_proj"


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma3", "query_pre_attn_scalar", 0), ("gemma4-sharing", "hidden_size_per_layer_input", -1),
        ("gemma3-vl", "mm_tokens_per_image", 0), ("kimi-linear", "attn_res_block_size", "2"),
        ("kimi-linear", "routed_expert_hidden_size", -1), ("kimi-linear", "qk_rope_head_dim", 3),
        ("kimi-linear", "gate_lower_bound", 5.0), ("kimi-k3", "text_config", "a"),
    ],
)  # fmt: skip
def test_a_value_that_no_model_can_have_is_refused_by_name(checkpoint, tmp_path, name, field, value):
    config = Checkpoint(str(checkpoint(name))).config
    (config["linear_attn_config"] if field == "gate_lower_bound" else config)[field] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=field):
        plan_for(tmp_path, device="cpu")
