import json
import math
from dataclasses import replace

import pytest
import torch

from ekiden import StartupError
from ekiden.cli.worker_layout import lay_out
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.engine import plan as planning
from ekiden.engine.devices import Memory, host_memory
from ekiden.models.model import embedding_layout
from ekiden.models.registry import build_model
from ekiden.models.weights import SizedWeights, Weights
from tests.checkpoints import REAL_SHAPES
from tests.plans import plan_for

GIB = 2**30


@pytest.fixture
def qwen3_8b(tmp_path):
    """Its config.json, and nothing else."""
    config = REAL_SHAPES["qwen3-8b-layers"] | {"num_hidden_layers": 36, "max_position_embeddings": 40960}
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    return tmp_path


def test_a_gpu_can_be_planned_for_from_the_config_alone(qwen3_8b):
    budget = plan_for(qwen3_8b, device="cuda", memory="80GiB").budget
    assert (budget.weights_bytes, budget.layout.bytes_per_token) == (8_190_735_360 * 2, 147_456)
    assert 0 <= 80 * GIB - budget.weights_bytes - budget.reserve_bytes - budget.pool_bytes < budget.layout.block_bytes


def test_the_context_shrinks_to_the_pool_unless_it_was_asked_for(qwen3_8b):
    plan = plan_for(qwen3_8b, device="cuda", memory="20GiB")
    assert plan.max_model_len == plan.budget.kv_tokens < 40960
    with pytest.raises(StartupError, match=r"has 20.00 GiB .* 15.26 GiB of weights.* 40960 tokens. Raise --memory"):
        plan_for(qwen3_8b, device="cuda", memory="20GiB", max_model_len=40960)


@pytest.mark.parametrize("gpus", [1, 2])
def test_workers_divide_their_gpus_and_count_the_weights_once(qwen3_8b, monkeypatch, gpus):
    monkeypatch.setattr(planning, "device_memory", lambda device: Memory(78 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    placed = lay_out(Checkpoint(str(qwen3_8b)), EngineSettings(device="cuda"), ["prefill", "decode", "decode"])
    assert [plan.device.index for _, plan, _ in placed] == [0, 1 % gpus, 0]
    for gpu in range(gpus):
        plans = [plan for _, plan, _ in placed if plan.device.index == gpu]
        assert 76 * GIB < plans[0].budget.weights_bytes + sum(plan.bytes_without_weights for plan in plans) < 78 * GIB
    assert 40960 <= placed[0].plan.budget.kv_tokens < placed[2].plan.budget.kv_tokens / 2


def test_gpu_memory_utilization_is_for_all_the_workers_on_a_gpu(qwen3_8b, monkeypatch):
    monkeypatch.setattr(planning, "device_memory", lambda device: Memory(78 * GIB, 80 * GIB))
    settings = EngineSettings(device="cuda:0", gpu_memory_utilization=0.5)
    plans = [plan for _, plan, _ in lay_out(Checkpoint(str(qwen3_8b)), settings, ["prefill", "decode"])]
    assert 39.9 * GIB < plans[0].budget.weights_bytes + sum(plan.bytes_without_weights for plan in plans) <= 40 * GIB
    with pytest.raises(StartupError, match="Raise --gpu-memory-utilization"):
        plan_for(qwen3_8b, device="cuda", gpu_memory_utilization=0.1)
    for bad in {"gpu_memory_utilization": 90}, {"gpu_memory_utilization": 0}, {"memory": "2GiB"}:
        with pytest.raises(StartupError, match="--gpu-memory-utilization"):
            replace(settings, **bad)


@pytest.mark.parametrize("quantization", [None, {"quant_algo": "NVFP4"}, {"quant_algo": "FP8"}])
def test_a_plan_sizes_all_experts_by_naming_one(tmp_path, quantization):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    named, sized = (build_model(Checkpoint(str(tmp_path)), kind(torch.bfloat16)) for kind in (Weights, SizedWeights))
    assert (sized.weights.nbytes, sized.values_per_token) == (named.weights.nbytes, named.values_per_token)
    assert sum(map(len, sized.weights.matrices)) < 20 < sum(map(len, named.weights.matrices))


def test_on_a_cpu_a_worker_gets_float32_and_about_a_gibibyte_of_cache(tiny):
    plan = plan_for(tiny, device="cpu")
    assert (plan.dtype, plan.budget.cache_bytes) == (torch.float32, GIB)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "anon 500\ninactive_file 200\n"},
        {
            "memory/memory.limit_in_bytes": "1000\n",
            "memory/memory.usage_in_bytes": "700\n",
            "memory/memory.stat": "total_active_file 200\n",
        },
    ],
)
def test_in_a_container_free_memory_is_what_the_limit_leaves(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert host_memory(tmp_path) == Memory(free=500, total=1000)


@pytest.mark.parametrize(
    ("page", "limit", "levels", "size"), [(64, 100, 1, 2048), (64, 100, 4, 8192), (128, 129, 4, 16384)]
)
def test_the_embedding_pool_holds_a_step_in_whole_pages(page, limit, levels, size):
    layout = replace(embedding_layout(8 * levels, torch.bfloat16), page_tokens=page)
    assert layout.blocks_for(limit) * layout.block_bytes == size


def test_an_encoder_with_too_little_memory_is_told_what_to_change(checkpoint):
    with pytest.raises(StartupError, match=r"an encoder has 100.00 MiB .* video of 6400 tokens. Raise --memory"):
        lay_out(Checkpoint(str(checkpoint("qwen3-vl"))), EngineSettings("cpu", memory="100MiB"), ["encoder"])


@pytest.fixture
def glm(tmp_path):
    kinds = ["full"] * 21 + ["shared"] * 57
    config = {"model_type": "glm_moe_dsa", "dtype": "bfloat16", "indexer_types": kinds, "n_routed_experts": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_glm_pays_for_its_indexers_and_leaving_them_out_would_overrun(glm):
    budget = plan_for(glm, device="cuda", memory="80GiB", tp=4).budget
    assert budget.layout.bytes_per_token == 95_232
    assert budget.weights_bytes + budget.reserve_bytes + budget.pool_bytes <= 80 * GIB
    careless = replace(budget, layout=replace(budget.layout, specs=budget.layout.specs[:1]))
    assert careless.layout.bytes_per_token == 89_856
    assert budget.weights_bytes + budget.reserve_bytes + careless.kv_tokens * 95_232 > 80 * GIB


def test_a_model_that_does_not_fit_is_told_the_least_tp(glm):
    with pytest.raises(StartupError, match="The least --tp at which it fits is 4"):
        plan_for(glm, device="cuda", memory="50GiB")


@pytest.mark.parametrize(("prefix_cache", "each"), [(True, 2), (False, 1)])
def test_a_recurrent_model_admits_as_many_requests_as_it_has_slots_for(tmp_path, prefix_cache, each):
    """The config is written as those on the hub are."""
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M*-" * 8, "time_step_limit": [0.0, math.inf]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    plan = plan_for(tmp_path, device="cuda", memory="80GiB", prefix_cache=prefix_cache)
    assert plan.budget.layout.groups[-1].block_bytes == 24 * (128 * 64 * 128 + 3 * 10240) * 4
    assert 100 < plan.shapes.max_requests == plan.budget.slots + 1 - each < 512
    assert plan.budget.kv_tokens >= 4096 * (plan.budget.slots // each)
    lender = plan_for(tmp_path, samples=False, device="cuda", memory="80GiB", prefix_cache=prefix_cache)
    assert 100 < lender.shapes.max_requests == lender.budget.slots // each < 512


def test_experts_without_a_gate_reserve_one_copy_of_their_inner_values(tmp_path):
    def values_per_token(inner):
        config = REAL_SHAPES["nemotron-h-layers"] | {"moe_intermediate_size": inner}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return build_model(Checkpoint(str(tmp_path)), SizedWeights(torch.bfloat16)).values_per_token

    assert values_per_token(3000) - values_per_token(2000) == 22 * 1000


def test_recurrent_layers_beside_sparse_attention_are_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nemotron_h", "index_topk": 2048}))
    with pytest.raises(StartupError, match=r"recurrent layers cannot be combined with sparse attention \(DSA\)"):
        plan_for(tmp_path, device="cuda", memory="80GiB")
