"""Records vLLM's drafts on the checkpoints of tests/draft_checkpoints.py, as the judge of Ekiden's drafters.

    python -m tests.draft_checkpoints FOLDER
    VLLM_PYTHON benchmarks/vllm_drafts.py FOLDER tests/engine/vllm_drafts.json

It needs no GPU. The whole engine of PyPI's vLLM 0.36.0 runs on its CPU platform, with its Triton kernels interpreted.
That wheel has no C++ kernels for a CPU, and vLLM has no sparse attention there, so SUBSTITUTED lists what is ours.

A step's `context` counts the tokens of prompt + generated that came before its drafts. `logprobs` are the drafter's.
"""

import argparse
import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import torch

DRAFTS, GENERATED, CONTEXT = 3, 16, 256
# The short one crosses the index_topk of 40, and there position 0 still matters.
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (100, 30)]
SUBSTITUTED = {
    "experts": "The experts' matmuls are plain torch. The routing and the shared experts are vLLM's.",
    "sparse attention": "The indexer's scores and top-k, without FP8, and the attention over the chosen tokens are "
    "plain torch. Projections, norms, RoPE, and when indexes are computed or reused, are vLLM's.",
}
_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
}  # fmt: skip


def use_triton_attention():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    CpuPlatform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path()
    triton_attn.MIN_LAUNCH_GRID_SIZE_2D = 0  # The form that splits the context is slow to interpret.
    torch.cuda.get_device_capability = lambda *_: (9, 0)  # Chooses a tile size.
    torch.ops._C.init_cpu_memory_env = lambda _: None  # Binds memory to a NUMA node.


def substitute_experts():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    def experts(output, states, gate_up, down, _gate_up_bias, _down_bias, weights, chosen, *_):
        gate, up = torch.einsum("th,tkih->tki", states, gate_up[chosen]).chunk(2, dim=-1)
        inner = torch.nn.functional.silu(gate) * up * weights[..., None]
        output.copy_(torch.einsum("tki,tkhi->th", inner, down[chosen]))

    cpu_moe.cpu_fused_moe = experts
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight


def substitute_sparse_attention():
    """One request runs at a time, so a step's rows take the last places of its sequence in these caches."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers import mla
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models import deepseek_v2

    places = None

    def note_places(module, arguments):
        nonlocal places
        if isinstance(module, mla.MultiHeadLatentAttentionWrapper):
            # The drafter's positions will not do: those of rejected rows are stale.
            length = int(get_forward_context().attn_metadata[module.mla_attn.layer_name].seq_lens[0])
            places = torch.arange(length - len(arguments[0]), length)

    class TopK(torch.nn.Module):
        def __init__(self, _cache, _block, _format, count, width, _length, _total, indexes):
            super().__init__()
            self.count, self.keys, self.topk_indices_buffer = count, torch.zeros(CONTEXT, width), indexes

        def forward(self, _states, queries, keys, weights):
            self.keys[places] = keys
            scores = torch.einsum("ths,th->ts", (queries @ self.keys.T).relu(), weights)
            best = scores.masked_fill(torch.arange(CONTEXT) > places[:, None], -torch.inf).topk(self.count)
            self.topk_indices_buffer[: len(places)] = best.indices.masked_fill(best.values.isinf(), -1)

    class Sparse(Attention):  # The base class only gives the scheduler a cache to manage.
        def __init__(self, *, num_heads, scale, kv_b_proj, topk_indices_buffer, cache_config, prefix, **_):
            super().__init__(1, 32, scale, cache_config=cache_config, prefix=prefix)
            self.impl.record_logical_topk_ready = lambda: None
            self.expand = lambda latent: kv_b_proj(latent)[0].unflatten(-1, (num_heads, -1))
            self.topk_indices_buffer, self.rows = topk_indices_buffer, {}

        def forward(self, queries, latent, rotated, **_):
            rows = torch.cat([rotated.expand(-1, queries.shape[1], -1), self.expand(latent)], dim=-1)
            self.rows.update(zip(places.tolist(), rows, strict=True))
            outputs, width = [], queries.shape[-1]
            for query, chosen in zip(queries, self.topk_indices_buffer.tolist(), strict=False):
                seen = torch.stack([self.rows[index] for index in chosen if index >= 0])
                keys = seen[..., :width].roll(-rotated.shape[-1], dims=-1)  # A query has its rotated part last.
                shares = (torch.einsum("hd,shd->hs", query, keys) * self.impl.scale).softmax(dim=-1)
                outputs.append(torch.einsum("hs,shd->hd", shares, seen[..., width:]).flatten())
            return torch.stack(outputs)

    torch.nn.modules.module.register_module_forward_pre_hook(note_places)
    mla.MLAAttention, deepseek_v2.SparseAttnIndexer, deepseek_v2.DeepseekV32IndexerCache = Sparse, TopK, Mock()
    deepseek_v2.per_token_group_quant_fp8 = lambda queries, *_, **__: (queries, torch.ones(len(queries)))


def watch_drafts(steps):
    from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import TargetDependentARSpeculator as Speculator

    propose, compute_logits, logprobs = Speculator.propose, Speculator.compute_draft_logits, []

    def watched_logits(self, *arguments, **options):
        logits = compute_logits(self, *arguments, **options)
        logprobs.append(round(logits[0].log_softmax(dim=-1).max().item(), 5))
        return logits

    def watched_propose(self, batch, *arguments, **options):
        logprobs.clear()
        drafts = propose(self, batch, *arguments, **options)
        # The context has the rows that the target kept, and the token that it drew from the last.
        context = int(batch.positions[self.last_token_indices[0]]) + 2
        steps.append({"context": context, "drafts": drafts[0].tolist(), "logprobs": logprobs.copy()})
        return drafts

    Speculator.propose, Speculator.compute_draft_logits = watched_propose, watched_logits


def record(target, drafter):
    config = json.loads((target / "config.json").read_text())
    sparse, overrides, steps = "index_topk" in config, {}, []
    os.environ |= _ENVIRONMENT | {"VLLM_MLA_DISABLE": str(int(not sparse))}  # vLLM's form of MLA with whole keys.
    import vllm

    use_triton_attention()
    watch_drafts(steps)
    substituted = []
    if "n_routed_experts" in config:
        substitute_experts()
        substituted.append("experts")
    if sparse:
        substitute_sparse_attention()
        substituted.append("sparse attention")
    if "indexer_types" in config:  # Off a GPU, vLLM reads only this spelling of it.
        overrides["index_topk_pattern"] = "".join(kind[0].upper() for kind in config["indexer_types"])
    method = {"method": "mtp"} if drafter == target else {"method": "eagle3", "model": str(drafter)}
    llm = vllm.LLM(
        str(target), speculative_config=method | {"num_speculative_tokens": DRAFTS}, hf_overrides=overrides,
        dtype="float32", enforce_eager=True, compilation_config={"custom_ops": ["none"]},
        max_model_len=CONTEXT, max_num_batched_tokens=CONTEXT, max_num_seqs=1, kv_cache_memory_bytes=2**25,
        enable_prefix_caching=False,
    )  # fmt: skip
    greedy, runs = vllm.SamplingParams(temperature=0, max_tokens=GENERATED, ignore_eos=True), []
    for prompt in PROMPTS:
        steps.clear()
        (result,) = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
        drafted = [step for step in steps if len(step["logprobs"]) == DRAFTS]  # It skips those after the last token.
        runs.append({"generated": list(result.outputs[0].token_ids), "steps": drafted})
    return {"vllm": vllm.__version__, "substituted": substituted, "runs": runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    root, cases = arguments.checkpoints, {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, case in json.loads((root / "cases.json").read_text()).items():
            recorded = pool.submit(record, root / case["target"], root / case["drafter"]).result()
            cases[name] = {"digests": case["digests"]} | recorded
            print("Recorded", name, flush=True)
    text = json.dumps({"substitutions": SUBSTITUTED, "prompts": PROMPTS, "cases": cases})
    for start in ('"prompts"', '{"generated"', *(f'"{name}"' for name in cases)):  # A line for each run.
        text = text.replace(start, "\n" + start).replace(" \n", "\n")
    arguments.output.write_text(text + "\n")


if __name__ == "__main__":
    main()
